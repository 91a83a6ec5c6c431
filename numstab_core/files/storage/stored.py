"""Tensors over raw bytes, in a file or in memory, and reading many small ones at once."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError
from numstab_core.files.storage.mapped import FileRegion, size_of
from numstab_core.files.storage.strided import read_strided
from numstab_core.files.tensor import Tensor, flat_range, layout_identity, lazy_entry
from numstab_core.results.skipped import Skipped


class _ByteLayout(NamedTuple):
    """How a tensor lies in its bytes. Thousands of a checkpoint's tensors can share one."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, as is the offset
    offset: int
    big_endian: bool
    needed: int  # bytes
    is_plain: bool  # whether its bytes are its values, in order
    identity: Hashable


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements, of a contiguous tensor of this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=1024)
def _layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], given: tuple[int, ...] | None, offset: int, big_endian: bool
) -> _ByteLayout:
    strides = row_major(shape) if given is None else given
    width = dtype.itemsize
    axes = list(zip(shape, strides, strict=True))
    return _ByteLayout(
        dtype=dtype,
        shape=shape,
        strides=tuple(stride * width if size > 1 else 0 for size, stride in axes),
        offset=offset * width,
        big_endian=big_endian,
        needed=0 if 0 in shape else width * (offset + 1 + sum((size - 1) * stride for size, stride in axes)),
        is_plain=strides == row_major(shape) and not big_endian and np.little_endian,
        identity=(offset, dtype.name, layout_identity(shape, strides)),
    )


@dataclass(slots=True, eq=False)
class _Reader:
    """A stored tensor's `read`. It is a class so that it can be sent to a worker, and `read_stack` can look inside."""

    data: FileRegion | bytes
    layout: _ByteLayout

    def __call__(self, start: int, stop: int) -> NDArray[Any]:
        dtype, shape, strides, offset, big_endian, *_ = self.layout
        unsigned = f"{'>' if big_endian else '<'}u{dtype.itemsize}"  # as integers, since bf16 has no big-endian type
        if isinstance(self.data, bytes):
            return flat_range(np.ndarray(shape, unsigned, self.data, offset, strides), start, stop).view(dtype)
        if start == 0:  # so that on a cluster, one worker checks each tensor
            self.data.verify()
        with self.data.reading() as fill:
            values = read_strided(fill, np.dtype(unsigned), shape, strides, offset, start, stop)
        return values.astype(values.dtype.newbyteorder("="), copy=False).view(dtype)


def stored_tensor(
    name: str,
    data: FileRegion | bytes,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    offset: int = 0,
    big_endian: bool = False,
) -> Tensor | Skipped:
    """Make the entry for a tensor over raw bytes. `strides` and `offset` count elements."""
    layout = _layout(dtype, shape, strides, offset, big_endian)
    if layout.needed > size_of(data):
        raise DamagedError(f"{name or 'its tensor'} needs {layout.needed:,} bytes, but {size_of(data):,} are stored")
    data_identity = (str(data.path), data.offset, data.size, data.version) if isinstance(data, FileRegion) else id(data)
    entry = lazy_entry(name, shape, dtype, _Reader(data, layout), (data_identity, layout.identity))
    if isinstance(data, FileRegion) and not isinstance(entry, Tensor):  # nothing may ever read it
        data.verify()
    return entry


def read_stack(tensors: Sequence[Tensor]) -> NDArray[Any]:
    """Read tensors of one size and format into a row each. A file is opened once for all that it holds."""
    size = tensors[0].size
    stack = np.empty((len(tensors), size), tensors[0].format.dtype)
    in_files = []
    for row, tensor in enumerate(tensors):
        read = tensor.read
        if isinstance(read, _Reader) and isinstance(read.data, FileRegion) and read.layout.is_plain:
            read.data.verify()
            in_files.append((row, read.data, read.layout.offset))
        else:
            stack[row] = read(0, size)
    memory = stack.reshape(-1).view(np.uint8).data
    row_bytes = size * stack.itemsize
    for _, group in groupby(in_files, lambda member: (member[1].path, member[1].version)):
        members = list(group)
        _, first_region, _ = members[0]
        with replace(first_region, offset=0).reading() as fill:
            for row, region, offset in members:
                fill(region.offset + offset, memory[row * row_bytes : (row + 1) * row_bytes])
    return stack
