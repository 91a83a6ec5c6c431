"""Reads a range of elements from a tensor that can only be read in rectangular blocks."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]  # one slice for each axis


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """At most two boxes an axis that, in order, hold just the elements `start` to `stop` in row-major order."""
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        if offset or stop - start < inner:
            end = min(offset + stop - start, inner)
            yield from ((slice(row, row + 1), *box) for box in boxes(shape[1:], offset, end))
            start += end - offset
        else:
            yield slice(row, stop // inner), *(slice(0, size) for size in shape[1:])
            start = stop // inner * inner


def read_boxes(shape: tuple[int, ...], read: Callable[[Box], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
    parts = [np.ravel(read(box)) for box in boxes(shape, start, stop)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
