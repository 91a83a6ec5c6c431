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
    """The server's rules for local paths, and the place of its uploads. Every handler opens files through it.

    With a root, a browser may open what is inside it. Without one, it may open any path if only this machine can
    connect, and none otherwise.
    """

    uploads: Path  # holds a folder for each Upload
    loopback: bool  # only this machine can connect
    root: Path | None = None
    granted: str = ""  # the source named by whoever started the server, which needs no permission

    @property
    def allows_local_paths(self) -> bool:
        return self.root is not None or self.loopback

    def resolve(self, text: str) -> Path | str:
        """Turn typed text into a path that may be opened, or a hub id. Raises NumstabError if it is neither."""
        if text == self.granted:
            return as_place(text)
        is_id = hub.looks_like_id(text)
        if self.allows_local_paths:
            path = self.root / text if self.root else Path(os.path.expanduser(text))
            self.check(text, [path])
            if os.path.exists(path) or not is_id:
                return path
        if not is_id:
            raise NumstabError("Local paths are off, as other machines can reach this server. Start it with --root.")
        return text

    def check(self, text: str, paths: Iterable[Path]) -> None:
        """Refuse any file behind the typed `text` that is outside the root. Links are followed first."""
        if self.root is None or text == self.granted:
            return
        for path in paths:
            if "\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(self.root):
                raise NumstabError(f"{path.name} is outside the folder that this server was given with --root.")

    def has(self, upload: Upload) -> bool:
        """Whether the upload's files are still on the server."""
        return (self.uploads / upload.folder).is_dir()

    def paths(self, upload: Upload) -> list[Path]:
        """The upload's files, or the one folder that was chosen."""
        if not self.has(upload):
            raise NumstabError(f"{upload.label} was deleted from the server when its tab closed. Upload it again.")
        folder = self.uploads / upload.folder
        return [folder / upload.label] if upload.is_folder else [folder / name for name in upload.names]

    def without_paths(self, message: str) -> str:
        """Remove the uploads' folders from a message. They mean nothing to the user, and are the server's business."""
        return re.sub(rf"{re.escape(str(self.uploads))}[/\\]\w+[/\\]?", "", message)
