"""The fields that size the free axes of an ONNX graph whose inputs are made up."""

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import hub
from numstab_core.files.sources.onnx_files import is_graph
from numstab_core.service.requests import SourceSpec
from numstab_core.service.working.onnx_fixes import free_axes
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab

_MOST_AXES, _LONGEST_AXIS = 12, 1 << 24


def names_a_graph(subject: SourceSpec) -> bool:
    return any(map(is_graph, subject.upload.names if subject.upload else [subject.location]))


@st.cache_data(max_entries=64, show_spinner=False, ttl=600)
def _cached_axes(key: str, _subject: SourceSpec) -> dict[str, int]:
    return this_tab().service.call(free_axes, _subject)


def axis_fields(name: str, subject: SourceSpec) -> tuple[tuple[str, int], ...]:
    """The sizes that the user has changed. A graph on the Hub is not fetched just to show these."""
    try:
        is_here = subject.upload or not hub.looks_like_id(subject.location)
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
