"""The form for a comparison."""

import streamlit as st

from numstab_core.examples import catalogue
from numstab_core.numerics.formats import FORMATS
from numstab_core.questions.requests import Compare, Given
from numstab_core.ui.forms import opening, uploading
from numstab_core.ui.forms.form import Form, typed_place
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_SIDES = ("reference", "candidate")


def _fill(*sides: Given) -> None:
    for side, given in zip(_SIDES, sides, strict=True):
        st.session_state[side] = given.place
        uploading.put(side, given.upload)


def _send_example(form: Form[Compare]) -> None:
    _fill(Given(catalogue.TRANSFORMER), Given(catalogue.FAULTY_EXPORT))
    form.press()


def _side(side: str, untyped: str) -> Given:
    upload = uploading.upload_field(side, f"The {side}", several=True, folders=True)
    typed = "Or a path or a Hugging Face id" if this_tab().service.access.local_paths else "Or a Hugging Face id"
    place = st.text_input(typed, disabled=upload is not None, **kept(side, ""))
    return Given("" if upload else typed_place(place), upload, untyped)


def compare_form() -> Compare | None:
    form = Form(Compare, Slot.SOURCE)
    if news := form.news():
        _fill(news.subject, news.candidate)
        st.session_state.update(computed_in=news.computed_in, untyped=news.subject.untyped or None)
    sides = []
    for column, side in zip(st.columns(2, gap="large"), _SIDES, strict=True):
        with column:
            sides.append(_side(side, opening.untyped()))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        computed_in = st.selectbox(
            "Candidate computed in",
            list(FORMATS),
            index=None,
            placeholder="What it is stored in",
            width=220,
            **kept("computed_in", None),
        )
        request = form.send_button("Compare", Compare(sides[0], sides[1], computed_in))
        st.button("Compare the example", icon=":material/science:", on_click=_send_example, args=(form,))
    return request
