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


def heading(answer: Answer, sentence: str, note: str = "", form: Request | None = None, subject: str = "") -> None:
    """Draw an answer's headline, its warnings, a short note and its inputs. `form` is what the form would send now."""
    title = code(answer.subject) if answer.gradients else plain(subject or answer.subject)
    st.header(f"{title}: {plain(sentence)}", anchor=False)
    out_of_date(answer, form)
    if not answer.runs:  # the shell does this for what is open
        changed_files(answer)
    if note:
        st.caption(plain(note))
    inputs(answer)


def inputs(answer: Answer) -> None:
    """Show the inputs that the user gave."""
    for label, value in answer_sentences.describe_inputs(answer.request).items():
        shown = f"{value[:_MOST_CHARACTERS]} …" if len(value) > _MOST_CHARACTERS else value
        lines = [code(line) for line in shown.splitlines() if line.strip()]
        st.caption(f"{plain(label)}: {' '.join(lines)}")


def out_of_date(answer: Answer, form: Request | None) -> None:
    """Warn if the form no longer holds the request that the answer is for."""
    if type(form) is type(answer.request) and form != answer.request:
        st.warning(
            "Out of date: the form now asks something else. What follows answers the earlier request.",
            icon=":material/update:",
        )


def changed_files(answer: Answer) -> None:
    """Warn if the answer's files have changed since they were read, and offer to ask again."""
    tab = this_tab()
    if slot_of(answer.request) not in tab.jobs and not unchanged(answer.files.stamps):
        with st.container(horizontal=True, vertical_alignment="center"):
            since = "it was opened" if answer.runs else "this page's answer was made"
            st.warning(f"Out of date: {code(answer.subject)} has changed, or gone, since {since}.")
            st.button("Ask again", on_click=tab.ask, args=(answer.request,), key=f"again:{answer.token}")


def run_heading(view: View, form: Request | None = None) -> None:
    heading(view.answer, headline(view.run), form=form, subject=view.run.source)
