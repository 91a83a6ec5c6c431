"""Has the browser poll the server, and turns away a poll that a page sent before it was redrawn.

Streamlit runs a poll for the page that sent it. A late one would empty the present page, or turn back to the last, or
cut off the end of a redraw, with the message that keeps the polls coming. But Streamlit ignores a poll for a fragment
that it does not know. So each drawing of a page has a fragment of its own, and the one before is forgotten.
"""

from collections.abc import Callable
from contextlib import suppress

import streamlit as st
from streamlit.errors import FragmentStorageKeyError, StreamlitAPIException
from streamlit.runtime.scriptrunner import get_script_run_ctx

from numstab_core.service.answers import new_token

_FRAGMENT_KEY = "polled"


def start(draw: Callable[[], None], seconds: float | None) -> None:
    """Draw now, and again after every so many seconds, until the page is redrawn."""

    def fragment() -> None:
        draw()

    stop()
    name = new_token()
    st.session_state[_FRAGMENT_KEY] = name
    fragment.__qualname__ = name  # a fragment's id is made from its name
    st.fragment(fragment, run_every=seconds, key=name)()


def stop() -> None:
    """Have Streamlit forget the last drawing's fragment, so that no poll for it is run."""
    context = get_script_run_ctx()
    if context and _FRAGMENT_KEY in st.session_state:
        name = st.session_state.pop(_FRAGMENT_KEY)
        with suppress(StreamlitAPIException, FragmentStorageKeyError):  # Streamlit never knew it, or has dropped it
            for fragment in context.fragment_storage.resolve_target(name):
                context.fragment_storage.delete(fragment)
