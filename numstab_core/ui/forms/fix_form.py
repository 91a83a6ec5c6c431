"""The form that asks for a fix."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.analyses.defaults import MAX_KL, MIN_SQNR_DB
from numstab_core.examples import catalogue
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.service.requests import OpenPlanRequest, PlanRequest, SourceSpec, TraceRequest, Upload
from numstab_core.ui.forms import uploading
from numstab_core.ui.forms.fields import model_fields
from numstab_core.ui.forms.form import Form
from numstab_core.ui.state import address
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot


def fix_of_open(format: str = MODEL_FORMATS[0]) -> PlanRequest | None:
    """The request for a fix of the model that is open, if one is.

    The text of a model's run stays in one piece, so that the search sees what went wrong on it.
    """
    answer = this_tab().answer()
    model = model_fields.expected_model()
    if model is None:
        return None
    subject, inputs = model
    if answer and isinstance(answer.request, TraceRequest):
        inputs = with_fields(inputs, with_built_in=bool(inputs.text))
    return PlanRequest(subject, inputs, format)


def fix_button(format: str) -> None:
    """Draw the button that looks for a fix of the open model in this format, on the Fix page."""
    request = fix_of_open(format)

    def start() -> None:
        assert request
        this_tab().ask(request)
        address.go_to("pages/Fix.py")

    if request:
        st.button("Find a fix", icon=":material/build:", type="primary", on_click=start)


def _open_plan(upload: Upload) -> None:
    this_tab().ask(OpenPlanRequest(SourceSpec(upload=upload)))
    uploading.put("plan_file", None)


def _fill(request: PlanRequest) -> None:
    model_fields.fill("fix", request.subject, request.inputs)
    st.session_state["fix:format"] = request.format
    st.session_state["fix:max_kl"] = request.max_kl
    st.session_state["fix:min_sqnr_db"] = request.min_sqnr_db


def plan_form() -> PlanRequest | None:
    """Draw the form, and return the request that it holds."""
    form = Form(PlanRequest, Slot.PLAN)
    to_fill = form.request_to_fill(suggested=fix_of_open())
    if to_fill:
        _fill(to_fill)
    subject, inputs = model_fields.model_fields("fix", [catalogue.TRANSFORMER, catalogue.GRAPH], prompt_per_line=True)
    with st.container(horizontal=True):
        format = st.selectbox("Format", MODEL_FORMATS, width=120, **kept("fix:format", MODEL_FORMATS[0]))
        max_kl = st.number_input(
            "KL at most, for logits", min_value=0.0, step=1e-4, format="%g", width=200, **kept("fix:max_kl", MAX_KL)
        )
        min_sqnr_db = st.number_input(
            "SQNR at least (dB)",
            min_value=0.0,
            value=None,
            step=5.0,
            format="%g",
            width=280,
            placeholder=f"{MIN_SQNR_DB:g}, if there are no logits",
            **kept("fix:min_sqnr_db", None),
        )
    request = PlanRequest(subject=subject, inputs=inputs, format=format, max_kl=max_kl, min_sqnr_db=min_sqnr_db)
    with st.container(horizontal=True):
        form.send_button("Find a fix", request)
        with st.popover("Open a saved plan", type="tertiary"):
            uploading.upload_field("plan_file", "Its JSON file", on_arrival=_open_plan)
    return request
