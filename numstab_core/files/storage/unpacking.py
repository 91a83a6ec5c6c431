"""Unpacks compressed files into the temporary folder, within the limit and inside the folder given."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.base.progress import Progress
from numstab_core.files import limits
from numstab_core.files.storage.mapped import FileRegion, scratch_regions

COPY_BYTES = 1 << 23
SUFFIXES = (".gz", ".bz2", ".xz")
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b\x08(?!.\0{4}\{)": gzip.open,  # but not the length of a safetensors header that starts alike
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_DECODING_ERRORS = (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


class UnpackBudget:
    """Counts the bytes that one file unpacks to, and refuses more than the limit or the temporary folder allows."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self._name = name
        self._limit = limit or limits.UNPACKED_BYTES
        self._taken = 0
        self._free = shutil.disk_usage(tempfile.gettempdir()).free

    def take(self, size: int) -> None:
        self._taken += size
        if self._taken > min(self._limit, self._free):
            raise NumstabError(
                f"{self._name} would unpack to {size_text(self._taken)} or more. "
                f"The limit is {size_text(self._limit)}, "
                f"and the temporary folder has {size_text(self._free)} free. Unpack it yourself, or save it without "
                "compression."
            )


def plain_name(name: str) -> str:
    """A file's name without the ending that compression adds."""
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _opener(file: FileRegion) -> Callable[..., Any] | None:
    head = file.read(0, 9)
    return next((opener for start, opener in _OPENERS.items() if re.match(start, head, re.DOTALL)), None)


def is_compressed(file: FileRegion) -> bool:
    return _opener(file) is not None


def plain_head(file: FileRegion, size: int) -> bytes:
    """The first bytes of what a file holds, compressed or not."""
    return next(_pieces(file, size), b"") if is_compressed(file) else file.read(0, size)


def decompressed(file: FileRegion, progress: Progress, limit: int | None = None) -> FileRegion:
    """Decompress a file into a scratch file.

    These formats do not record the whole size, so the limit holds as the bytes come.
    """
    room = UnpackBudget(file.path.name, limit)

    def pieces() -> Iterator[bytes]:
        for piece in _pieces(file, COPY_BYTES, progress):
            room.take(len(piece))
            yield piece

    return scratch_regions(file.path.name, [pieces()])[0]


def _pieces(file: FileRegion, size: int, progress: Progress | None = None) -> Iterator[bytes]:
    packed = file.stream()
    opener = _opener(file)
    assert opener
    try:
        with opener(packed) as plain:
            for piece in iter(lambda: plain.read(size), b""):
                if progress:
                    progress(packed.tell() / file.size, f"Unpacking {file.path.name}")
                yield piece
    except _DECODING_ERRORS as error:
        raise DamagedError(f"bad compressed data ({error})") from error


def write_member(folder: Path, member: str, pieces: Iterable[bytes], archive: str) -> None:
    """Write one member of an archive into `folder`.

    A name that comes twice, as appending to an archive makes it, keeps both files.
    """
    parts = PureWindowsPath(member)  # which splits at either slash
    if parts.anchor or ".." in parts.parts or not parts.parts:
        raise NumstabError(f"{archive} names {member}, which is outside its folder.")
    path = folder.joinpath(*parts.parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    free_name = unused_name(path.name, lambda name: path.with_name(name).exists())
    with path.with_name(free_name).open("xb") as target:
        target.writelines(pieces)


def unused_name(name: str, is_used: Callable[[str], bool]) -> str:
    """The name itself if it is free, or else the first such as "name (2).npy" that is."""
    stem, dot, suffix = name.rpartition(".") if "." in name else (name, "", "")
    copy = 1
    while is_used(name):
        copy += 1
        if copy > limits.SAME_NAMES:
            raise DamagedError(f"it holds {stem}{dot}{suffix} more than {limits.SAME_NAMES} times")
        name = f"{stem} ({copy}){dot}{suffix}"
    return name
