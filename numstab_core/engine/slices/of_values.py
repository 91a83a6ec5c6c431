"""The slices of an output that is judged by its values. Each batch is measured, and then all are pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.engine.slices.moments import Floats, Moments, Spreads, joined, merged, moments_over, relative
from numstab_core.numerics.intervals import wilson_interval
from numstab_core.results.outputs.slices import OutputSlice, Region, SliceMeasure, index_text
from numstab_core.rules import slices as limits

_LONGEST_POOLED_AXIS = 4096  # a longer one, such as a waveform's, is judged in each batch alone, to save memory
_ALL = slice(None)


class TensorPlace(NamedTuple):
    """Which of a model's tensors a slice is in."""

    output: str
    item: int
    name: str  # for sentences
    dimensions: int


class _AxisSums(NamedTuple):
    """What is kept of each index along one axis."""

    moments: Moments
    worst_noise: Floats  # the largest squared error there
    worst_value: Floats  # the reference's value at that error
    worst_element: NDArray[np.int64]  # its flat index in the tensor


@dataclass(frozen=True)
class MeasuredTensor:
    """What pooling needs of one tensor of one batch. `measure_tensor` makes it."""

    place: TensorPlace
    shape: tuple[int, ...]  # with an axis for the examples, and at least one more
    examples: Moments
    axes: dict[int, _AxisSums]
    judged: list[OutputSlice]  # the worst of the slices that lie wholly in this batch
    near_zero: int  # how many values are, if the examples are too small to be judged by their own spread
    lost: int  # of those
    worst_lost: OutputSlice | None
    batch: int = 0

    @property
    def kind(self) -> tuple[Any, ...]:
        """The same for the tensors whose columns are pooled. A list's small items count as examples of one output."""
        is_small = np.prod(self.shape) < limits.ENOUGH_VALUES
        return self.place.output, 0 if is_small else self.place.item, len(self.shape)


def by_example(tensor: Any) -> Any:
    """An array or a tensor with its examples along the first axis, and at least one more axis."""
    return tensor.reshape(-1, 1) if tensor.ndim < 2 else tensor


def measure_tensor(
    place: TensorPlace, reference: NDArray[Any], candidate: NDArray[Any], masked: NDArray[np.bool_] | None
) -> MeasuredTensor:
    """Measure one tensor of a batch against the reference's. The `masked` elements are left out."""
    counted = by_example(np.isfinite(reference) if masked is None else np.isfinite(reference) & ~masked)
    values = np.where(counted, by_example(reference), 0).astype(np.float64)
    inner_axes = tuple(range(1, values.ndim))
    with np.errstate(all="ignore"):
        error = np.where(counted, abs(by_example(candidate) - values), 0)
        largest = np.minimum(abs(values).max(inner_axes, keepdims=True), limits.LARGEST_NEIGHBOUR)
        error[error <= limits.NEGLIGIBLE_ERROR * np.maximum(largest, abs(values))] = 0
        noise = np.square(error)
        near_zero, lost, worst_lost = _values_near_zero(place, values, error)
        measured = MeasuredTensor(
            place=place,
            shape=values.shape,
            examples=moments_over(inner_axes, values, noise, counted),
            axes={axis: _axis_sums(axis, values, noise, counted) for axis in inner_axes},
            judged=[*_worst_rows(place, values, noise, counted), *_moved_boxes(place, values, noise)],
            near_zero=near_zero,
            lost=lost,
            worst_lost=worst_lost,
        )
        for axis in inner_axes:
            if values.shape[axis] > _LONGEST_POOLED_AXIS:
                measured.judged.extend(_worst_along([measured], axis))
                del measured.axes[axis]
    return measured


def worst_value_slices(tensors: Sequence[MeasuredTensor]) -> Iterator[OutputSlice]:
    """The worst slices of each kind, among the tensors of all the batches."""
    by_kind: dict[tuple[Any, ...], list[MeasuredTensor]] = {}
    for tensor in tensors:
        by_kind.setdefault(tensor.kind, []).append(tensor)
        yield from (replace(part, batch=tensor.batch) for part in tensor.judged)
    for alike in by_kind.values():
        with np.errstate(all="ignore"):
            worst = [*_worst_examples(alike), *_lost_values(alike)]
            for axis in range(1, len(alike[0].shape)):
                worst += _worst_along([tensor for tensor in alike if axis in tensor.axes], axis)
        yield from worst


def _slice(
    noun: str, place: TensorPlace, region: Region, error: float, variance: float, size: float, batch: int = 0
) -> OutputSlice:
    return OutputSlice(
        name=f"{noun} {place.name}{index_text(region[: place.dimensions])}",
        measure=SliceMeasure.NOISE,
        error=float(error),
        size=max(int(size), 1),
        output=place.output,
        item=place.item,
        region=region,
        variance=float(variance),
        batch=batch,
    )


def _worst_indices(errors: Floats, sizes: Floats) -> set[int]:
    """The flat indices of the worst slice that has enough values, and of the worst among the others."""
    has_enough = sizes >= limits.ENOUGH_VALUES
    return {int(np.where(has_enough, errors, -1).argmax()), int(np.where(has_enough, -1, errors).argmax())}


def _element(flat_index: int, shape: tuple[int, ...]) -> Region:
    return tuple(map(int, np.unravel_index(flat_index, shape)))


def _axis_sums(axis: int, values: Floats, noise: Floats, counted: NDArray[np.bool_]) -> _AxisSums:
    others = tuple(other for other in range(values.ndim) if other != axis)
    length = values.shape[axis]
    worst = np.moveaxis(noise, axis, 0).reshape(length, -1).argmax(1)
    coordinates = list(np.unravel_index(worst, [values.shape[other] for other in others]))
    coordinates.insert(axis, np.arange(length))
    elements = np.ravel_multi_index(coordinates, values.shape)
    return _AxisSums(
        moments_over(others, values, noise, counted), noise.take(elements), values.take(elements), elements
    )


def _worst_rows(place: TensorPlace, values: Floats, noise: Floats, counted: NDArray[np.bool_]) -> Iterator[OutputSlice]:
    """The worst vectors along the last axis, each among those of its own example. A table's rows are its examples."""
    if values.ndim < 3 or values.shape[-1] == 1:
        return
    shape = (len(values), -1, values.shape[-1])
    rows = moments_over((2,), values.reshape(shape), noise.reshape(shape), counted.reshape(shape))
    variances = Spreads(rows).of_parts().ravel()
    errors = relative(rows.mean_noise.ravel(), variances)
    sizes = rows.nonzero.ravel()
    for row in _worst_indices(errors, sizes):
        yield _slice("row", place, _element(row, values.shape[:-1]), errors[row], variances[row], sizes[row])


def _moved_boxes(place: TensorPlace, values: Floats, noise: Floats) -> Iterator[OutputSlice]:
    """If each row could be a box's left, top, right and bottom, a box that has moved far for its own size.

    Where the boxes lie in the picture is their level, and says nothing of how far one may move.
    """
    if values.shape[-1] != 4:
        return
    sides = (values[..., 2:] - values[..., :2]).reshape(-1, 2)
    areas = sides.prod(1)
    boxes = np.flatnonzero(areas)  # the others are padding
    if (sides < 0).any() or len(boxes) < limits.ENOUGH_VALUES:
        return
    errors = noise.reshape(-1, 4).mean(1) / areas
    box = boxes[errors[boxes].argsort()[int(limits.BOX_QUANTILE * len(boxes))]]
    moved = _slice("box", place, _element(box, values.shape[:-1]), errors[box], areas[box], len(boxes))
    yield replace(moved, remark="taking its own size as the signal")


def _worst_examples(tensors: Sequence[MeasuredTensor]) -> Iterator[OutputSlice]:
    """The worst examples, and all of them as a whole."""
    examples = joined([tensor.examples for tensor in tensors])
    spreads = Spreads(examples)
    variances = spreads.of_examples()
    errors = relative(examples.mean_noise, variances)
    sizes = np.where(spreads.is_telling, examples.size, np.minimum(examples.size, limits.ENOUGH_VALUES - 1))
    starts = np.cumsum([0, *(tensor.shape[0] for tensor in tensors)])
    for index in _worst_indices(errors, sizes):
        number = int(np.searchsorted(starts, index, "right")) - 1
        tensor = tensors[number]
        region = (index - int(starts[number]),)
        example = _slice("example", tensor.place, region, errors[index], variances[index], sizes[index], tensor.batch)
        yield replace(example, is_example=True)

    whole = merged(examples, np.zeros(len(errors), np.int64))
    variance = Spreads(whole).of_examples()
    tensor = tensors[int(np.searchsorted(starts, examples.noise.argmax(), "right")) - 1]
    if whole.nonzero[0] >= limits.ENOUGH_VALUES:
        error = relative(whole.mean_noise, variance)[0]
        part = _slice("whole of", tensor.place, (), error, variance[0], whole.size[0], tensor.batch)
        yield replace(part, is_example=True, is_pooled=len(tensors) > 1)


def _worst_along(tensors: Sequence[MeasuredTensor], axis: int) -> Iterator[OutputSlice]:
    """The worst index along an axis, pooled over the batches, and the value that is worst beside those at its index.

    That value keeps a fault in a few rows of a small column from being diluted by the healthy rows.
    """
    if not tensors:
        return
    sums = [tensor.axes[axis] for tensor in tensors]
    lengths = [tensor.shape[axis] for tensor in tensors]
    index_of_piece = np.concatenate([np.arange(length) for length in lengths])
    tensor_of_piece = np.repeat(np.arange(len(tensors)), lengths)
    pieces = joined([part.moments for part in sums])
    columns = merged(pieces, index_of_piece)
    variances = Spreads(columns, limits.FEWEST_IN_A_COLUMN).of_columns()
    errors = relative(columns.mean_noise, variances)
    dimensions = len(tensors[0].shape)
    noun = "column" if axis == dimensions - 1 else "slice"
    for index in _worst_indices(errors, columns.nonzero) if len(errors) > 1 else ():  # a lone one is the whole
        tensor = tensors[tensor_of_piece[np.where(index_of_piece == index, pieces.noise, -1).argmax()]]
        region = tuple(index if other == axis else _ALL for other in range(dimensions))
        size = columns.nonzero[index]
        column = _slice(noun, tensor.place, region, errors[index], variances[index], size, tensor.batch)
        yield replace(column, is_pooled=len(tensors) > 1)

    distances = np.concatenate([part.worst_value for part in sums]) - columns.mean[index_of_piece]
    value_variances = np.maximum(variances[index_of_piece], np.square(distances))
    value_errors = relative(np.concatenate([part.worst_noise for part in sums]), value_variances)
    piece = int(value_errors.argmax())
    tensor = tensors[tensor_of_piece[piece]]
    element = _element(int(tensor.axes[axis].worst_element[index_of_piece[piece]]), tensor.shape)
    value = _slice("value", tensor.place, element, value_errors[piece], value_variances[piece], 1, tensor.batch)
    is_example = max(tensor.shape[1:]) == 1
    if is_example or value.error > limits.ALLOWANCE_OF_ONE * np.median(errors):  # else it is the others' long tail
        yield replace(value, is_example=is_example)


def _values_near_zero(place: TensorPlace, values: Floats, error: Floats) -> tuple[int, int, OutputSlice | None]:
    """How many values are near zero for their error, how many of those are lost, and the one with the largest error."""
    if values[0].size >= limits.ENOUGH_VALUES:
        return 0, 0, None
    near_zero = abs(values) < limits.NEAR_ZERO_WITHIN * error
    lost = abs(values) < limits.LOST_WITHIN * error
    if not lost.any():
        return int(near_zero.sum()), 0, None
    element = _element(int(np.where(lost, error, 0).argmax()), values.shape)
    noise = error[element].item() ** 2
    variance = max(values[element].item() ** 2, noise)
    worst = _slice("value", place, element, noise / variance, variance, size=1)
    return int(near_zero.sum()), int(lost.sum()), worst


def _lost_values(tensors: Sequence[MeasuredTensor]) -> Iterator[OutputSlice]:
    """One of the small values that are lost, if there are too many of them for it to be chance.

    Beside larger examples their errors look small, and any one of them could be a value that crosses zero.
    """
    lost = sum(tensor.lost for tensor in tensors)
    if not lost:
        return
    near_zero = sum(tensor.near_zero for tensor in tensors)
    least_share, _ = wilson_interval(lost / near_zero, near_zero, limits.SURE_STANDARD_ERRORS)
    if least_share > limits.MOST_LOST_BY_CHANCE:
        tensor = max(tensors, key=lambda tensor: tensor.lost)
        assert tensor.worst_lost
        others = f"like {lost - 1:,} other small values"
        yield replace(tensor.worst_lost, is_example=True, batch=tensor.batch, remark=others)
