"""Follows a recording that is still being written."""

import time
from dataclasses import replace

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.service.working import handlers
from numstab_core.service.working.checkpoints import has_grown
from numstab_core.ui.state.tab import Tab

_REST_PER_READING = 4  # times as long as a reading took, so that a large file leaves the page usable


def reread_if_grown(tab: Tab) -> bool:
    """Read the open recording again if it has grown, and say whether it had."""
    answer = tab.answer()
    started = time.monotonic()
    if answer is None or started < st.session_state.get("follow_due", 0):
        return False
    try:
        if not has_grown(answer):
            return False
        grown = tab.service.call(handlers.answer, answer.request)
    except (NumstabError, OSError):  # it was moved or deleted, and what is open stays open
        return False
    # Only in memory, since the recording's own file is what keeps it.
    tab.opened[answer.token] = tab.service.store.remember(replace(grown, token=answer.token))
    now = time.monotonic()
    st.session_state["follow_due"] = now + _REST_PER_READING * (now - started)
    return True
