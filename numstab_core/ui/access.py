"""Which of the server's files a browser may open."""

import os
from pathlib import Path

import streamlit as st

from numstab_core.files import hub
from numstab_core.files.checkpoint import locate
from numstab_core.numerics.errors import NumstabError
from numstab_core.results.progress import Progress
from numstab_core.serving import ROOT_VARIABLE, is_loopback


class Access:
    """Anything when only this machine can connect, else nothing; with a root, what is inside it."""

    def __init__(self) -> None:
        self.root = Path(root).resolve() if (root := os.environ.get(ROOT_VARIABLE)) else None
        self.local_paths = self.root is not None or is_loopback(st.get_option("server.address"))

    def locate(self, text: str, progress: Progress) -> tuple[Path, bool]:
        """Where a typed path or hub id is, and whether the files found there must still be `check`ed."""
        if self.local_paths and self.root is None:
            return locate(text, progress), False
        if self.root is not None:
            self.check(path := self.root / text)
            if os.path.exists(path) or not hub.looks_like_id(text):
                return path, True
        if not hub.looks_like_id(text):
            raise NumstabError("Local paths are off, as other machines can reach this server. Start it with --root.")
        return hub.download(text, progress), False

    def check(self, path: Path) -> None:
        """Links are followed first, so that none leads out of the root."""
        if self.root is not None and ("\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(self.root)):
            raise NumstabError(f"{path.name} is outside the folder that this server was given with --root.")
