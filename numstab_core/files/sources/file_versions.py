"""Tells whether the files behind a result are still the ones that were read."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from numstab_core.files.sources.checkpoint import Source
from numstab_core.files.storage.mapped import version_of

FileVersions = tuple[tuple[str, tuple[int, ...]], ...]  # each file's path, and its version


def versions_of(paths: Iterable[Path]) -> FileVersions:
    """Note the version of each file, for `unchanged` to check later. A file that cannot be found has none."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            stamps[str(path.absolute())] = version_of(path.stat())
    return tuple(stamps.items())


def unchanged(stamps: FileVersions) -> bool:
    return versions_of(Path(path) for path, _ in stamps) == stamps


def files_behind(source: Source) -> list[Path]:
    """The paths of a source's files, but for those that were unpacked from an archive, which are temporary."""
    return [shard.path for checkpoint in source.checkpoints for shard in checkpoint.shards if not shard.part.owner]
