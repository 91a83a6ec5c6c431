"""Follows a recording that is still being written."""

import time
from contextlib import suppress
from pathlib import Path

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.loading import load
from numstab_core.results.run import Run
from numstab_core.training.analysis.recordings import files_of
from numstab_core.ui.state import session
from numstab_core.ui.state.access import Access

_REST = 4  # times as long as a reading took, so that a large file leaves the page usable


class Follower:
    def __init__(self, path: Path, access: Access | None) -> None:
        self._path, self._access = path, access
        self._sizes: list[int] = []
        self._due = 0.0

    def read(self) -> Run:
        started, self._sizes = time.monotonic(), self._measure()
        run = load(self._path)
        self._due = time.monotonic() + _REST * (time.monotonic() - started)
        return run

    def grown(self) -> Run | None:
        with suppress(NumstabError, OSError):  # it was moved or deleted, and what is open stays open
            if time.monotonic() >= self._due and self._measure() != self._sizes:
                return self.read()
        return None

    def _measure(self) -> list[int]:
        files = files_of(self._path)
        if self._access:
            self._access.check_all(files)
        return [file.stat().st_size for file in files if file.exists()]


@st.fragment(run_every=2)
def follow() -> None:
    opened = session.current()
    if (
        opened
        and opened.follows
        and st.toggle("Follow the file", True, key="follow", bind="query-params")
        and (run := opened.follows())
    ):
        opened.run = run
        st.rerun()
