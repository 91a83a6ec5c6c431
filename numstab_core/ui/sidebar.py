"""The sidebar: links to the pages, the switch between what is open, and the formats and thresholds."""

from collections.abc import Mapping
from dataclasses import replace

import streamlit as st

from numstab_core.numerics.scaled.targets import OFFERED_FORMATS
from numstab_core.results.details import ScanDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.verdicts import Thresholds
from numstab_core.service.answers import Answer
from numstab_core.service.requests import TraceRequest
from numstab_core.service.viewing import View, usual_formats, view_of
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.server import this_tab

_PAGES = {
    "Does it survive?": [("app.py", "Home", "home"), ("pages/Model_run.py", "Model run", "play_circle")],
    "Where does it break?": [
        ("pages/Timeline.py", "Timeline", "timeline"),
        ("pages/Op_types.py", "Op types", "category"),
        ("pages/Heatmaps.py", "Heatmaps", "grid_on"),
        ("pages/Compare.py", "Compare", "difference"),
    ],
    "What is the cheapest fix?": [("pages/Fix.py", "Fix", "build"), ("pages/Trade_offs.py", "Trade-offs", "balance")],
    "Why did training go wrong?": [
        ("pages/Training.py", "Training", "monitoring"),
        ("pages/Tensor_history.py", "Tensor history", "history"),
    ],
    "Is it sound in fp32?": [
        ("pages/Stability.py", "Stability", "health_and_safety"),
        ("pages/Gradient_check.py", "Gradient check", "function"),
    ],
}
_THRESHOLDS = (
    ("max_excess_bits", "Excess loss", "A tensor is risky if it loses more bits than this beyond what is usual."),
    ("min_headroom_bits", "Headroom", "A tensor is risky if it can double fewer times than this before it overflows."),
)
_OWN_KEYS = ("variant", "formats", *(key for key, *_ in _THRESHOLDS))
_FORMAT_KEYS = ("format", "shown", "tensor_format")  # of the pages' choices among the sidebar's formats


def links(address: Mapping[str, str]) -> None:
    """Draw the links to the pages, two in a row. Each carries the tab's address and the sidebar's choices."""
    carried: dict[str, str | list[str]] = dict(address)
    # Once they are drawn, which is after these links, the widgets carry their choices from page to page themselves.
    for key in _OWN_KEYS:
        is_drawn = this_tab().answer() is not None and key in st.session_state
        if not is_drawn and key in st.query_params:
            carried[key] = st.query_params.get_all(key)
    for question, pages in _PAGES.items():
        st.caption(question)
        for row in zip(pages[::2], pages[1::2], strict=True):
            for column, (script, label, icon) in zip(st.columns((9, 11), gap=None, wrap=False), row, strict=True):
                column.page_link(script, label=label, icon=f":material/{icon}:", query_params=carried, width="stretch")


def choose_view(answer: Answer) -> tuple[View, list[str]]:
    """Draw the sidebar's choices. Returns their view, and the chosen formats, some of which may be unscanned."""
    _source_switch(answer)
    variant = next(iter(answer.runs))
    if len(answer.runs) > 1:
        label = "Recipe and format" if isinstance(answer.request, TraceRequest) else "File"
        variant = st.selectbox(label, list(answer.runs), **linked("variant", variant, answer.token))
    run = answer.runs[variant]
    if not presentation(run).rejudged:
        return view_of(answer, variant), []
    # Saved results open as they were judged. The choices for files that are scanned here carry over among those.
    is_scanned_here = variant in answer.files.scanned
    owner = None if is_scanned_here else (answer.token, variant)
    offered = list(OFFERED_FORMATS) if is_scanned_here else list(run.verdicts)
    formats = _choose_formats(offered, usual_formats(answer, variant), owner)
    thresholds = _choose_thresholds(run, owner)
    return _cached_view(answer, variant, formats, thresholds), formats


def _cached_view(answer: Answer, variant: str, formats: list[str], thresholds: Thresholds) -> View:
    """Judge the run again only if the answer or a choice has changed since the page was last drawn."""
    choices = (variant, formats, thresholds)
    cached: tuple[object, View] | None = st.session_state.get("view")
    if cached:
        cached_choices, view = cached
        if cached_choices == choices and view.answer is answer:
            return view
    view = view_of(answer, variant, formats, thresholds)
    st.session_state["view"] = choices, view
    return view


def _source_switch(answer: Answer) -> None:
    """Draw the list of all that is open, and the button that closes the current one."""
    tab = this_tab()
    labels: dict[str, str] = {}
    for token, opened in tab.opened.items():  # a select box tells its options apart by their labels
        first_run = next(iter(opened.runs.values()))
        name = presentation(first_run).title.format(source=opened.subject)
        labels[token] = f"{name} ({len(labels) + 1})" if name in labels.values() else name
    st.session_state["switch"] = answer.token
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
        st.selectbox(
            "Open",
            list(labels),
            format_func=labels.__getitem__,
            key="switch",
            on_change=lambda: tab.show(tab.opened.get(st.session_state["switch"], answer)),
        )
        st.button("", icon=":material/close:", help="Close it", on_click=tab.close, args=(answer.token,), key="close")


def _choose_formats(offered: list[str], usual: list[str], owner: object) -> list[str]:
    """Draw the choice of formats. A link that names a format for its page gets that format too."""
    if "formats" not in st.session_state and "formats" not in st.query_params:
        named = [name for key in _FORMAT_KEYS for name in st.query_params.get_all(key) if name in offered]
        if not set(named) <= set(usual):
            st.session_state["formats"] = list(dict.fromkeys([*usual, *named]))
    return st.multiselect("Formats to judge", offered, default=usual, wrap=True, **linked("formats", usual, owner))


def _choose_thresholds(run: Run, owner: object) -> Thresholds:
    if ScanDetails.of(run).outputs:  # saved with its output's verdicts, which its rows alone cannot give again
        return run.thresholds
    chosen = {}
    with st.container(horizontal=True, gap="xsmall", wrap=False):
        for key, label, meaning in _THRESHOLDS:
            default = float(getattr(run.thresholds, key))
            chosen[key] = st.number_input(
                f"{label} (bits)",
                min_value=0.0,
                value=default,
                step=0.5,
                format="%g",
                help=meaning,
                **linked(key, default, owner),
            )
    return replace(run.thresholds, **chosen)
