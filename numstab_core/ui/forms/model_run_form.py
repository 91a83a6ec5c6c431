"""The form that runs a model under each recipe and format."""

import shutil

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.examples import catalogue
from numstab_core.files.sources.exported_files import HOW_TO_EXPORT
from numstab_core.service.requests import SourceSpec, TraceRequest
from numstab_core.ui.forms.fields import input_kinds, model_fields
from numstab_core.ui.forms.form import Form
from numstab_core.ui.state import address
from numstab_core.ui.state.choices import Topic, is_about, kept, prepare_for
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_EXAMPLES: dict[Topic, str] = {"onnx": catalogue.GRAPH, "pictures": catalogue.VAE}
_SNIPPET = """import numstab_core as ns
run = ns.trace(model, inputs, format="fp16", recipe="cast")
run.save("model.numstab")"""


def trace_of_open() -> TraceRequest | None:
    """The request to trace the model that is open, if one is."""
    model = model_fields.expected_model()
    if model is None:
        return None
    return TraceRequest(model.subject, with_fields(model.inputs, with_built_in=False))


def trace_button(label: str, is_primary: bool = False) -> None:
    """Draw the button that traces the open model on Model run, if a model is open."""
    request = trace_of_open()

    def start() -> None:
        assert request
        this_tab().ask(request)
        address.go_to("pages/Model_run.py")

    if request:
        st.button(label, icon=":material/play_circle:", type="primary" if is_primary else "secondary", on_click=start)


def _fill(request: TraceRequest) -> None:
    model_fields.fill("run", request.subject, request.inputs)
    st.session_state.update({"run:backward": request.backward, "run:cuda": request.device == "cuda"})


def trace_form() -> TraceRequest | None:
    """Draw the form, and return the request that it holds."""
    prepare_for("fp16", {"run:kind": model_fields.TYPED})
    prepare_for("pictures", {"run:kind": model_fields.TYPED})
    prepare_for("onnx", {"run:kind": model_fields.UPLOADED})
    form = Form(TraceRequest, Slot.SOURCE)
    to_fill = form.request_to_fill(suggested=trace_of_open())
    if to_fill:
        _fill(to_fill)
    subject, inputs = model_fields.model_fields("run", [catalogue.TRANSFORMER, *catalogue.WITHOUT_CHECKPOINT])
    with st.container(horizontal=True, vertical_alignment="center"):
        button_slot = st.container(width="content")
        if subject.location not in catalogue.EXAMPLES:
            example = next((name for topic, name in _EXAMPLES.items() if is_about(topic)), catalogue.TRANSFORMER)
            form.example_button("Run the example", TraceRequest(SourceSpec(example)))
        is_torch = not input_kinds.of(subject).is_graph
        backward = is_torch and st.checkbox("Gradients too", **kept("run:backward", False))
        may_have_gpu = shutil.which("nvidia-smi") is not None  # asking torch would load it
        on_gpu = is_torch and may_have_gpu and st.checkbox("On the GPU", **kept("run:cuda", False))
        device = "cuda" if on_gpu else "cpu"
        with st.popover("Your own module", type="tertiary"):
            st.write("The dashboard runs no code of yours. Export the module, and upload the file here.")
            st.code(HOW_TO_EXPORT)
            st.write("If it cannot be exported, run this where the model lives, and open the file on Home.")
            st.code(_SNIPPET)
    with button_slot:
        return form.send_button("Run", TraceRequest(subject, inputs, backward=backward, device=device))
