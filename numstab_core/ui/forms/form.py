"""What all forms share: they show the request of the answer beside them, and one button sends all that they hold."""

from collections.abc import Callable
from typing import Generic, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from numstab_core.service.answers import Answer
from numstab_core.service.requests import Request
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

RequestT = TypeVar("RequestT", bound=Request)


def frame(label: str, icon: str, answer: Answer | None) -> DeltaGenerator:
    """The container for a form: in the open until there is an answer, and folded away whenever a new one arrives."""
    if answer is None:
        return st.container()
    return st.expander(label, icon=f":material/{icon}:", key=f"frame:{answer.token}")


def example_button(label: str, on_click: Callable[[], None]) -> None:
    st.button(label, icon=":material/science:", on_click=on_click, key="example")


def typed_location(text: str) -> str:
    """A typed path or hub id, without the spaces and the quotes that "Copy as path" adds."""
    return text.strip().strip("\"'")


class Form(Generic[RequestT]):
    """Ties a page's fields to one kind of request: it says when to fill them in, and sends what they hold.

    Each run of a page makes it anew, calls `request_to_fill`, draws the fields, and ends with `send_button`. The fields
    are live widgets, not those of an `st.form`, so that the page always knows what it would send.
    """

    def __init__(self, request_type: type[RequestT], slot: Slot) -> None:
        self._request_type = request_type
        self._slot = slot
        self._held_key = f"form:{request_type.__name__}"  # for the request that the fields held when last drawn
        self._seen_key = f"{self._held_key}:known"  # for the tokens of the answer and the job that were in view then
        self._example_key = f"{self._held_key}:example"  # for the last example that its button sent
        self._pressed_key = f"{self._held_key}:pressed"

    def request_to_fill(self, suggested: RequestT | None = None) -> RequestT | None:
        """The request to fill the fields from, if one has come into view: after a reload, or from another page.

        That is the request of this slot's job or answer. Without an answer, it is the one `suggested` for what is open.
        """
        tab = this_tab()
        answer = tab.answer(self._slot)
        job = tab.jobs.get(self._slot)
        in_view: dict[str, object] = {}
        if answer and isinstance(answer.request, self._request_type):
            in_view[answer.token] = answer.request
        else:
            in_view[repr(suggested)] = suggested
        if job:
            in_view[job.token] = job.work
        seen = st.session_state.get(self._seen_key, ())
        st.session_state[self._seen_key] = set(in_view)
        for token, request in reversed(in_view.items()):
            if token not in seen and isinstance(request, self._request_type):
                is_known = request in (st.session_state.get(self._held_key), st.session_state.get(self._example_key))
                return None if is_known else request
        return None

    def press(self) -> None:
        """Have the form sent once its fields have been drawn.

        A button forgets its press if the end of a job restarts the script before it is reached, and this does not.
        """
        st.session_state[self._pressed_key] = True

    def example_button(self, label: str, example: RequestT) -> None:
        """Draw a button that sends an example. The fields keep what the user has put in them."""

        def send() -> None:
            st.session_state[self._example_key] = example
            this_tab().ask(example)

        example_button(label, send)

    def send_button(self, label: str, request: RequestT | None) -> RequestT | None:
        """Draw the button that sends `request`, where None stands for fields that are not valid.

        Returns the request that the answer in view should be for. An example's answer is not for the fields at all.
        """
        st.session_state[self._held_key] = request
        st.button(label, type="primary", disabled=request is None, on_click=self.press)
        if st.session_state.pop(self._pressed_key, False) and request:
            this_tab().ask(request)
            st.rerun()
        answer = this_tab().answer(self._slot)
        return None if answer and answer.request == st.session_state.get(self._example_key) else request
