"""Estimates what each format would do to the output in one layer, and rounds that layer. See docs/quantising.md."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.layers.sampling import (
    LayerSample,
    LayerSamples,
    VocabularySample,
    thinning,
)
from numstab_core.backends.torch.layers.error_feedback import (
    FEWEST_TOKENS,
    ErrorFeedback,
    SecondMoments,
    input_moments,
    output_moments,
    rounded_with_feedback,
)
from numstab_core.backends.torch.precision.operand_rounding import matrix_of, rounded_activations, store_rounded
from numstab_core.backends.torch.weights.fast_product import fast_product
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantising.quantised_layers import Layer
from numstab_core.engine.quantising.sensitivity import WeightSensitivity
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.feedback import searched_grid
from numstab_core.numerics.scaled.grid import AnyGrid, nearest_grid
from numstab_core.numerics.scaled.targets import parse_scaled

_TOKENS_AT_ONCE = 256
# The share of the harm that is left once the feedback between rows has followed that between columns. It is the same
# for all layers, since an estimate for each follows the data's domain, and chooses mixes that do worse on others.
_LEFT_BY_ROWS = 0.85
_ENOUGH_TOKENS = 2048  # for the scores, and for the feedback between rows. That between columns gains from all.
_DRAWN_ROWS = 1024
_CHECKED = 0.25  # of a sample, on which feedback that was fitted to the rest is tried


def harms_of(
    layer: Layer, weight: Tensor, samples: LayerSamples, choices: Mapping[str, LayerFormats], with_feedback: bool
) -> dict[str, float]:
    """The estimated harm of each choice of formats, by its name: that of the weights plus that of the inputs."""
    harms = dict.fromkeys(choices, 0.0)
    for _, matrix, sample in _matrices(layer, weight, samples, _ENOUGH_TOKENS):
        if sample is None:
            continue
        if isinstance(sample, VocabularySample):
            return _harms_by_vocabulary(matrix, sample, choices, with_feedback)
        sensitivity = _sensitivity(sample)
        energies = input_moments(sample).energies if with_feedback else None
        share_left = _left_by_feedback(sample) if with_feedback else 1.0
        weight_harms = {}
        for operand in {formats.weights for formats in choices.values() if formats.weights}:
            rounded = torch.from_numpy(_grid(matrix, operand, energies).rounded(matrix.numpy()))
            weight_harms[operand] = share_left * sensitivity.harm_of(rounded.sub_(matrix))
        input_operands = {formats.inputs for formats in choices.values() if formats.inputs}
        input_harms = _harms_of_inputs(matrix, sample, input_operands)
        for name, formats in choices.items():
            harms[name] += weight_harms[formats.weights] if formats.weights else 0
            harms[name] += input_harms[formats.inputs] if formats.inputs else 0
    return harms


def _harms_by_vocabulary(
    matrix: Tensor, sample: VocabularySample, choices: Mapping[str, LayerFormats], with_feedback: bool
) -> dict[str, float]:
    """`harms_of` for an embedding or a head, from rows that are drawn as often as they matter.

    They are few enough to be really rounded, with feedback that is fitted to some of the tokens and tried on the rest.
    """
    steps = (torch.arange(_DRAWN_ROWS) + 0.5) / _DRAWN_ROWS
    rows = matrix[torch.searchsorted(sample.row_shares.cumsum(0), steps).clamp(max=len(matrix) - 1)]
    unseen, fitted = sample.directions, None
    fitted_tokens = round(len(unseen) * (1 - _CHECKED))
    if with_feedback and fitted_tokens >= FEWEST_TOKENS and unseen[fitted_tokens:].any():
        fitted = input_moments(replace(sample, directions=unseen[:fitted_tokens]))
        unseen = unseen[fitted_tokens:]
    unseen_to_all = (sample.directions.square().sum() / unseen.square().sum()).nan_to_num(1)

    @cache
    def harm_in(operand: Operand | None) -> float:
        assert operand
        grid = _grid(rows, operand, fitted.energies if fitted else None)
        rounded = (
            rounded_with_feedback(rows, grid, fitted, None) if fitted else torch.from_numpy(grid.rounded(rows.numpy()))
        )
        return float(unseen_to_all * fast_product(rounded.sub_(rows), unseen.T).square().sum(1).mean())

    return {name: harm_in(formats.weights) for name, formats in choices.items()}


def round_with_feedback(layer: Layer, weight: Tensor, samples: LayerSamples, formats: LayerFormats) -> None:
    """Round a layer with error feedback, and store the result in the place that `formats` names."""
    for index, matrix, sample in _matrices(layer, weight, samples):
        has_too_many = isinstance(sample, LayerSample) and thinning(len(sample.inputs), _ENOUGH_TOKENS) > 1
        fewer = samples.of(layer.weight, index, _ENOUGH_TOKENS) if has_too_many else sample
        outputs = output_moments(fewer) if isinstance(fewer, LayerSample) else None
        round_matrix(matrix, index, formats, input_moments(sample) if sample else None, outputs)


def round_matrix(
    matrix: Tensor, index: int, formats: LayerFormats, inputs: SecondMoments | None, outputs: SecondMoments | None
) -> None:
    """Round and store one of a weight's matrices. Without enough inputs, it is rounded to nearest."""
    assert formats.weights
    assert formats.rounded_in
    if inputs is None or len(inputs.rows) < FEWEST_TOKENS:
        grid = _grid(matrix, formats.weights, None)
        rounded = torch.from_numpy(grid.rounded(matrix.numpy()))
    else:
        grid = _grid(matrix, formats.weights, inputs.energies)
        rounded = rounded_with_feedback(matrix, grid, inputs, outputs)
    store_rounded(formats.rounded_in, index, grid, rounded)


def _matrices(
    layer: Layer, weight: Tensor, samples: LayerSamples, about: int | None = None
) -> Iterator[tuple[int, Tensor, LayerSample | VocabularySample | None]]:
    for index in range(layer.matrices[0]):
        matrix = matrix_of(weight, layer.form, index).cpu().float().contiguous()
        yield index, matrix, samples.of(layer.weight, index, about)


def _grid(matrix: Tensor, operand: Operand, energies: Tensor | None) -> AnyGrid:
    format, scale_type = parse_scaled(operand.format), FORMATS[operand.scales]
    if energies is None:
        return nearest_grid(matrix.numpy(), format, operand.range, scale_type)
    return searched_grid(matrix.numpy(), format, (energies / energies.max()).numpy(), operand.range, scale_type)


def _parts(sample: LayerSample) -> Iterator[LayerSample]:
    """Split a sample into parts of whole batches, since a token's error reaches the others of its batch."""
    start = 0
    for end in sample.batches.unique_consecutive(return_counts=True)[1].cumsum(0).tolist():
        if end - start >= _TOKENS_AT_ONCE or end == len(sample.batches):
            yield sample.rows(slice(start, end))
            start = end


def _sensitivity(sample: LayerSample) -> WeightSensitivity:
    """The matrix's sensitivity, from the gradients that the sample gives it part by part."""
    sensitivity = WeightSensitivity()
    for part in _parts(sample):
        sensitivity.add(fast_product(part.gradients.T, part.inputs))
    return sensitivity


def _left_by_feedback(sample: LayerSample) -> float:
    """The share of the harm that error feedback leaves, on tokens that it was not fitted to."""
    fitted_tokens = round(len(sample.inputs) * (1 - _CHECKED))
    if fitted_tokens < FEWEST_TOKENS:
        return 1.0
    fitted, unseen = sample.rows(slice(fitted_tokens)), sample.rows(slice(fitted_tokens, None))
    left_over = ErrorFeedback.of(input_moments(fitted)).left_over(unseen.inputs)
    before = _sensitivity(unseen).total
    after = _sensitivity(LayerSample(left_over, unseen.gradients, unseen.batches)).total
    return _LEFT_BY_ROWS * after / before if before else 1.0


def _harms_of_inputs(matrix: Tensor, sample: LayerSample, operands: Collection[Operand]) -> dict[Operand, float]:
    harms = dict.fromkeys(operands, 0.0)
    for part in _parts(sample) if operands else ():
        input_gradients = fast_product(part.gradients, matrix)
        for operand in operands:
            errors = rounded_activations(part.inputs, -1, operand).sub_(part.inputs)
            harms[operand] += float(errors.mul_(input_gradients).sum(1).square().sum())
    return harms
