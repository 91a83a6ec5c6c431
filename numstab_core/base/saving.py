"""Saves a small file whole or not at all, and only over one of its own kind: a slip must not cost a checkpoint."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from numstab_core.base.errors import NumstabError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NumstabError(f"{path} cannot be written: {error.strerror}.") from error


def check_regular(path: Path) -> None:
    """A pipe or a device has no size, and so would pass for an empty file."""
    if path.exists() and not path.is_file():
        raise NumstabError(f"{path} is not a regular file, so it was left alone. Choose another name.")


def write_file(path: Path, content: bytes, objection: Callable[[Path], str | None]) -> None:
    """`objection` says why an existing file must stay, if it must. A link stays a link to the new content."""
    with writing(path):
        check_regular(path)
        if path.exists() and path.stat().st_size and (reason := objection(path)):
            raise NumstabError(f"{path} {reason}, so it was left alone. Choose another name.")
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".numstab-{uuid.uuid4().hex}")
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, opening: str, kind: str) -> None:
    """Every file of the `kind` starts with `opening`."""

    def objection(existing: Path) -> str | None:
        with existing.open("rb") as file:
            return None if file.read(len(opening)) == opening.encode() else f"exists and is not {kind} from numstab"

    write_file(path, text.encode(errors="backslashreplace"), objection)
