"""What pages add for an ONNX graph: sizes for its free axes, and a fix to download."""

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import hub
from numstab_core.files.sources.graphs import is_graph
from numstab_core.models.fixing.plan import Fix
from numstab_core.questions.answers import Answer
from numstab_core.questions.requests import FindFix, Given, WriteFix
from numstab_core.questions.working.graphs import free_axes
from numstab_core.ui.forms.converting import MOST_BYTES, download
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.text import plain
from numstab_core.ui.views import verdicts, widgets

_MOST_AXES, _LONGEST_AXIS = 12, 1 << 24


def names_a_graph(subject: Given) -> bool:
    return any(map(is_graph, subject.upload.names if subject.upload else [subject.place]))


@st.cache_data(max_entries=64, show_spinner=False, ttl=600)
def _cached_axes(key: str, _subject: Given) -> dict[str, int]:
    return this_tab().service.call(free_axes, _subject)


def axis_fields(name: str, subject: Given) -> tuple[tuple[str, int], ...]:
    """The sizes that the user has changed. A graph on the Hub is not fetched just to show these."""
    try:
        is_here = subject.upload or not hub.looks_like_id(subject.place)
        usual = _cached_axes(repr(subject), subject) if is_here and names_a_graph(subject) else {}
    except NumstabError:  # running it will say why
        return ()
    if not usual:
        return ()
    st.caption("Without data, its inputs are made up, with these sizes for the free axes.")
    with st.container(horizontal=True):
        chosen = {
            axis: st.number_input(plain(axis), 0, _LONGEST_AXIS, width=160, **kept(f"{name}:axis:{axis}", size))
            for axis, size in list(usual.items())[:_MOST_AXES]
        }
    return tuple((axis, size) for axis, size in chosen.items() if size != usual[axis])


def _write(answer: Answer, fix: int) -> None:
    tab = this_tab()
    tab.follow_up(answer, WriteFix(fix, tab.service.upload(tab.id, [])))


def take_away(answer: Answer, fix: Fix) -> None:
    assert answer.plan
    tab, place, written = this_tab(), answer.plan.fixes.index(fix), answer.written
    if written and (written.fix != place or not tab.service.access.has(written.file)):
        written = None
    can_be_written = isinstance(answer.request, FindFix) and fix.format == "fp16" and fix.bytes <= MOST_BYTES
    st.subheader("The model", anchor=False)
    with st.container(horizontal=True):
        if written:
            download(written.file)
        elif can_be_written:
            busy = Slot.FOLLOW_UP in tab.jobs
            st.button("Write the fp16 model", type="primary", disabled=busy, on_click=_write, args=(answer, place))
        widgets.download(
            "Nodes in fp32", lambda: "".join(f"{n}\n" for n in fix.modules), "fp32_nodes.txt", "text/plain"
        )
    if written:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            verdicts.badge(written.verdict)
            st.caption(plain(" ".join(written.notes)))
    if fix.format == "fp16":
        st.caption("With the saved plan, this writes its first fix at any size:")
        st.code("numstab convert model.onnx model_fp16.onnx --plan plan.json", language="sh")
