"""Estimates what each format would do to the output in one layer, and rounds that layer. See docs/quantising.md."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from numstab_core.backends.torch.error_feedback import (
    FEWEST_TOKENS,
    Feedback,
    inputs_of,
    outputs_of,
    rounded_with_feedback,
)
from numstab_core.backends.torch.interception.sampling import Sample, Samples
from numstab_core.backends.torch.precision.operand_rounding import matrix_of, rounded_activations, store_rounded
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantised_layers import Layer
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.feedback import searched_grid
from numstab_core.numerics.scaled.grid import Grid, grid_of
from numstab_core.numerics.scaled.targets import parse_scaled

_TOKENS_AT_ONCE = 256
_LEFT_BY_ROWS = 0.85  # measured on SmolLM2. Estimating it for each layer chose mixes that did worse on other domains.
_CHECKED = 0.25  # of a sample, on which feedback that was fitted to the rest is tried


def harms_of(
    layer: Layer, weight: Tensor, samples: Samples, choices: Mapping[str, LayerFormats], with_feedback: bool
) -> dict[str, float]:
    harms = dict.fromkeys(choices, 0.0)
    for _, matrix, sample in _matrices(layer, weight, samples):
        if sample is None:
            continue
        stakes, energies = _stakes(sample), inputs_of(sample).energies if with_feedback else None
        gain = _gain(sample) if with_feedback else 1.0
        inputs = {own.inputs for own in choices.values() if own.inputs}
        of_inputs = {operand: _harm_of_inputs(matrix, sample, operand) for operand in inputs}
        of_weights = {}
        for operand in {own.weights for own in choices.values() if own.weights}:
            errors = torch.from_numpy(_grid(matrix, operand, energies).rounded(matrix.numpy())).sub_(matrix)
            of_weights[operand] = gain * float(errors.square_().mul_(stakes).sum())
        for name, own in choices.items():
            harms[name] += (of_weights[own.weights] if own.weights else 0) + (
                of_inputs[own.inputs] if own.inputs else 0
            )
    return harms


def round_with_feedback(layer: Layer, weight: Tensor, samples: Samples, formats: LayerFormats) -> None:
    """Into the place that `formats` names."""
    assert formats.weights
    assert formats.rounded_in
    for index, matrix, sample in _matrices(layer, weight, samples):
        if sample is None or len(sample.inputs) < FEWEST_TOKENS:
            grid = _grid(matrix, formats.weights, None)
            rounded = torch.from_numpy(grid.rounded(matrix.numpy()))
        else:
            grid = _grid(matrix, formats.weights, (inputs := inputs_of(sample)).energies)
            rounded = rounded_with_feedback(matrix, grid, inputs, outputs_of(sample))
        store_rounded(formats.rounded_in, index, grid, rounded)


def _matrices(layer: Layer, weight: Tensor, samples: Samples) -> Iterator[tuple[int, Tensor, Sample | None]]:
    for index in range(layer.matrices[0]):
        yield index, matrix_of(weight, layer.form, index).float().contiguous(), samples.of(layer.weight, index)


def _grid(matrix: Tensor, operand: Operand, energies: Tensor | None) -> Grid:
    format, scale_type = parse_scaled(operand.format), FORMATS[operand.scales]
    if energies is None:
        return grid_of(matrix.numpy(), format, operand.range, scale_type)
    return searched_grid(matrix.numpy(), format, (energies / energies.max()).numpy(), operand.range, scale_type)


def _parts(sample: Sample) -> Iterator[Sample]:
    """Whole batches, since a token's error reaches the others of its batch."""
    start = 0
    for end in sample.batches.unique_consecutive(return_counts=True)[1].cumsum(0).tolist():
        if end - start >= _TOKENS_AT_ONCE or end == len(sample.batches):
            yield sample.rows(slice(start, end))
            start = end


def _stakes(sample: Sample) -> Tensor:
    """For each weight, the harm of an error there, over that error's square."""
    stakes = torch.zeros(sample.gradients.shape[1], sample.inputs.shape[1])
    for part in _parts(sample):
        gradient = part.gradients.T @ part.inputs
        stakes.addcmul_(gradient, gradient)
    return stakes


def _gain(sample: Sample) -> float:
    """The share of the harm that feedback leaves, on tokens that it was not fitted to."""
    if (fitted := round(len(sample.inputs) * (1 - _CHECKED))) < FEWEST_TOKENS:
        return 1.0
    seen, rest = sample.rows(slice(fitted)), sample.rows(slice(fitted, None))
    inputs = Feedback.of(inputs_of(seen)).left_over(rest.inputs)
    before, after = (float(_stakes(each).sum()) for each in (rest, Sample(inputs, rest.gradients, rest.batches)))
    return _LEFT_BY_ROWS * after / before if before else 1.0


def _harm_of_inputs(matrix: Tensor, sample: Sample, operand: Operand) -> float:
    errors = rounded_activations(sample.inputs, -1, operand).sub_(sample.inputs)
    return float(errors.mul_(sample.gradients @ matrix).sum(1).square().sum())
