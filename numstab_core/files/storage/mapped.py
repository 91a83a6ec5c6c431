"""Tensors that lie in a file. It is mapped for one read at a time, so none holds memory or a descriptor."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.tensor import Tensor, flat_range, layout_identity, lazy_entry
from numstab_core.results.run import Skipped


class UnreadableError(NumstabError):
    """A file is no longer, or not here, what it was when it was opened."""


@dataclass(frozen=True)
class Region:
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int
    version: tuple[int, int] | None  # the file's size and time when opened; None for a scratch file of our own
    owner: object = field(default=None, compare=False)  # keeps a scratch file alive

    @classmethod
    def whole(cls, path: Path, owner: object = None) -> "Region":
        status = path.stat()
        return cls(path.absolute(), 0, status.st_size, (status.st_size, status.st_mtime_ns), owner)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that goes to a worker does not own the scratch file."""
        return vars(self) | {"owner": None}

    def part(self, offset: int, size: int) -> "Region":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamagedError(f"data should reach byte {offset + size:,} of {self.size:,}")
        return Region(self.path, self.offset + offset, size, self.version, self.owner)

    def map(self) -> memoryview:
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if self.version not in (None, (status.st_size, status.st_mtime_ns)):
                    raise UnreadableError(f"{self.path.name} has changed since it was opened. Open it again.")
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        except OSError as error:
            raise UnreadableError(f"{self.path.name} cannot be read: {error.strerror}.") from error
        return memoryview(content)[self.offset : self.offset + self.size]

    def stream(self) -> IO[bytes]:
        """For libraries that want a file."""
        return cast(IO[bytes], pa.BufferReader(self.map()))

    def whole_content(self, limit: int) -> bytes:
        if self.size > limit:
            raise NumstabError(f"{self.path.name} has {self.size:,} bytes, and the limit for its kind is {limit:,}.")
        return bytes(self.map())

    def neighbour(self, name: str) -> "Region":
        """A file that this one names. The Hub's cache links both into another folder, which counts as their own."""
        path, folders = self.path.parent / name, (self.path.parent.resolve(), self.path.resolve().parent)
        if os.path.isabs(name) or ".." in Path(name).parts or not any(map(path.resolve().is_relative_to, folders)):
            raise NumstabError(f"{self.path.name} names {name}, which is outside its folder and so is not read.")
        if not path.is_file():
            raise NumstabError(f"{name} is missing. {self.path.name} needs it beside it.")
        return Region.whole(path, self.owner)


def scratch_regions(name: str, contents: Iterable[Iterable[bytes]]) -> list[Region]:
    """Each content, given in pieces, in a scratch file that goes when the regions do."""
    folder = tempfile.TemporaryDirectory(prefix="numstab-")
    path, regions = Path(folder.name, name), []
    with path.open("wb") as scratch:
        for pieces in contents:
            start = scratch.tell()
            scratch.writelines(pieces)
            regions.append(Region(path, start, scratch.tell() - start, None, folder))
    return regions


def whole_numbers(values: Any, what: str) -> tuple[int, ...]:
    """A shape, strides or offsets as a file gave them, checked."""
    if not isinstance(values, list | tuple) or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise DamagedError(f"{what} is not a list of whole numbers")
    if len(values) > limits.RANK:
        raise DamagedError(f"{what} has {len(values):,} axes, and the limit is {limits.RANK}")
    return tuple(values)


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def stored_tensor(
    name: str,
    data: Region | bytes,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    offset: int = 0,
    big_endian: bool = False,
) -> Tensor | Skipped:
    """A tensor over raw bytes. `strides` and `offset` count elements."""
    strides = row_major(shape) if strides is None else strides
    width = dtype.itemsize
    needed = width * (offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
    stored = data.size if isinstance(data, Region) else len(data)
    if needed > stored and 0 not in shape:
        raise DamagedError(f"{name or 'its tensor'} needs {needed:,} bytes, but {stored:,} are stored")
    byte_strides = tuple(stride * width if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    read = partial(_read, data, dtype, shape, byte_strides, offset * width, big_endian)
    place = data if isinstance(data, Region) else id(data)
    return lazy_entry(name, shape, dtype, read, (place, offset, dtype.name, layout_identity(shape, strides)))


def _read(
    data: Region | bytes,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    big_endian: bool,
    start: int,
    stop: int,
) -> NDArray[Any]:
    # As integers, since bf16 has no big-endian type.
    unsigned = f"{'>' if big_endian else '<'}u{dtype.itemsize}"
    array: NDArray[Any] = np.ndarray(shape, unsigned, data.map() if isinstance(data, Region) else data, offset, strides)
    return flat_range(array, start, stop).view(dtype)
