"""The form that runs a model under each recipe and format."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.examples import catalogue
from numstab_core.service.requests import SourceSpec, TraceRequest
from numstab_core.ui.forms import model_fields
from numstab_core.ui.forms.form import Form
from numstab_core.ui.state.choices import is_about, kept, prepare_for
from numstab_core.ui.state.tab import Slot

_SNIPPET = """import numstab_core as ns
run = ns.trace(model, inputs, format="fp16", recipe="cast")
run.save("model.numstab")"""


def trace_of_open() -> TraceRequest | None:
    model = model_fields.expected_model()
    return model and TraceRequest(model[0], with_fields(model[1], with_built_in=False))


def _fill(request: TraceRequest) -> None:
    model_fields.fill("run", request.subject, request.inputs)
    st.session_state.update({"run:backward": request.backward, "run:cuda": request.device == "cuda"})


def trace_form() -> TraceRequest | None:
    form = Form(TraceRequest, Slot.SOURCE)
    if news := form.news(trace_of_open()):
        _fill(news)
    prepare_for("fp16", {"run:kind": model_fields.TYPED})
    prepare_for("onnx", {"run:kind": model_fields.UPLOADED})
    subject, inputs = model_fields.model_fields("run", [catalogue.TRANSFORMER, *catalogue.ONLY_RUN])
    with st.container(horizontal=True, vertical_alignment="center"):
        button = st.container(width="content")
        if subject.location not in catalogue.EXAMPLES:
            example = catalogue.GRAPH if is_about("onnx") else catalogue.TRANSFORMER
            form.example_button("Run the example", lambda: _fill(TraceRequest(SourceSpec(example))))
        backward = st.checkbox("Gradients too", **kept("run:backward", False))
        device = "cuda" if st.checkbox("On the GPU", **kept("run:cuda", False)) else "cpu"
        with st.popover("Your own module", type="tertiary"):
            st.write("The dashboard runs no code of yours. Run this where the model lives, and open the file on Home.")
            st.code(_SNIPPET)
    with button:
        return form.send_button("Run", TraceRequest(subject, inputs, backward, device))
