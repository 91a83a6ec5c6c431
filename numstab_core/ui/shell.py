"""The frame around every page: links, the switch between open sources, settings and job progress."""

import os
from dataclasses import replace

import streamlit as st

from numstab_core.base.serving import SOURCE_VARIABLE
from numstab_core.numerics.scaled_formats import OFFERED
from numstab_core.results.kinds import presentation
from numstab_core.results.run import Run, only_formats
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.stored_table import judge_tensors
from numstab_core.ui.forms import opening, running
from numstab_core.ui.state import jobs, session
from numstab_core.ui.state.session import Opened

PAGES = {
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
        ("pages/Gradient_check.py", "Gradient check", "function"),
        ("pages/Stability.py", "Stability", "health_and_safety"),
    ],
}
_USUAL_FORMATS = ("fp16", "bf16", "fp8_e4m3", "fp8_e5m2")


def begin(title: str) -> Opened | None:
    """The first call of every page. Returns what is open, under the sidebar's formats and thresholds."""
    st.set_page_config(page_title=f"{title} · numstab", page_icon="📏", layout="wide")
    _follow_address()
    jobs.collect()
    opened = session.current()
    if not jobs.running():  # until then, the address names what is being opened
        st.session_state["address"] = opened.address if opened else None
        if opened:
            st.query_params["source"] = opened.address
        else:
            st.query_params.pop("source", None)
    with st.sidebar:
        st.markdown("## numstab")
        for question, pages in PAGES.items():
            st.caption(question)
            with st.container(gap="xsmall"):
                for script, label, icon in pages:
                    st.page_link(script, label=label, icon=f":material/{icon}:", query_params=link_to(opened))
        if opened:
            _switch(opened)
            opened = replace(opened, run=_settings(opened))
    jobs.show()
    return opened


def require(title: str) -> Opened:
    """`begin`, for a page that has nothing to show until something is open."""
    opened = begin(title)
    st.header(title)
    if opened is None:
        if not jobs.running():
            st.write("Nothing is open yet. Open a checkpoint on the home page, or look at the example.")
            opening.example_button()
        st.stop()
    if opened.run.table.empty:
        st.write("These results hold no rows to draw. Their findings are on the home page.")
        st.stop()
    return opened


def link_to(opened: Opened | None) -> dict[str, str]:
    return {"source": opened.address} if opened else {}


def _follow_address() -> None:
    address = st.query_params.get("source")
    if "address" not in st.session_state and not address and os.environ.get(SOURCE_VARIABLE):
        address = opening.COMMAND_LINE
    if address and address != st.session_state.get("address"):
        st.session_state["address"] = address
        if found := session.find(address):
            session.add([found])
        elif address.startswith(running.PREFIXES):
            running.open_address(address)
        else:
            opening.open_address(address)


def _switch(opened: Opened) -> None:
    labels: dict[str, str] = {}
    for address, item in session.everything().items():  # a select box tells its options apart by their labels
        name = presentation(item.run).title.format(source=item.run.source)
        labels[address] = f"{name} ({len(labels) + 1})" if name in labels.values() else name
    st.session_state["switch"] = opened.address
    st.space("small")
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
        st.selectbox(
            "Open",
            list(labels),
            format_func=labels.__getitem__,
            key="switch",
            on_change=lambda: st.session_state.update(current=st.session_state["switch"]),
        )
        st.button("", icon=":material/close:", help="Close it", on_click=session.close_current, key="close")


def _settings(opened: Opened) -> Run:
    run = opened.run
    if opened.variants:
        return opened.variants[
            st.selectbox("Recipe and format", list(opened.variants), key="variant", bind="query-params")
        ]
    if not presentation(run).rejudged:
        return run
    usual = [name for name in _USUAL_FORMATS if name in run.verdicts] if opened.source else list(run.verdicts)
    offered = OFFERED if opened.source else list(run.verdicts)
    formats = st.multiselect("Formats", offered, usual, key="formats", bind="query-params", wrap=True)
    if opening.scan_more(opened, formats):
        jobs.collect()
    run = opened.run
    formats = [name for name in formats if name in run.verdicts] or usual
    with st.expander("Thresholds"):
        thresholds = Thresholds(
            *(
                st.number_input(label, 0.0, 64.0, min(float(value), 64.0), 0.5, key=key, bind="query-params")
                for label, key, value in (
                    ("Risky above this excess loss (bits)", "max_excess_bits", run.thresholds.max_excess_bits),
                    ("Risky within this headroom (bits)", "min_headroom_bits", run.thresholds.min_headroom_bits),
                )
            )
        )
    key = (opened.identity, formats, thresholds)
    if st.session_state.get("view", (None,))[0] != key:
        chosen = only_formats(run, formats)
        st.session_state["view"] = key, chosen if thresholds == run.thresholds else judge_tensors(chosen, thresholds)
    view: Run = st.session_state["view"][1]
    return view
