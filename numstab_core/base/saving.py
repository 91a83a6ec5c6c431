"""Saves a small file whole or not at all, and only over one of its own kind: a slip must not cost a checkpoint."""

import uuid
from collections.abc import Callable
from pathlib import Path

from numstab_core.base.errors import NumstabError


def write_file(path: Path, content: bytes, objection: Callable[[Path], str | None]) -> None:
    """`objection` says why an existing file must stay, if it must."""
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    try:
        if path.exists() and path.stat().st_size and (reason := objection(path)):
            raise NumstabError(f"{path} {reason}, so it was left alone. Choose another name.")
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise NumstabError(f"{path} cannot be written: {error.strerror}.") from error


def write_text(path: Path, text: str, opening: str, kind: str) -> None:
    """Every file of the `kind` starts with `opening`."""

    def objection(existing: Path) -> str | None:
        with existing.open("rb") as file:
            return None if file.read(len(opening)) == opening.encode() else f"exists and is not {kind} from numstab"

    write_file(path, text.encode(errors="backslashreplace"), objection)
