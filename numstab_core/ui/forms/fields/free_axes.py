"""The fields that size the free axes of an ONNX graph whose inputs are made up."""

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import hub
from numstab_core.files.sources.onnx_files import is_graph
from numstab_core.service.requests import SourceSpec
from numstab_core.service.working.models.graph_axes import free_axes
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab

_MOST_AXES = 12
_LONGEST_AXIS = 1 << 24


def axis_fields(prefix: str, subject: SourceSpec) -> tuple[tuple[str, int], ...]:
    """Draw a field for each free axis, if the model is a graph with any. Returns the sizes that the user changed."""
    usual_sizes = _usual_sizes(subject)
    if not usual_sizes:
        return ()
    st.caption("Without data, its inputs are made up, with these sizes for the free axes.")
    changed = []
    with st.container(horizontal=True):
        for axis, usual in list(usual_sizes.items())[:_MOST_AXES]:
            options = kept(f"{prefix}:axis:{axis}", usual)
            size = st.number_input(plain(axis), min_value=0, max_value=_LONGEST_AXIS, width=160, **options)
            if size != usual:
                changed.append((axis, size))
    return tuple(changed)


def _usual_sizes(subject: SourceSpec) -> dict[str, int]:
    """The size of each free axis of a graph. One on the Hub is not fetched just to show these."""
    is_on_hub = not subject.upload and hub.looks_like_id(subject.location)
    names = subject.upload.names if subject.upload else [subject.location]
    if is_on_hub or not any(is_graph(name) for name in names):
        return {}
    try:
        return _cached_axes(repr(subject), subject)
    except NumstabError:  # running it will say why
        return {}


@st.cache_data(max_entries=64, show_spinner=False, ttl=600)
def _cached_axes(key: str, _subject: SourceSpec) -> dict[str, int]:
    return this_tab().service.call(free_axes, _subject)
