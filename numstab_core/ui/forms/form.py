"""What all forms share: they show the request of the answer beside them, and one button sends all that they hold."""

from collections.abc import Callable
from typing import Generic, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from numstab_core.service.answers import Answer
from numstab_core.service.requests import Request
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

Asked = TypeVar("Asked", bound=Request)


def frame(label: str, icon: str, answer: Answer | None) -> DeltaGenerator:
    """Where a form goes: in the open until there is an answer, and folded away whenever a new one arrives."""
    return st.expander(label, icon=f":material/{icon}:", key=f"frame:{answer.token}") if answer else st.container()


def example_button(label: str, on_click: Callable[[], None]) -> None:
    st.button(label, icon=":material/science:", on_click=on_click, key="example")


def typed_place(text: str) -> str:
    return text.strip().strip("\"'")  # "Copy as path" adds quotes


class Form(Generic[Asked]):
    """Made anew by each run of a page. Its fields are live widgets, so that it always knows what it would send."""

    def __init__(self, kind: type[Asked], slot: Slot) -> None:
        self._kind, self._slot, self._key = kind, slot, f"form:{kind.__name__}"

    @property
    def answer(self) -> Answer | None:
        answer = this_tab().answer(self._slot)
        return answer if answer and isinstance(answer.request, self._kind) else None

    def news(self, suggested: Asked | None = None) -> Asked | None:
        """The request to fill the fields from, if one has come into view: after a reload, or from another page.

        Without an answer or a job, that is the one that is `suggested` for what is open.
        """
        state, answer, job = st.session_state, self.answer, this_tab().jobs.get(self._slot)
        in_view: dict[object, object] = {answer.token: answer.request} if answer else {repr(suggested): suggested}
        in_view |= {job.token: job.work} if job else {}
        known, state[f"{self._key}:known"] = state.get(f"{self._key}:known", ()), set(in_view)
        new = [request for token, request in in_view.items() if token not in known and isinstance(request, self._kind)]
        return new[-1] if new and new[-1] != state.get(self._key) else None

    def press(self) -> None:
        """Has the form sent once its fields have been drawn.

        A button forgets its press if the end of a job restarts the script before it is reached, and this does not.
        """
        st.session_state[f"{self._key}:pressed"] = True

    def example_button(self, label: str, fill: Callable[[], None]) -> None:
        """It fills the fields in and sends them, so that the form shows what was asked."""

        def send() -> None:
            fill()
            self.press()

        example_button(label, send)

    def send_button(self, label: str, request: Asked | None) -> Asked | None:
        """None stands for fields that are not valid."""
        st.session_state[self._key] = request
        st.button(label, type="primary", disabled=request is None, on_click=self.press)
        if st.session_state.pop(f"{self._key}:pressed", False) and request:
            this_tab().ask(request)
            st.rerun()
        return request
