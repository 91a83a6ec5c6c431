"""Arrays that are computed a rectangular block at a time, and the steps that every layout is built from.

Each step is a partial of a module's function, so that a decoded tensor can be sent to a worker.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.storage.slices import Slices, read_in_slices
from numstab_core.files.tensor import Read

Shape = tuple[int, ...]

_BAND = 1 << 22  # elements that are read at once, when only some columns of each row are wanted


@dataclass(frozen=True)
class LazyArray:
    """An array of which any rectangular block can be computed on request. Layouts chain these to decode a weight."""

    shape: Shape
    block: Callable[[Slices], NDArray[Any]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return read_in_slices(self.shape, self.block, start, stop)

    def whole(self) -> NDArray[Any]:
        return self.read(0, self.size).reshape(self.shape)

    def reshaped(self, shape: Shape) -> "LazyArray":
        return self if shape == self.shape else from_flat(self.read, shape)

    def transposed(self) -> "LazyArray":
        """With its last two axes swapped."""
        return LazyArray((*self.shape[:-2], self.shape[-1], self.shape[-2]), partial(_transposed, self))


def from_flat(read: Read, shape: Shape) -> LazyArray:
    """View flat values as an array of this shape."""
    return LazyArray(shape, partial(_row_major, read, shape, 0))


def _sizes(slices: Slices) -> Shape:
    return tuple(axis.stop - axis.start for axis in slices)


def _row_major(read: Read, shape: Shape, offset: int, slices: Slices) -> NDArray[Any]:
    if not shape:
        return read(offset, offset + 1).reshape(())
    inner = math.prod(shape[1:])
    first, last = slices[0].start, slices[0].stop
    if _sizes(slices[1:]) == shape[1:]:
        return read(offset + first * inner, offset + last * inner).reshape(_sizes(slices))
    if last - first == 1 or inner > _BAND:
        return np.stack([_row_major(read, shape[1:], offset + row * inner, slices[1:]) for row in range(first, last)])
    step = _BAND // inner
    bands = (read(offset + row * inner, offset + min(row + step, last) * inner) for row in range(first, last, step))
    return np.concatenate([band.reshape(-1, *shape[1:])[:, *slices[1:]].copy() for band in bands])


def _transposed(array: LazyArray, slices: Slices) -> NDArray[Any]:
    return array.block((*slices[:-2], slices[-1], slices[-2])).mT


def elementwise(function: Callable[..., NDArray[Any]], *arrays: LazyArray) -> LazyArray:
    """Apply a function to arrays of one shape. A scale that overflows gives infinities, which a scan reports."""
    return LazyArray(arrays[0].shape, partial(_elementwise, function, arrays))


def _elementwise(function: Callable[..., NDArray[Any]], arrays: Sequence[LazyArray], slices: Slices) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return np.asarray(function(*(array.block(slices) for array in arrays)))


def looked_up(codes: LazyArray, table: NDArray[Any]) -> LazyArray:
    """Replace each code by its entry in `table`."""
    return elementwise(table.take, codes)


def as_floats(array: LazyArray) -> LazyArray:
    return elementwise(_as_floats, array)


def _as_floats(values: NDArray[Any]) -> NDArray[Any]:
    if values.itemsize == 1 and values.dtype.kind not in "iub":  # a table is several times faster than the cast
        return np.asarray(_every_value(values.dtype).take(values.view(np.uint8)))
    return values.astype(np.float32, copy=False)


@cache
def _every_value(dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def unpacked(words: LazyArray, word_bits: int, bits: int, count: int, order: tuple[int, ...] = (0,)) -> LazyArray:
    """The first `count` unsigned fields of `bits` bits in each row, which is one stream from its lowest bit up.

    Where values are shuffled within a word, `order` gives the field that holds each.
    """
    return LazyArray((*words.shape[:-1], count), partial(_unpacked, words, word_bits, bits, order))


def _unpacked(words: LazyArray, word_bits: int, bits: int, order: tuple[int, ...], slices: Slices) -> NDArray[Any]:
    period = math.lcm(bits, word_bits)  # fields and words start together once in so many bits
    first, last = slices[-1].start * bits // period, -(-slices[-1].stop * bits // period)
    wanted = slice(first * period // word_bits, min(last * period // word_bits, words.shape[-1]))
    octets = np.ascontiguousarray(words.block((*slices[:-1], wanted))).view(np.uint8)
    rows = octets.shape[:-1]
    if 8 % bits == 0:
        fields = _fields_of_bytes(bits).take(octets).view(np.uint8)
    else:
        stream = np.unpackbits(octets, -1, octets.shape[-1] * 8 // bits * bits, "little")
        fields = np.packbits(stream.reshape(*rows, -1, bits), -1, "little")[..., 0]
    if len(order) > 1:
        fields = fields.reshape(*rows, -1, len(order)).take(order, -1).reshape(*rows, -1)
    skipped = first * period // bits
    return fields[..., slices[-1].start - skipped : slices[-1].stop - skipped]


@cache
def _fields_of_bytes(bits: int) -> NDArray[Any]:
    """Each byte's fields side by side in one wider integer, so that one look-up fetches them all."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return fields.astype(np.uint8).view(f"u{8 // bits}").ravel()


def repeat_over_blocks(grid: LazyArray, shape: Shape, lengths: Shape) -> LazyArray:
    """Each element of `grid` repeated over a block with sides of `lengths`. Blocks at the edges may be partial."""
    return LazyArray(shape, partial(_spread, grid, lengths))


def _spread(grid: LazyArray, lengths: Shape, slices: Slices) -> NDArray[Any]:
    pairs = list(zip(slices, lengths, strict=True))
    values = grid.block(tuple(slice(axis.start // length, -(-axis.stop // length)) for axis, length in pairs))
    for number, (axis, length) in enumerate(pairs):
        if length > 1 and values.shape[number] > 1:
            edges = np.arange(values.shape[number] + 1) * length + axis.start // length * length
            values = values.repeat(np.diff(edges.clip(axis.start, axis.stop)), number)
    return np.broadcast_to(values, _sizes(slices))


def gathered(grid: LazyArray, columns: LazyArray) -> LazyArray:
    """The columns of `grid` that a vector of indices names."""
    return LazyArray((*grid.shape[:-1], columns.size), partial(_gathered, grid, columns))


def _gathered(grid: LazyArray, columns: LazyArray, slices: Slices) -> NDArray[Any]:
    return grid.block((*slices[:-1], slice(0, grid.shape[-1]))).take(columns.block(slices[-1:]), -1)
