"""Has the browser poll the server, through the component in browser.js.

Streamlit runs a poll for the page that sent it, so a late one would turn back to the last page. A fragment's own timer
cannot be held back. The component polls only once the last poll was answered, and waits after any click.
"""

import time
from collections.abc import Callable
from importlib.resources import files

import streamlit as st

from numstab_core.service.answers import new_token

_SCRIPT = files(__package__).joinpath("browser.js").read_text("utf-8")


def poll(draw: Callable[[], None], seconds: float | None) -> None:
    """Draw now, and again after every so many seconds, until the page is redrawn."""
    drawing = new_token()
    component = st.components.v2.component("numstab_browser", js=_SCRIPT)

    @st.fragment
    def fragment() -> None:
        data = {"seconds": seconds, "drawing": drawing, "sentAt": time.time()}
        component(data=data, key="browser", on_poll_change=lambda: None)
        draw()

    fragment()
