"""The form of the stability suite, and its background job."""

from dataclasses import replace
from typing import Any

import streamlit as st

from numstab_core.base.progress import Progress
from numstab_core.base.settings import changed
from numstab_core.models.stability.report import MODES, StabilityReport, StabilitySettings
from numstab_core.ui.forms import opening, running
from numstab_core.ui.state import jobs
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import taking

_BOUNDS = (
    "precision_tolerance", "overflow_threshold", "underflow_threshold", "min_gradient_norm", "max_gradient_norm",
    "max_loss_variation",
)  # fmt: skip


def _choices() -> None:
    st.radio(
        "Inputs",
        list(MODES),
        horizontal=True,
        key="stability:mode",
        captions=["Only the one above", "And 5 random in ±1", "And 10 in ±5, and 0, ±1e6, ±1e-6"],
    )
    with st.expander("Settings"), st.grid(4):
        for name in _BOUNDS:
            label = name.replace("_", " ").capitalize()
            st.number_input(label, 0.0, value=getattr(StabilitySettings, name), format="%g", key=f"stability:{name}")
        st.number_input("Iterations", 2, 1000, StabilitySettings.iterations, key="stability:iterations")


def _start(request: running.Request) -> None:
    state, access = st.session_state, Access()
    given: dict[str, Any] = MODES[state["stability:mode"]] | {
        n: state[f"stability:{n}"] for n in (*_BOUNDS, "iterations")
    }

    def work(progress: Progress) -> StabilityReport:
        settings, subject = (
            changed(StabilitySettings(), given),
            running.build(replace(request, backward=True), access, progress),
        )
        from numstab_core.models.stability.suite import run_suite

        return run_suite(subject, settings, None, progress)

    jobs.start("Starting", work, taking(request.uploads, lambda report: state.update(stability_report=report)))


def stability_form(opened: Opened | None) -> None:
    if request := running.request_form("stability", "Test it", _choices):
        _start(request)
        st.rerun()
    with st.container(horizontal=True):
        st.button(
            "Test the example", icon=":material/science:", on_click=_start, args=(running.Request(opening.EXAMPLE),)
        )
        if opened and opened.model:
            st.button("Test what is open", on_click=_start, args=(running.request_for(opened),))
