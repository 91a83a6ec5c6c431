"""Says how one array differs from another, where a simple change accounts for nearly all of the difference."""

import math
from collections.abc import Iterator
from itertools import combinations, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.phrases import listed

MOST_VALUES = 1 << 23
_LEFT = 0.02  # of the error's energy, at most, once the change is undone
_MASK_FILL = 1e30  # a magnitude from here on is taken for one
_MOST_AXES = 5  # whose every order is tried
_FEWEST_ROWS = 4  # for a constant in each channel to be more than a restatement of the error
_NOTABLE_FACTOR = 0.02  # of the largest change to any row or channel: less counts as unchanged

# To find a permutation.
_COMPARED_VALUES = 64  # of each slice
_MOST_SLICES = 8192  # whose distances are all computed
_FEWEST_RANKED = 64  # fewer single values than this match by rank too easily
_DISTINCT_SHARE = 0.9  # of the slices must find a partner of their own
_SAME_ORDER = 0.95  # of the slices, for a permutation to get the name of a known one

# To find an error that is confined to some indices.
_CONFINED_RATIO = 100  # of the error's energy at the least wrong index, to that at the worst of the others
_FEW = 0.75  # of an axis. If more is wrong, it is shorter to say what is right.
_MOST_RUNS = 3  # of neighbouring indices that are spelled out
_SMALLEST_HEAD = 8

Array = NDArray[Any]


def how_it_differs(reference: Array, candidate: Array) -> str:
    """Return a sentence such as "It is the reference times 2.", or "" if no simple change explains the candidate."""
    if not 1 < reference.size == candidate.size <= MOST_VALUES:
        return ""
    reference = reference.astype(np.float64)
    candidate = candidate.astype(np.float64)
    if np.isnan(reference).sum() != np.isnan(candidate).sum():
        return ""
    reference = _without_fills(reference)
    candidate = _without_fills(candidate)
    if reference.shape != candidate.shape:
        return _transposition(reference, candidate)
    error = _energy(candidate - reference)
    if not error:
        return ""
    for sentence, changed in _changes(reference, candidate):
        if _energy(candidate - changed) <= _LEFT * error:
            return sentence
    return _confinement(np.square(candidate - reference))


def _without_fills(values: Array) -> Array:
    """Replace NaN, infinities and a mask's fill with 0."""
    return np.where(abs(values) < _MASK_FILL, values, 0)


def _transposition(reference: Array, candidate: Array) -> str:
    """Describe the order of axes that turns the reference into a candidate of another shape, if one does."""
    if reference.ndim > _MOST_AXES:
        return ""
    for order in permutations(range(reference.ndim)):
        transposed = reference.transpose(order)
        if transposed.shape == candidate.shape and _energy(transposed - candidate) <= _LEFT * _energy(reference):
            return f"It is the reference transposed, with the axes in the order {list(order)}."
    return ""


def _energy(values: Array) -> float:
    return float(np.vdot(values, values))


def _axis_name(axis: int, rank: int) -> str:
    return "the last axis" if axis == rank - 1 else f"axis {axis}"


def _changes(reference: Array, candidate: Array) -> Iterator[tuple[str, Array]]:
    """Yield each simple change as a sentence, with the reference changed in that way. The simplest come first."""
    shape, rank = reference.shape, reference.ndim
    factor = float(np.vdot(reference, candidate)) / (_energy(reference) or 1)
    digits = max(4, 2 - int(np.log10(abs(factor - 1) or 1)))  # enough to tell it from 1
    yield f"It is the reference times {factor:.{digits}g}." if factor else "It is all zero.", reference * factor
    offset = float((candidate - reference).mean())
    yield f"It is the reference plus {offset:.4g}.", reference + offset
    for first, second in combinations(range(rank), 2):
        if shape[first] == shape[second] > 1:
            yield f"It is the reference transposed, in axes {first} and {second}.", reference.swapaxes(first, second)
    axes = [axis for axis in reversed(range(rank)) if shape[axis] > 1]
    for axis in axes:
        if shape[axis] > 2:
            yield from _shifts(reference, candidate, axis)
    for axis in axes:
        order = _order_along(reference, candidate, axis)
        yield f"It is the reference {_order_name(order)} along {_axis_name(axis, rank)}.", reference.take(order, axis)
    channels = shape[-1]
    if channels > 1 and reference.size >= _FEWEST_ROWS * channels:
        yield from _changes_by_channel(reference, candidate)


def _shifts(reference: Array, candidate: Array, axis: int) -> Iterator[tuple[str, Array]]:
    for step, direction, edge in ((1, "later", 0), (-1, "earlier", -1)):
        shifted = np.roll(reference, step, axis)
        shifted.swapaxes(0, axis)[edge] = candidate.swapaxes(0, axis)[edge]  # whatever is shifted in
        along = _axis_name(axis, reference.ndim)
        yield f"It is the reference shifted one position {direction}, along {along}.", shifted


def _changes_by_channel(reference: Array, candidate: Array) -> Iterator[tuple[str, Array]]:
    """Yield a constant added to each channel, and a factor for each channel or row."""
    row_axes = tuple(range(reference.ndim - 1))
    bias = (candidate - reference).mean(row_axes)
    yield "It is the reference plus a constant for each channel, as a bias would give.", reference + bias
    if reference.shape[-1] < _FEWEST_ROWS:
        return
    for summed_axes, unit in ((row_axes, "channel"), (-1, "row")):
        products = (reference * candidate).sum(summed_axes, keepdims=True)
        squares = np.square(reference).sum(summed_axes, keepdims=True)
        changes = abs(products - squares)
        if np.mean(changes > _NOTABLE_FACTOR * changes.max()) > 0.5:  # if only a few change, naming them tells more
            scaled = reference * products / np.where(squares, squares, 1)
            yield f"It is the reference times a factor for each {unit}.", scaled


def _sampled_slices(values: Array, axis: int) -> Array:
    """Return a matrix with a row for each slice along the axis, which holds a few of that slice's values."""
    slices = values.swapaxes(0, axis).reshape(values.shape[axis], -1)
    return slices[:, :: math.ceil(slices.shape[1] / _COMPARED_VALUES)]


def _order_along(reference: Array, candidate: Array, axis: int) -> Array:
    """Return, for each of the candidate's slices, the index of the reference's that is most like it.

    If they cannot be paired with any confidence, it is the identity.
    """
    first = _sampled_slices(reference, axis)
    second = _sampled_slices(candidate, axis)
    count, width = first.shape
    if width < 2 and count <= _FEWEST_RANKED:
        return np.arange(count)
    if width < 2 or count > _MOST_SLICES:  # ranks will do, and are right where there is no noise
        order = np.empty(count, int)
        order[second.sum(1).argsort()] = first.sum(1).argsort()
        return order
    distances = np.square(first).sum(1, dtype=np.float32) - 2 * second.astype(np.float32) @ first.astype(np.float32).T
    nearest: Array = distances.argmin(1)
    return nearest if len(np.unique(nearest)) > _DISTINCT_SHARE * count else np.arange(count)


def _order_name(order: Array) -> str:
    """Name a permutation. The one that it knows is that between the two layouts of rotary embeddings."""
    identity = np.arange(len(order))
    for size in range(4, len(order) + 1, 2):
        if len(order) % size:
            continue
        for block_shape in ((2, size // 2), (size // 2, 2)):
            if np.mean(order == identity.reshape(-1, *block_shape).swapaxes(1, 2).ravel()) > _SAME_ORDER:
                return f"with halves and interleaved pairs exchanged, in blocks of {size},"
    return "permuted"


def _confinement(squared_errors: Array) -> str:
    """Say which indices along each axis hold most of the error, if each of the others holds next to none."""
    wrong_at: list[str] = []
    right_at: list[str] = []
    for axis, length in enumerate(squared_errors.shape):
        if length < 2:
            continue
        errors = squared_errors.swapaxes(0, axis).reshape(length, -1).sum(1)
        ranked = np.sort(errors)
        gap = int(np.argmax(ranked[1:] / np.maximum(ranked[:-1], ranked[-1] * 1e-12)))  # the widest, by ratio
        if ranked[gap + 1] > _CONFINED_RATIO * ranked[gap] and ranked[: gap + 1].sum() <= ranked.sum() / 2:
            is_wrong = errors > ranked[gap]
            along = _axis_name(axis, squared_errors.ndim)
            if is_wrong.mean() <= _FEW:
                wrong_at.append(f"{_indices_text(np.flatnonzero(is_wrong), length)} along {along}")
            else:
                right_at.append(f"{_indices_text(np.flatnonzero(~is_wrong), length)} along {along}")
    if wrong_at:
        return f"It differs only at {', and at '.join(wrong_at)}."
    return f"It is right only at {right_at[0]}." if right_at else ""


def _indices_text(indices: Array, length: int) -> str:
    """Describe some indices of an axis, as in "indices 0 to 3 and 7 of 16"."""
    count = len(indices)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    if len(runs) > _MOST_RUNS:
        return f"{count:,} of {length:,} indices, of which the first is {indices[0]},"
    spans = listed(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
    text = f"{'index' if count == 1 else 'indices'} {spans} of {length:,}"
    is_aligned_block = len(runs) == 1 and length % count == 0 and indices[0] % count == 0
    if is_aligned_block and count >= _SMALLEST_HEAD:
        text += f" (block {indices[0] // count} of {length // count}, as one head would be)"
    return text
