"""Says how one array differs from another, where a simple change accounts for nearly all of the difference."""

from collections.abc import Iterator
from itertools import combinations, permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.phrases import listed

MOST_VALUES = 1 << 23
_LEFT = 0.02  # of the error's energy, at most, once the change is undone
_FEWEST_ROWS = 4  # for a constant in each channel to be more than a restatement of the error
_MOST_RUNS = 3

Array = NDArray[Any]


def how_it_differs(reference: Array, candidate: Array) -> str:
    """A sentence about the candidate, or nothing."""
    if not 1 < reference.size == candidate.size <= MOST_VALUES:
        return ""
    x, y = reference.astype(np.float64), candidate.astype(np.float64)
    if np.isnan(x).sum() != np.isnan(y).sum():
        return ""
    x, y = (np.where(abs(each) < 1e30, each, 0) for each in (x, y))  # without NaN, and a mask's fill
    if x.shape != y.shape:
        orders = (order for order in permutations(range(x.ndim)) if x.ndim < 6 and x.transpose(order).shape == y.shape)
        found = next((order for order in orders if _energy(x.transpose(order) - y) <= _LEFT * _energy(x)), None)
        return f"It is the reference transposed, with the axes in the order {list(found)}." if found else ""
    if not (noise := _energy(y - x)):
        return ""
    found_change = next((words for words, changed in _changes(x, y) if _energy(y - changed) <= _LEFT * noise), "")
    return found_change or _confinement(np.square(y - x))


def _energy(values: Array) -> float:
    return float(np.vdot(values, values))


def _axis_name(axis: int, rank: int) -> str:
    return "the last axis" if axis == rank - 1 else f"axis {axis}"


def _changes(x: Array, y: Array) -> Iterator[tuple[str, Array]]:
    """Each in words, with the reference changed in that way."""
    factor, offset = float(np.vdot(x, y)) / (_energy(x) or 1), float((y - x).mean())
    digits = f".{max(4, 2 - int(np.log10(abs(factor - 1) or 1)))}g"
    yield f"It is the reference times {factor:{digits}}." if factor else "It is all zero.", x * factor
    yield f"It is the reference plus {offset:.4g}.", x + offset
    for first, second in combinations(range(x.ndim), 2):
        if x.shape[first] == x.shape[second] > 1:
            yield f"It is the reference transposed, in axes {first} and {second}.", x.swapaxes(first, second)
    axes = [axis for axis in reversed(range(x.ndim)) if x.shape[axis] > 1]
    for axis in axes:
        for step, way in ((1, "later"), (-1, "earlier")) if x.shape[axis] > 2 else ():
            shifted = np.roll(x, step, axis)
            shifted.swapaxes(0, axis)[min(step, 0)] = y.swapaxes(0, axis)[min(step, 0)]  # whatever is shifted in
            yield f"It is the reference shifted one position {way}, along {_axis_name(axis, x.ndim)}.", shifted
    for axis in axes:
        order = _order_along(x, y, axis)
        yield f"It is the reference {_order_name(order)} along {_axis_name(axis, x.ndim)}.", x.take(order, axis)
    if x.size >= _FEWEST_ROWS * x.shape[-1] > _FEWEST_ROWS:
        rows = tuple(range(x.ndim - 1))
        yield "It is the reference plus a constant for each channel, as a bias would give.", x + (y - x).mean(rows)
        for along, each in ((rows, "channel"), (-1, "row")) if x.shape[-1] >= _FEWEST_ROWS else ():
            above, below = (x * y).sum(along, keepdims=True), np.square(x).sum(along, keepdims=True)
            if np.mean(abs(above - below) > 0.02 * abs(above - below).max()) > 0.5:  # else a few of them tell more
                yield f"It is the reference times a factor for each {each}.", x * above / np.where(below, below, 1)


def _order_along(x: Array, y: Array, axis: int) -> Array:
    """For each of the candidate's slices, the place of the reference's that is most like it."""
    first, second = (each.swapaxes(0, axis).reshape(each.shape[axis], -1) for each in (x, y))
    first, second = (each[:, :: -(-each.shape[1] // 64)] for each in (first, second))
    if len(first) > 8192 or first.shape[1] < 2:  # ranks will do, and are right where there is no noise
        order = np.empty(len(first), int)
        order[second.sum(1).argsort()] = first.sum(1).argsort()
        return order if first.shape[1] > 1 or len(first) > 64 else np.arange(len(first))
    distances = np.square(first).sum(1, dtype=np.float32) - 2 * second.astype(np.float32) @ first.astype(np.float32).T
    nearest: Array = distances.argmin(1)
    return nearest if len(np.unique(nearest)) > 0.9 * len(nearest) else np.arange(len(first))


def _order_name(order: Array) -> str:
    places = np.arange(len(order))
    for size in (size for size in range(4, len(order) + 1, 2) if len(order) % size == 0):
        for halves in ((2, size // 2), (size // 2, 2)):
            if np.mean(order == places.reshape(-1, *halves).swapaxes(1, 2).ravel()) > 0.95:
                return f"with halves and interleaved pairs exchanged, in blocks of {size},"
    return "permuted"


def _confinement(squares: Array) -> str:
    """Along each axis, the places that hold most of the error, while each of the others holds next to none."""
    few, most = list[str](), list[str]()
    for axis in (axis for axis in range(squares.ndim) if squares.shape[axis] > 1):
        each, along = squares.swapaxes(0, axis).reshape(squares.shape[axis], -1).sum(1), _axis_name(axis, squares.ndim)
        ranked = np.sort(each)
        gap = int(np.argmax(ranked[1:] / np.maximum(ranked[:-1], ranked[-1] * 1e-12)))
        if ranked[gap + 1] > 100 * ranked[gap] and ranked[: gap + 1].sum() <= ranked.sum() / 2:
            is_few = (wrong := each > ranked[gap]).mean() <= 0.75
            (few if is_few else most).append(f"{_places(np.flatnonzero(wrong == is_few), len(each))} along {along}")
    if few:
        return f"It differs only at {', and at '.join(few)}."
    return f"It is right only at {most[0]}." if most else ""


def _places(wrong: Array, length: int) -> str:
    runs = np.split(wrong, np.flatnonzero(np.diff(wrong) > 1) + 1)
    if len(runs) > _MOST_RUNS:
        return f"{len(wrong):,} of {length:,} indices, of which the first is {wrong[0]},"
    words = listed(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)
    is_block = len(runs) == 1 and len(wrong) >= 8 and length % len(wrong) == 0 == wrong[0] % len(wrong)
    head = f" (block {wrong[0] // len(wrong)} of {length // len(wrong)}, as one head would be)" * bool(is_block)
    return f"{'index' if len(wrong) == 1 else 'indices'} {words} of {length:,}{head}"
