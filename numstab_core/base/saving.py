"""Saves a file whole or not at all, and only over one of its own kind: a slip must not cost a checkpoint."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from numstab_core.base.errors import NumstabError

# Says why an existing file must not be replaced, as in "exists and is not a plan". None allows it.
Objection = Callable[[Path], str | None]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into a NumstabError that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise NumstabError(f"{path} cannot be written: {cause}.") from error


def check_regular(path: Path) -> None:
    """Refuse a pipe or a device, which has no size and so would pass for an empty file."""
    if path.exists() and not path.is_file():
        raise NumstabError(f"{path} is not a regular file, so it was left alone. Choose another name.")


def check_takes_files(folder: Path) -> None:
    """Raise OSError unless a file can be made in `folder`."""
    tempfile.TemporaryFile(dir=folder).close()


def check_can_save(path: Path, objection: Objection) -> None:
    """Raise NumstabError if saving to `path` would be refused. Commands call this before they start their work."""
    with writing(path):
        check_regular(path)
        check_takes_files(Path(os.path.realpath(path)).parent)
        if not path.exists() or path.stat().st_size == 0:
            return
        reason = objection(path) if path.stat().st_mode & stat.S_IWUSR else "is read-only"
        if reason:
            raise NumstabError(f"{path} {reason}, so it was left alone. Choose another name.")


@contextmanager
def replacing(path: Path, objection: Objection) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` once the block has succeeded.

    The new file has the permissions of the one that it replaces, and a link stays a link to the new content.
    """
    check_can_save(path, objection)
    target = Path(os.path.realpath(path))
    # Only its owner can enter this folder, so nobody reads the draft before it has its permissions.
    with writing(path), tempfile.TemporaryDirectory(prefix=".numstab-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        if target.exists():
            _copy_permissions(target, draft)
        draft.replace(target)


def _copy_permissions(original: Path, draft: Path) -> None:
    """Give `draft` the mode, owner and group of `original`. A group that cannot be kept passes no rights on."""
    status = original.stat()
    shutil.copymode(original, draft)
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(draft, -1, status.st_gid)
            os.chown(draft, status.st_uid, -1)  # which only root may do
    if draft.stat().st_gid != status.st_gid:
        draft.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def write_file(path: Path, content: bytes | str, objection: Objection) -> None:
    with replacing(path, objection) as draft:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
