"""Finds a zip archive's members as regions of a file, so that they can be mapped."""

import lzma
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.base.progress import Progress
from numstab_core.files import limits
from numstab_core.files.storage.mapped import Region, scratch_regions

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and the extra field
MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_SMALLEST = 22  # the record that ends a zip file
_COPY_BYTES = 1 << 23


@contextmanager
def _opened(file: Region) -> Iterator[tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]]:
    try:
        if file.size < _SMALLEST:
            raise DamagedError("the zip directory at its end is missing")
        with zipfile.ZipFile(file.stream()) as archive:
            infos = [info for info in archive.infolist() if not info.is_dir() and not _is_clutter(info.filename)]
            limits.check_count(len(infos), file.path.name)
            if any(info.flag_bits & 1 for info in infos):
                raise NumstabError(f"{file.path.name} is encrypted. Unpack it first.")
            if min((info.header_offset for info in archive.infolist()), default=0):  # that of a zip inside it
                raise DamagedError("the zip directory at its end is missing")
            if sum(info.compress_size for info in infos) > file.size:
                raise DamagedError("its members claim more bytes than the file has")
            yield archive, infos
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, NotImplementedError) as error:
        reason = "the zip directory at its end is missing" if "not a zip" in str(error) else f"bad zip data ({error})"
        raise DamagedError(reason) from error


def member_names(file: Region) -> list[str]:
    with _opened(file) as (_, infos):
        return [info.filename for info in infos]


def members(file: Region, progress: Progress) -> dict[str, Region]:
    """Stored members stay in place. Compressed ones are unpacked into a scratch file that goes when they do."""
    with _opened(file) as (archive, infos):
        packed, content = [info for info in infos if info.compress_type != zipfile.ZIP_STORED], file.map()
        regions = (
            scratch_regions(file.path.name, _contents(archive, packed, file.path.name, progress)) if packed else []
        )
        unpacked = dict(zip(packed, regions, strict=True))
        return {info.filename: unpacked.get(info) or _in_place(file, content, info) for info in infos}


def extract(file: Region, folder: Path, progress: Progress) -> None:
    with _opened(file) as (archive, infos):
        for info, pieces in zip(infos, _contents(archive, infos, file.path.name, progress), strict=True):
            parts = PureWindowsPath(info.filename)  # which splits at either slash
            if parts.anchor or ".." in parts.parts:
                raise NumstabError(f"{file.path.name} names {info.filename}, which is outside its folder.")
            (path := folder.joinpath(*parts.parts)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as target:
                target.writelines(pieces)


def _is_clutter(name: str) -> bool:
    return PurePosixPath(name).name.startswith("._")  # macOS adds one for each real member


def _in_place(file: Region, content: memoryview, info: zipfile.ZipInfo) -> Region:
    signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(content, info.header_offset)
    if signature != b"PK\x03\x04":
        raise DamagedError(f"{info.filename} is not where the zip directory says")
    return file.part(info.header_offset + _LOCAL_HEADER.size + name_length + extra_length, info.compress_size)


def _contents(
    archive: zipfile.ZipFile, infos: list[zipfile.ZipInfo], name: str, progress: Progress
) -> Iterator[Iterator[bytes]]:
    total, free = sum(info.file_size for info in infos), shutil.disk_usage(tempfile.gettempdir()).free
    if total > min(limits.UNPACKED_BYTES, free):
        raise NumstabError(
            f"{name} would unpack to {size_text(total)}. The limit is {size_text(limits.UNPACKED_BYTES)}, and the "
            f"temporary folder has {size_text(free)} free. Unpack it yourself, or save it without compression."
        )
    done = 0

    def pieces(info: zipfile.ZipInfo) -> Iterator[bytes]:
        nonlocal done
        with archive.open(info) as member:
            while piece := member.read(_COPY_BYTES):
                progress((done := done + len(piece)) / total, f"Unpacking {name}")
                yield piece

    return map(pieces, infos)
