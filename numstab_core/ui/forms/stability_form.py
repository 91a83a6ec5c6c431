"""The form of the stability suite."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.stability.stability_report import MODES
from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import with_changes
from numstab_core.examples import catalogue
from numstab_core.service.requests import StabilityRequest
from numstab_core.ui.forms import model_run_form
from numstab_core.ui.forms.fields import model_fields
from numstab_core.ui.forms.form import Form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.tab import Slot

_BOUNDS = {
    "precision_tolerance": "Largest change in lower precision",
    "overflow_threshold": "Largest activation",
    "underflow_threshold": "Smallest activation",
    "min_gradient_norm": "Smallest gradient norm",
    "max_gradient_norm": "Largest gradient norm",
    "max_loss_variation": "Largest variation of the loss",
}


def _fill(request: StabilityRequest) -> None:
    model_fields.fill("stability", request.subject, request.inputs)
    settings = request.settings
    st.session_state["stability:mode"] = next(
        mode for mode, changes in MODES.items() if changes.get("random_inputs", 0) == settings.random_inputs
    )
    for name in (*_BOUNDS, "iterations"):
        st.session_state[f"stability:{name}"] = getattr(settings, name)


def _settings_fields() -> StabilitySettings | None:
    """Draw the settings' widgets. If they are not valid, it says why and returns None."""
    usual = StabilitySettings()
    captions = [
        "Only the input above",
        "Plus 5 random inputs: tokens, or values in ±1",
        "Plus 10 random ones. Values, unlike tokens, reach ±5, and are also set to all 0, ±1e6 or ±1e-6",
    ]
    mode = st.radio("Inputs", list(MODES), horizontal=True, captions=captions, **kept("stability:mode", "given"))
    changes = dict(MODES[mode])
    with st.expander("Settings"), st.grid(4):
        for name, label in _BOUNDS.items():
            options = kept(f"stability:{name}", getattr(usual, name))
            changes[name] = st.number_input(label, min_value=0.0, format="%g", **options)
        options = kept("stability:iterations", usual.iterations)
        changes["iterations"] = st.number_input("Iterations", min_value=2, max_value=1000, **options)
    try:
        return with_changes(usual, changes)
    except NumstabError as error:
        st.error(plain(error))
        return None


def _stability_of_open() -> StabilityRequest | None:
    """The request to test the model that is open, if one is."""
    trace = model_run_form.trace_of_open()
    if trace is None:
        return None
    return StabilityRequest(trace.subject, with_fields(trace.inputs, output_kind=None), StabilitySettings())


def stability_form() -> StabilityRequest | None:
    """Draw the form, and return the request that it holds."""
    form = Form(StabilityRequest, Slot.STABILITY)
    to_fill = form.request_to_fill(suggested=_stability_of_open())
    if to_fill:
        _fill(to_fill)
    examples = [catalogue.UNSTABLE, catalogue.TRANSFORMER]
    subject, inputs = model_fields.model_fields("stability", examples, asks_output_kind=False)
    settings = _settings_fields()
    return form.send_button("Test it", StabilityRequest(subject, inputs, settings) if settings else None)
