"""The form of the stability suite."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.stability.stability_report import MODES
from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import changed
from numstab_core.examples import catalogue
from numstab_core.service.requests import StabilityRequest
from numstab_core.ui.forms import model_fields, model_run_form
from numstab_core.ui.forms.form import Form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.tab import Slot

_BOUNDS = (
    "precision_tolerance", "overflow_threshold", "underflow_threshold", "min_gradient_norm", "max_gradient_norm",
    "max_loss_variation",
)  # fmt: skip


def _fill(request: StabilityRequest) -> None:
    model_fields.fill("stability", request.subject, request.inputs)
    settings = request.settings
    mode = next(mode for mode, given in MODES.items() if given.get("random_inputs", 0) == settings.random_inputs)
    fields = {"mode": mode} | {name: getattr(settings, name) for name in (*_BOUNDS, "iterations")}
    st.session_state.update({f"stability:{name}": value for name, value in fields.items()})


def _settings() -> StabilitySettings | None:
    usual, captions = (
        StabilitySettings(),
        ["Only the input above", "Plus 5 random inputs in ±1", "Plus 10 in ±5, and inputs of all 0, ±1e6 or ±1e-6"],
    )
    given = MODES[
        st.radio("Inputs", list(MODES), horizontal=True, captions=captions, **kept("stability:mode", "given"))
    ]
    with st.expander("Settings"), st.grid(4):
        for name in _BOUNDS:
            label, options = name.replace("_", " ").capitalize(), kept(f"stability:{name}", getattr(usual, name))
            given = given | {name: st.number_input(label, 0.0, format="%g", **options)}
        iterations = st.number_input("Iterations", 2, 1000, **kept("stability:iterations", usual.iterations))
    try:
        return changed(usual, given | {"iterations": iterations})
    except NumstabError as error:
        st.error(plain(error))
        return None


def stability_form() -> StabilityRequest | None:
    form, run = Form(StabilityRequest, Slot.STABILITY), model_run_form.trace_of_open()
    if news := form.news(
        StabilityRequest(run.subject, with_fields(run.inputs, output_kind=None), StabilitySettings()) if run else None
    ):
        _fill(news)
    subject, inputs = model_fields.model_fields("stability", [catalogue.UNSTABLE, catalogue.TRANSFORMER], judged=False)
    settings = _settings()
    return form.send_button("Test it", StabilityRequest(subject, inputs, settings) if settings else None)
