"""Reads a range of elements from a tensor that can only be read in rectangular blocks, or in parts."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Slices = tuple[slice, ...]  # one slice for each axis


def slices_of(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Slices]:
    """Cut the elements `start` to `stop`, in row-major order, into rectangular blocks: at most two for each axis."""
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        if offset or stop - start < inner:
            end = min(offset + stop - start, inner)
            yield from ((slice(row, row + 1), *slices) for slices in slices_of(shape[1:], offset, end))
            start += end - offset
        else:
            yield slice(row, stop // inner), *(slice(0, size) for size in shape[1:])
            start = stop // inner * inner


def read_in_slices(
    shape: tuple[int, ...], read: Callable[[Slices], NDArray[Any]], start: int, stop: int
) -> NDArray[Any]:
    """Read the elements `start` to `stop`, through a function that reads rectangular blocks."""
    parts = [np.ravel(read(slices)) for slices in slices_of(shape, start, stop)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def read_in_parts(parts: Sequence[Any], start: int, stop: int) -> NDArray[Any]:
    """Read the elements `start` to `stop` of flat tensors that follow one another."""
    pieces = []
    for part in parts:
        if start < part.shape[0] and stop > 0:
            pieces.append(part.read(max(start, 0), min(stop, part.shape[0])))
        start, stop = start - part.shape[0], stop - part.shape[0]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
