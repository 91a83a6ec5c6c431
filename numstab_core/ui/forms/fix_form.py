"""The form that asks for a fix."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.analyses.defaults import MAX_KL, MIN_SQNR_DB
from numstab_core.examples import catalogue
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.service.requests import OpenPlanRequest, PlanRequest, SourceSpec, TraceRequest, Upload
from numstab_core.ui.forms import model_fields, uploading
from numstab_core.ui.forms.form import Form
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot


def fix_of_open(format: str = MODEL_FORMATS[0]) -> PlanRequest | None:
    """The text of a model's run stays in one piece, so that the search sees what went wrong on it."""
    answer, model = this_tab().answer(), model_fields.expected_model()
    if model is None:
        return None
    subject, inputs = model
    if answer and isinstance(answer.request, TraceRequest):
        inputs = with_fields(inputs, with_built_in=bool(inputs.text))
    return PlanRequest(subject, inputs, format)


def _open_plan(upload: Upload) -> None:
    this_tab().ask(OpenPlanRequest(SourceSpec(upload=upload)))
    uploading.put("plan_file", None)


def plan_form() -> PlanRequest | None:
    form = Form(PlanRequest, Slot.PLAN)
    if news := form.news(fix_of_open()):
        model_fields.fill("fix", news.subject, news.inputs)
        st.session_state.update({f"fix:{name}": getattr(news, name) for name in ("format", "max_kl", "min_sqnr_db")})
    subject, inputs = model_fields.model_fields("fix", [catalogue.TRANSFORMER, catalogue.GRAPH], apart=True)
    with st.container(horizontal=True):
        format = st.selectbox("Format", MODEL_FORMATS, width=120, **kept("fix:format", MODEL_FORMATS[0]))
        max_kl = st.number_input(
            "KL at most, for logits", 0.0, step=1e-4, format="%g", width=200, **kept("fix:max_kl", MAX_KL)
        )
        min_sqnr_db = st.number_input(
            "SQNR at least (dB)",
            0.0,
            value=None,
            step=5.0,
            format="%g",
            width=280,
            placeholder=f"{MIN_SQNR_DB:g}, if there are no logits",
            **kept("fix:min_sqnr_db", None),
        )
    with st.container(horizontal=True):
        request = form.send_button("Find a fix", PlanRequest(subject, inputs, format, max_kl, min_sqnr_db))
        with st.popover("Open a saved plan", type="tertiary"):
            uploading.upload_field("plan_file", "Its JSON file", then=_open_plan)
    return request
