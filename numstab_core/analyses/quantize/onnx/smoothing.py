"""Moves the outlier channels of a layer's input into its weights, as SmoothQuant does (Xiao and others, 2023)."""

import torch
from torch import Tensor

from numstab_core.backends.torch.precision.operand_rounding import rounded_activations
from numstab_core.backends.torch.weights.fast_product import fast_product
from numstab_core.engine.precision import LayerFormats

_STRENGTHS = (0.3, 0.5, 0.7)  # how much of the channels' spread goes into the weights
_LEAST_PEAK = 0.5  # of the median channel's. One that is quiet in the sample may not be so on other inputs.
_TRIED_TOKENS = 512
_TRIED_OUTPUTS = 1024
_WORTH_A_NODE = 0.9  # of the error without smoothing


def smoothing_for(inputs: Tensor, matrix: Tensor, formats: LayerFormats) -> Tensor | None:
    """The divisor of each input channel that leaves the least error in the product. None if none helps.

    `matrix` has the rows of all the layers that take these inputs, so that they can share the rounded inputs too.
    """
    input_peaks, weight_peaks = _peaks(inputs), _peaks(matrix)
    inputs = inputs[:: max(len(inputs) // _TRIED_TOKENS, 1)]
    matrix = matrix[:: max(len(matrix) // _TRIED_OUTPUTS, 1)]
    exact = fast_product(inputs, matrix.T)

    def error(divisors: Tensor | float) -> float:
        assert formats.inputs
        assert formats.weights
        rounded_inputs = rounded_activations(inputs / divisors, -1, formats.inputs)
        rounded_matrix = rounded_activations(matrix * divisors, -1, formats.weights)  # its rows are the outputs
        return float(fast_product(rounded_inputs, rounded_matrix.T).sub_(exact).square().sum())

    candidates = [input_peaks**strength / weight_peaks ** (1 - strength) for strength in _STRENGTHS]
    errors = list(map(error, candidates))
    return candidates[errors.index(min(errors))] if min(errors) < _WORTH_A_NODE * error(1.0) else None


def _peaks(rows: Tensor) -> Tensor:
    """Each channel's peak, as a multiple of the median channel's."""
    peaks = rows.abs().amax(0)
    if not peaks.any():
        return torch.ones_like(peaks)
    return (peaks / peaks[peaks > 0].median()).clamp(min=_LEAST_PEAK)
