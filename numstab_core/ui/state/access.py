"""Which of the server's files a browser may open."""

import os
from collections.abc import Iterable
from pathlib import Path

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.serving import ROOT_VARIABLE, is_loopback
from numstab_core.files.sources import hub


class Access:
    """Anything when only this machine can connect, else nothing; with a root, what is inside it."""

    def __init__(self) -> None:
        self.root = Path(root).resolve() if (root := os.environ.get(ROOT_VARIABLE)) else None
        self.local_paths = self.root is not None or is_loopback(st.get_option("server.address"))

    def resolve(self, text: str) -> Path | str:
        """A typed place as a path that may be opened, or as a hub id."""
        is_id = hub.looks_like_id(text)
        if self.local_paths:
            self.check(path := self.root / text if self.root else Path(os.path.expanduser(text)))
            if os.path.exists(path) or not is_id:
                return path
        if not is_id:
            raise NumstabError("Local paths are off, as other machines can reach this server. Start it with --root.")
        return text

    def check_all(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.check(path)

    def check(self, path: Path) -> None:
        """Links are followed first, so that none leads out of the root."""
        if self.root is not None and ("\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(self.root)):
            raise NumstabError(f"{path.name} is outside the folder that this server was given with --root.")
