"""Reads a range of a tensor's elements from a file, whatever its strides, in few reads and bounded memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.storage.slices import slices_of

Fill = Callable[[int, memoryview], None]  # fills a buffer with the bytes from an offset on

_SLAB_BYTES = 1 << 20  # read at a time, where elements must be picked out; it stays in the processor's cache
_GAP_BYTES = 1 << 13  # reading through a shorter gap costs less than another read


def read_strided(
    fill: Fill,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    start: int,
    stop: int,
) -> NDArray[Any]:
    """Elements `start` to `stop` in row-major order. `strides` and `offset` count bytes."""
    values = np.empty(stop - start, dtype)
    if all(n == 1 or strides[axis] == dtype.itemsize * math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)):
        fill(offset + start * dtype.itemsize, values.view(np.uint8).data)
        return values
    done = 0
    for slices in slices_of(shape, start, stop):
        block = tuple(axis.stop - axis.start for axis in slices)
        corner = offset + sum(axis.start * stride for axis, stride in zip(slices, strides, strict=True))
        count = math.prod(block)
        _gather(fill, values[done : done + count].reshape(block), strides, corner)
        done += count
    return values


def _gather(fill: Fill, block: NDArray[Any], strides: tuple[int, ...], offset: int) -> None:
    """Fill a block from the file, cut along the axis whose steps in the file are longest.

    Each step is one run of bytes.
    """
    axis = max(range(block.ndim), key=lambda axis: strides[axis] if block.shape[axis] > 1 else -1)
    count, stride = block.shape[axis], strides[axis]
    earlier_axes = (slice(None),) * axis
    run_bytes = block.itemsize + sum((n - 1) * strides[other] for other, n in enumerate(block.shape) if other != axis)
    if run_bytes > min(_SLAB_BYTES, _GAP_BYTES + 4 * block.nbytes // count):
        for index in range(count):
            _gather(fill, block[*earlier_axes, index : index + 1], strides, offset + index * stride)
        return
    step = stride if stride - run_bytes <= _GAP_BYTES else run_bytes
    runs_per_slab = _SLAB_BYTES // max(step, 1) or 1
    for first in range(0, count, runs_per_slab):
        part = block[*earlier_axes, first : first + runs_per_slab]
        slab = np.empty((part.shape[axis] - 1) * step + run_bytes, np.uint8).data
        if step == stride:
            fill(offset + first * stride, slab)
        else:
            for index in range(part.shape[axis]):
                fill(offset + (first + index) * stride, slab[index * run_bytes : (index + 1) * run_bytes])
        part[...] = np.ndarray(part.shape, part.dtype, slab, 0, (*strides[:axis], step, *strides[axis + 1 :]))
