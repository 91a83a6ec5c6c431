"""Finds a zip archive's members as regions of a file, so that they can be read in place."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.files import limits
from numstab_core.files.storage import unpacking
from numstab_core.files.storage.mapped import Checksum, FileRegion, scratch_regions
from numstab_core.files.storage.strided import Fill

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and the extra field
MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_UTF8_NAME = 0x800  # a flag of a member
_SMALLEST = 22  # the record that ends a zip file
_END_RECORD = b"PK\x05\x06"
_LONGEST_COMMENT = 0xFFFF


@contextmanager
def _opened(file: FileRegion) -> Iterator[tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]]:
    try:
        if file.size < _SMALLEST:
            raise DamagedError("the zip directory at its end is missing")
        with zipfile.ZipFile(file.stream()) as archive:
            infos = [info for info in archive.infolist() if not info.is_dir() and not _is_clutter(info.filename)]
            limits.check_count(len(infos), file.path.name)
            if any(info.flag_bits & 1 for info in infos):
                raise NumstabError(f"{file.path.name} is encrypted. Unpack it first.")
            if sum(info.compress_size for info in infos) > file.size:
                raise DamagedError("its members claim more bytes than the file has")
            yield archive, infos
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, NotImplementedError) as error:
        reason = "the zip directory at its end is missing" if "not a zip" in str(error) else f"bad zip data ({error})"
        raise DamagedError(reason) from error


def split(file: FileRegion) -> tuple[list[FileRegion], FileRegion]:
    """The archives that were written one after another into a file, and the bytes that follow the last."""
    archives: list[FileRegion] = []
    rest = file
    while not archives or rest.size:
        with _opened(rest) as (archive, _):  # which finds the last
            start = min((info.header_offset for info in archive.infolist()), default=0)
            tail = rest.read(max(rest.size - _SMALLEST - _LONGEST_COMMENT, 0))
            end = rest.size - len(tail) + tail.rfind(_END_RECORD) + _SMALLEST + len(archive.comment)
        if archives and end != rest.size:  # what was found is a member of an archive that is cut off
            raise DamagedError("the zip directory at its end is missing")
        archives.append(rest.part(start, end - start))
        rest = rest.part(0, start)
    return archives[::-1], file.after(archives[0].offset - file.offset + archives[0].size)


def member_names(file: FileRegion) -> list[str]:
    with _opened(file) as (_, infos):
        return [info.filename for info in infos]


def members(file: FileRegion, progress: Progress) -> dict[str, FileRegion]:
    """Stored members stay in place. Compressed ones are unpacked into a scratch file that goes when they do."""
    with _opened(file) as (archive, infos):
        packed = [info for info in infos if info.compress_type != zipfile.ZIP_STORED]
        regions = (
            scratch_regions(file.path.name, _contents(archive, packed, file.path.name, progress)) if packed else []
        )
        unpacked = dict(zip(packed, regions, strict=True))
        # torch.save can be told to write zeros in place of all checksums.
        has_checksums = len(infos) == 1 or any(info.CRC for info in infos)
        found: dict[str, FileRegion] = {}
        with file.reading() as fill:
            for info in infos:
                name = unpacking.unused_name(info.filename, found.__contains__)
                found[name] = unpacked.get(info) or _in_place(file, fill, info, has_checksums)
        return found


def verify_checksums(file: FileRegion) -> None:
    """Read all of a file, if it is a zip archive, and raise unless each member matches its checksum."""
    if file.read(0, len(_END_RECORD)) in MAGIC:
        for member in members(file, silent).values():
            member.verify()


def extract(file: FileRegion, folder: Path, progress: Progress) -> None:
    archives, rest = split(file)
    if len(archives) > 1 or rest.size:
        raise DamagedError("other data follows its zip directory")
    with _opened(file) as (archive, infos):
        for info, pieces in zip(infos, _contents(archive, infos, file.path.name, progress), strict=True):
            unpacking.write_member(folder, info.filename, pieces, file.path.name)


def _is_clutter(name: str) -> bool:
    return PurePosixPath(name).name.startswith("._")  # macOS adds one for each real member


def _in_place(file: FileRegion, fill: Fill, info: zipfile.ZipInfo, has_checksum: bool) -> FileRegion:
    """The bytes of a member that is not compressed."""

    def read(offset: int, size: int) -> bytearray:
        content = bytearray(file.part(offset, size).size)
        fill(offset, memoryview(content))
        return content

    signature, name_length, extra_length = _LOCAL_HEADER.unpack(read(info.header_offset, _LOCAL_HEADER.size))
    name_offset = info.header_offset + _LOCAL_HEADER.size
    name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
    if signature != b"PK\x03\x04" or read(name_offset, name_length) != name:
        raise DamagedError(f"{info.filename} is not where the zip directory says")
    member = file.part(name_offset + name_length + extra_length, info.compress_size)
    if not has_checksum:
        return member
    return replace(member, checksum=Checksum(info.filename, member.offset, member.size, info.CRC))


def _contents(
    archive: zipfile.ZipFile, infos: list[zipfile.ZipInfo], name: str, progress: Progress
) -> Iterator[Iterator[bytes]]:
    total = sum(info.file_size for info in infos)
    unpacking.UnpackBudget(name).take(total)
    done = 0

    def pieces(info: zipfile.ZipInfo) -> Iterator[bytes]:
        nonlocal done
        with archive.open(info) as member:
            while piece := member.read(unpacking.COPY_BYTES):
                done += len(piece)
                progress(done / total, f"Unpacking {name}")
                yield piece

    return map(pieces, infos)
