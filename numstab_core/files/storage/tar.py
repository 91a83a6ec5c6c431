"""Unpacks a tar archive, compressed or not, such as a .nemo file."""

import tarfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from numstab_core.base.damaged import DamagedError
from numstab_core.base.progress import Progress
from numstab_core.files import limits
from numstab_core.files.storage import unpacking
from numstab_core.files.storage.mapped import FileRegion


def is_tar(file: FileRegion) -> bool:
    return unpacking.plain_head(file, tarfile.BLOCKSIZE)[257:265] in (tarfile.GNU_MAGIC, tarfile.POSIX_MAGIC)


def extract(file: FileRegion, folder: Path, progress: Progress) -> tuple[list[str], list[str]]:
    """Unpack the plain files into `folder`.

    Returns their names, and those of the symbolic links, which are never followed.
    """
    name = file.path.name
    if unpacking.is_compressed(file):
        file = unpacking.decompressed(file, progress)
    try:
        with tarfile.open(fileobj=file.stream(), mode="r:") as archive:
            members = list(islice(archive, limits.TENSORS + 1))
            limits.check_count(len(members), name)
            # The library takes a missing or damaged header for the end.
            end = file.read(archive.offset, archive.offset + unpacking.COPY_BYTES)
            if not end or end.strip(b"\0"):
                raise DamagedError(f"its list of files breaks off at byte {archive.offset:,}")
            files = [member for member in members if member.isfile()]
            unpacking.UnpackBudget(name).take(sum(member.size for member in files))
            for member in files:
                progress(member.offset / file.size, f"Unpacking {name}")
                unpacking.write_member(folder, member.name, _pieces(archive, member), name)
    except tarfile.TarError as error:
        raise DamagedError(f"bad tar data ({error})") from error
    return [member.name for member in files], [member.name for member in members if member.issym()]


def _pieces(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    content = archive.extractfile(member)
    if content:
        yield from iter(lambda: content.read(unpacking.COPY_BYTES), b"")
