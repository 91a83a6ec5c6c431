"""The sidebar: links to the pages, the switch between what is open, and the formats and thresholds."""

from collections.abc import Mapping
from dataclasses import replace

import streamlit as st

from numstab_core.numerics.scaled.targets import OFFERED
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
    carried: dict[str, str | list[str]] = dict(address)
    # Once they are drawn, which is after these links, the widgets carry their choices from page to page themselves.
    undrawn = (key for key in _OWN_KEYS if this_tab().answer() is None or key not in st.session_state)
    carried |= {key: st.query_params.get_all(key) for key in undrawn if key in st.query_params}
    for question, pages in _PAGES.items():
        st.caption(question)
        for row in zip(pages[::2], pages[1::2], strict=True):
            for column, (script, label, icon) in zip(st.columns((9, 11), gap=None, wrap=False), row, strict=True):
                column.page_link(script, label=label, icon=f":material/{icon}:", query_params=carried, width="stretch")


def choose_view(answer: Answer) -> tuple[View, list[str]]:
    """Also gives the formats that were chosen, some of which may not have been scanned yet."""
    _switch(answer)
    variant = next(iter(answer.runs))
    if len(answer.runs) > 1:
        label = "Recipe and format" if isinstance(answer.request, TraceRequest) else "File"
        variant = st.selectbox(label, list(answer.runs), **linked("variant", variant, answer.token))
    run = answer.runs[variant]
    if not presentation(run).rejudged:
        return view_of(answer, variant), []
    # Saved results open as they were judged. The choices for files that are scanned here carry over among those.
    owner = None if variant in answer.files.scanned else (answer.token, variant)
    formats = _formats(list(run.verdicts) if owner else list(OFFERED), usual_formats(answer, variant), owner)
    thresholds = _thresholds(run, owner)
    key, kept_view = (variant, formats, thresholds), st.session_state.get("view")
    if not kept_view or kept_view[0] != key or kept_view[1].answer is not answer:
        kept_view = st.session_state["view"] = key, view_of(answer, variant, formats, thresholds)
    return kept_view[1], formats


def _switch(answer: Answer) -> None:
    tab = this_tab()
    labels: dict[str, str] = {}
    for token, item in tab.opened.items():  # a select box tells its options apart by their labels
        name = presentation(next(iter(item.runs.values()))).title.format(source=item.subject)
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


def _formats(offered: list[str], usual: list[str], owner: object) -> list[str]:
    """A link that names a format for its page gets that format too."""
    if "formats" not in st.session_state and "formats" not in st.query_params:
        named = [name for key in _FORMAT_KEYS for name in st.query_params.get_all(key) if name in offered]
        if not set(named) <= set(usual):
            st.session_state["formats"] = list(dict.fromkeys([*usual, *named]))
    return st.multiselect("Formats", offered, usual, wrap=True, **linked("formats", usual, owner))


def _thresholds(run: Run, owner: object) -> Thresholds:
    if ScanDetails.of(run).outputs:  # saved with its output's verdicts, which its rows alone cannot give again
        return run.thresholds
    chosen = {}
    with st.container(horizontal=True, gap="xsmall", wrap=False):
        for key, label, meaning in _THRESHOLDS:
            own = float(getattr(run.thresholds, key))
            options = linked(key, own, owner)
            chosen[key] = st.number_input(f"{label} (bits)", 0.0, None, own, 0.5, "%g", help=meaning, **options)
    return replace(run.thresholds, **chosen)
