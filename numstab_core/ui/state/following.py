"""Follows a recording that is still being written."""

import time
from contextlib import suppress
from dataclasses import replace

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.service.working import handlers
from numstab_core.service.working.checkpoints import has_grown
from numstab_core.ui.state.tab import Tab

_REST = 4  # times as long as a reading took, so that a large file leaves the page usable


def read_on(tab: Tab) -> bool:
    """Whether the open recording had grown, and so was read again."""
    answer, started = tab.answer(), time.monotonic()
    if answer and started >= st.session_state.get("follow_due", 0):
        with suppress(NumstabError, OSError):  # it was moved or deleted, and what is open stays open
            if has_grown(answer):
                grown = replace(tab.service.call(handlers.answer, answer.request), token=answer.token)
                tab.opened[answer.token] = tab.service.store.remember(grown)  # the file itself is what keeps it
                st.session_state["follow_due"] = time.monotonic() + _REST * (time.monotonic() - started)
                return True
    return False
