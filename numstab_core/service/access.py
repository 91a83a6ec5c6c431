"""Which of the server's files a browser may open."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import hub
from numstab_core.files.sources.checkpoint import as_place
from numstab_core.service.requests import Upload


@dataclass(frozen=True)
class Access:
    """Anything when only this machine can connect, else nothing; with a root, what is inside it."""

    uploads: Path
    loopback: bool
    root: Path | None = None
    granted: str = ""  # named by whoever started the server, so it needs no permission

    @property
    def local_paths(self) -> bool:
        return self.root is not None or self.loopback

    def resolve(self, text: str) -> Path | str:
        """A typed place as a path that may be opened, or as a hub id."""
        if text == self.granted:
            return as_place(text)
        is_id = hub.looks_like_id(text)
        if self.local_paths:
            path = self.root / text if self.root else Path(os.path.expanduser(text))
            self.check(text, [path])
            if os.path.exists(path) or not is_id:
                return path
        if not is_id:
            raise NumstabError("Local paths are off, as other machines can reach this server. Start it with --root.")
        return text

    def check(self, text: str, paths: Iterable[Path]) -> None:
        """The files behind a typed place. Links are followed first, so that none leads out of the root."""
        if self.root is None or text == self.granted:
            return
        for path in paths:
            if "\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(self.root):
                raise NumstabError(f"{path.name} is outside the folder that this server was given with --root.")

    def has(self, upload: Upload) -> bool:
        return (self.uploads / upload.folder).is_dir()

    def paths(self, upload: Upload) -> list[Path]:
        """Its files, or the one folder that was chosen."""
        if not self.has(upload):
            raise NumstabError(f"{upload.label} was deleted from the server when its tab closed. Upload it again.")
        folder = self.uploads / upload.folder
        return [folder / upload.label] if upload.is_folder else [folder / name for name in upload.names]

    def without_paths(self, message: str) -> str:
        """Where the server keeps an upload means nothing to its owner, and is nobody else's business."""
        return re.sub(rf"{re.escape(str(self.uploads))}[/\\]\w+[/\\]?", "", message)
