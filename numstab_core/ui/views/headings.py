"""The top of every result: its subject, its answer, what it ran on, and whether it still answers the form."""

import streamlit as st

from numstab_core.files.sources.file_versions import unchanged
from numstab_core.results.showing.kinds import headline
from numstab_core.service import answer_sentences
from numstab_core.service.answers import Answer
from numstab_core.service.requests import Request
from numstab_core.service.viewing import View
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import slot_of

_MOST_CHARACTERS = 600


def heading(answer: Answer, sentence: str, evidence: str, form: Request | None = None, subject: str = "") -> None:
    """`form` is what the page's form would send now."""
    named = code(answer.subject) if answer.gradients else plain(subject or answer.subject)
    st.header(f"{named}: {plain(sentence)}", anchor=False)
    out_of_date(answer, form)
    if not answer.runs:  # the shell does this for what is open
        changed_files(answer)
    if evidence:
        st.caption(plain(evidence))
    inputs(answer)


def inputs(answer: Answer) -> None:
    for label, value in answer_sentences.inputs_of(answer.request).items():
        shown = value[:_MOST_CHARACTERS] + " …" * (len(value) > _MOST_CHARACTERS)
        st.caption(f"{plain(label)}: {' '.join(map(code, filter(str.strip, shown.splitlines())))}")


def out_of_date(answer: Answer, form: Request | None) -> None:
    if type(form) is type(answer.request) and form != answer.request:
        st.warning(
            "Out of date: the form now asks something else. What follows answers the earlier request.",
            icon=":material/update:",
        )


def changed_files(answer: Answer) -> None:
    tab = this_tab()
    if slot_of(answer.request) not in tab.jobs and not unchanged(answer.files.stamps):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.warning(f"Out of date: {code(answer.subject)} has changed, or gone, since it was read.")
            st.button("Ask again", on_click=tab.ask, args=(answer.request,), key=f"again:{answer.token}")


def run_heading(view: View, form: Request | None = None) -> None:
    heading(view.answer, headline(view.run), view.run.evidence, form, view.run.source)
