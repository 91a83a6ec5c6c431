"""A run of bytes in a file. It is opened for one read at a time, so no tensor holds memory or a descriptor.

Values are copied out of the file. Touching a memory map of one that was cut short since would kill the process.
"""

import io
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.files import limits
from numstab_core.files.storage.strided import Fill

_STREAM_BUFFER = 1 << 15
_CHECKSUM_BUFFER = 1 << 18  # which stays in the processor's cache


class UnreadableError(NumstabError):
    """A file is no longer, or not here, what it was when it was opened."""


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is written: its size and its times.

    A writer can set the time of modification back, as `cp -p` does, but not the time of change.
    """
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Checksum:
    """The CRC-32 that an archive records for one of its members."""

    member: str
    offset: int  # of the member in the file
    size: int
    crc: int


@dataclass(frozen=True)
class FileRegion:
    """A run of bytes in a file. Readers get one in place of an open file, and cut parts from it for their tensors.

    Each read opens the file anew, and raises UnreadableError if it has changed.
    """

    path: Path
    offset: int
    size: int
    version: tuple[int, ...] | None  # of the file when it was opened; None for a scratch file of our own
    owner: object = field(default=None, compare=False)  # keeps a scratch file alive
    checksum: Checksum | None = field(default=None, compare=False)  # of the archive's member that it lies in

    @classmethod
    def whole(cls, path: Path, owner: object = None) -> "FileRegion":
        status = path.stat()
        return cls(path.absolute(), 0, status.st_size, version_of(status), owner)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that goes to a worker does not own the scratch file."""
        return vars(self) | {"owner": None}

    def part(self, offset: int, size: int) -> "FileRegion":
        """The region of `size` bytes from `offset` within this one. Raises DamagedError if it does not fit."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DamagedError(f"data should reach byte {offset + size:,} of {self.size:,}")
        return FileRegion(self.path, self.offset + offset, size, self.version, self.owner, self.checksum)

    def after(self, offset: int) -> "FileRegion":
        return self.part(offset, max(self.size - offset, 0))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Read the bytes from `start` to `stop`. Like a slice, this ends early where the region does."""
        self.verify()
        size = max(min(self.size if stop is None else stop, self.size) - start, 0)
        with self._opened() as file:
            file.seek(self.offset + min(start, self.size))
            buffered = io.BufferedReader(file)  # which reads on until it has them all
            content = buffered.read(size)
            buffered.detach()
        return content

    @contextmanager
    def reading(self) -> Iterator[Fill]:
        """Gives a function that fills a buffer from an offset. What it read holds only if the block raises nothing."""
        with self._opened() as file:

            def fill(start: int, buffer: memoryview) -> None:
                file.seek(self.offset + start)
                while buffer.nbytes:
                    count = file.readinto(buffer)
                    if not count:
                        raise self._changed()
                    buffer = buffer[count:]

            yield fill

    def verify(self) -> None:
        """Raise NumstabError if this lies in an archive's member that does not match its checksum.

        A member is read for this once, just before its values are, which then come from the page cache. `read` and
        `stream` call this by themselves. Whoever uses `reading` must call it.
        """
        checksum = self.checksum
        if checksum and _crc_of(FileRegion(self.path, checksum.offset, checksum.size, self.version)) != checksum.crc:
            with reading_file(self.path.name):
                raise DamagedError(f"{checksum.member} does not match its checksum")

    def check_unchanged(self) -> None:
        with self._opened():
            pass

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        """Open the file, and check afterwards that it is unchanged.

        That is soon enough, since a write stamps the file's time before it changes any byte.
        """
        try:
            with io.FileIO(self.path) as file:
                yield file
                status = os.fstat(file.fileno())
        except OSError as error:
            raise UnreadableError(f"{self.path.name} cannot be read: {error.strerror}.") from error
        if self.version not in (None, version_of(status)):
            raise self._changed()

    def _changed(self) -> UnreadableError:
        return UnreadableError(
            f"{self.path.name} has changed since it was opened. Open it again, or a copy if it is still being written."
        )

    def stream(self) -> IO[bytes]:
        """The region as a file object, for libraries that want one. It need not be closed."""
        self.verify()
        return _Stream(self)

    def check_size(self, limit: int) -> None:
        if self.size > limit:
            raise NumstabError(f"{self.path.name} has {self.size:,} bytes, and the limit for its kind is {limit:,}.")

    def whole_content(self, limit: int) -> bytes:
        self.check_size(limit)
        return self.read()

    def neighbour(self, name: str) -> "FileRegion":
        """Open a file that this one names, if it lies in the same folder.

        The Hub's cache links both into another folder, which counts as their own.
        """
        path = self.path.parent / name
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        if os.path.isabs(name) or ".." in Path(name).parts or not any(map(path.resolve().is_relative_to, folders)):
            raise NumstabError(f"{self.path.name} names {name}, which is outside its folder and so is not read.")
        if not path.is_file():
            raise MissingFileError(f"{name} is missing. {self.path.name} needs it beside it.", names=[path.name])
        return FileRegion.whole(path, self.owner)


@lru_cache(maxsize=1024)  # many tensors can be views of one member
def _crc_of(region: FileRegion) -> int:
    crc = 0
    buffer = memoryview(bytearray(min(region.size, _CHECKSUM_BUFFER)))
    with region.reading() as fill:
        for start in range(0, region.size, _CHECKSUM_BUFFER):
            piece = buffer[: region.size - start]
            fill(start, piece)
            crc = zlib.crc32(piece, crc)
    return crc


class _RawStream(io.RawIOBase):
    """A FileRegion as an unbuffered file object."""

    def __init__(self, region: FileRegion) -> None:
        self._region = region
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._region.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(self._region.size - self._position, 0)]
        with self._region.reading() as fill:
            fill(min(self._position, self._region.size), target)
        self._position += target.nbytes
        return target.nbytes


class _Stream(io.BufferedReader):
    def __init__(self, region: FileRegion) -> None:
        super().__init__(_RawStream(region), _STREAM_BUFFER)
        self._size = region.size

    def read(self, size: int | None = -1) -> bytes:
        """Read at most the region's size.

        Memory is taken before anything is read, and a damaged file can ask for any size.
        """
        return super().read(self._size if size is None or size < 0 else min(size, self._size))


def scratch_regions(name: str, contents: Iterable[Iterable[bytes]]) -> list[FileRegion]:
    """Write each content, given in pieces, to a scratch file that goes when the regions do."""
    folder = tempfile.TemporaryDirectory(prefix="numstab-")
    path = Path(folder.name, name)
    regions = []
    with path.open("wb") as scratch:
        for pieces in contents:
            start = scratch.tell()
            scratch.writelines(pieces)
            regions.append(FileRegion(path, offset=start, size=scratch.tell() - start, version=None, owner=folder))
    return regions


def size_of(data: FileRegion | bytes) -> int:
    return data.size if isinstance(data, FileRegion) else len(data)


def part_of(data: FileRegion | bytes, offset: int, size: int) -> FileRegion | bytes:
    if isinstance(data, FileRegion):
        return data.part(offset, size)
    if not 0 <= offset <= offset + size <= len(data):
        raise DamagedError(f"data should reach byte {offset + size:,} of {len(data):,}")
    return data[offset : offset + size]


def whole_numbers(values: Any, what: str) -> tuple[int, ...]:
    """Check a shape, strides or offsets as a file gave them. `what` names them in the DamagedError."""
    if not isinstance(values, (list, tuple)):
        raise DamagedError(f"{what} is not a list of whole numbers")
    for number in values:
        if type(number) is not int or not 0 <= number < 2**63:
            raise DamagedError(f"{what} is not a list of whole numbers")
    if len(values) > limits.RANK:
        raise DamagedError(f"{what} has {len(values):,} axes, and the limit is {limits.RANK}")
    return tuple(values)
