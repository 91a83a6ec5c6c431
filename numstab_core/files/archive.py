"""Finds a zip archive's members as regions of a file, so that they can be mapped."""

import lzma
import shutil
import struct
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from numstab_core.files import limits
from numstab_core.files.mapped import DamagedError, Region
from numstab_core.numerics.errors import NumstabError
from numstab_core.results.phrases import size_text
from numstab_core.results.progress import Progress

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and the extra field
_COPY_BYTES = 1 << 23


def members(file: Region, progress: Progress) -> dict[str, Region]:
    """Stored members stay in place. Compressed ones are unpacked into a scratch file that goes when they do."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            infos = [info for info in archive.infolist() if not info.is_dir() and not _is_clutter(info.filename)]
            if any(info.flag_bits & 1 for info in infos):
                raise NumstabError(f"{file.path.name} is encrypted. Unpack it first.")
            if sum(info.compress_size for info in infos) > file.size:
                raise DamagedError("its members claim more bytes than the file has")
            packed = [info for info in infos if info.compress_type != zipfile.ZIP_STORED]
            unpacked, content = _unpack(archive, packed, file.path.name, progress), file.map()
            return {info.filename: unpacked.get(info.filename) or _in_place(file, content, info) for info in infos}
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, NotImplementedError) as error:
        reason = "the zip directory at its end is missing" if "not a zip" in str(error) else f"bad zip data ({error})"
        raise DamagedError(reason) from error


def _is_clutter(name: str) -> bool:
    return PurePosixPath(name).name.startswith("._")  # macOS adds one for each real member


def _in_place(file: Region, content: memoryview, info: zipfile.ZipInfo) -> Region:
    signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(content, info.header_offset)
    if signature != b"PK\x03\x04":
        raise DamagedError(f"{info.filename} is not where the zip directory says")
    return file.part(info.header_offset + _LOCAL_HEADER.size + name_length + extra_length, info.compress_size)


def _unpack(archive: zipfile.ZipFile, infos: list[zipfile.ZipInfo], name: str, progress: Progress) -> dict[str, Region]:
    if not infos:
        return {}
    total, free = sum(info.file_size for info in infos), shutil.disk_usage(tempfile.gettempdir()).free
    if total > min(limits.UNPACKED_BYTES, free):
        raise NumstabError(
            f"{name} would unpack to {size_text(total)}. The limit is {size_text(limits.UNPACKED_BYTES)}, and the "
            f"temporary folder has {size_text(free)} free. Save it without compression, which needs no unpacking."
        )
    folder = tempfile.TemporaryDirectory(prefix="numstab-")
    path, regions = Path(folder.name, name), {}
    with path.open("wb") as scratch:
        for info in infos:
            start = scratch.tell()
            with archive.open(info) as member:
                while piece := member.read(_COPY_BYTES):
                    scratch.write(piece)
                    progress(scratch.tell() / total, f"Unpacking {name}")
            regions[info.filename] = Region(path, start, scratch.tell() - start, None, folder)
    return regions
