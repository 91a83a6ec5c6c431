"""The fields that say which model to run, and on what. Model run, Fix, Stability and Trade-offs share them."""

from collections.abc import Sequence
from typing import NamedTuple

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.examples import catalogue
from numstab_core.files.sources.exported_files import HOW_TO_EXPORT
from numstab_core.results.vocabulary import OutputKind
from numstab_core.service.requests import InputSpec, OpenRequest, SourceSpec, TraceRequest, inputs_of
from numstab_core.ui.forms import uploading
from numstab_core.ui.forms.fields import free_axes, input_kinds
from numstab_core.ui.forms.form import typed_location
from numstab_core.ui.markdown import code
from numstab_core.ui.state.choices import is_about, kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

# The ways to give a model, as their buttons name them.
OPEN = "What is open"
EXAMPLE = "Example"
TYPED = "Id or folder"
UPLOADED = "Upload"


class ModelAndInputs(NamedTuple):
    subject: SourceSpec
    inputs: InputSpec


def open_model() -> ModelAndInputs | None:
    """The model behind what is open, with the inputs that it was given."""
    answer = this_tab().answer()
    if answer is None or answer.model is None:
        return None
    return ModelAndInputs(answer.model, inputs_of(answer.request))


def expected_model() -> ModelAndInputs | None:
    """The model that is open, or the one being opened while nothing is yet. So a link to a page fills its form."""
    tab = this_tab()
    job = tab.jobs.get(Slot.SOURCE)
    if tab.answer() is None and job and isinstance(job.work, OpenRequest | TraceRequest):
        return ModelAndInputs(job.work.subject, job.work.inputs)
    return open_model()


def fill(prefix: str, subject: SourceSpec, inputs: InputSpec) -> None:
    """Set the fields whose keys start with `prefix` to a request's model and inputs."""
    state = st.session_state
    model = open_model()
    if model and subject == model.subject:
        state[f"{prefix}:kind"] = OPEN
    elif subject.location in catalogue.EXAMPLES:
        state[f"{prefix}:kind"] = EXAMPLE
        state[f"{prefix}:example"] = subject.location
    elif subject.upload:
        state[f"{prefix}:kind"] = UPLOADED
        uploading.put(f"{prefix}:files", subject.upload)
    else:
        state[f"{prefix}:kind"] = TYPED
        state[f"{prefix}:place"] = subject.location
    fill_inputs(prefix, inputs)


def fill_inputs(prefix: str, inputs: InputSpec) -> None:
    state = st.session_state
    state[f"{prefix}:text"] = inputs.text
    state[f"{prefix}:target"] = inputs.target
    state[f"{prefix}:with_built_in"] = inputs.with_built_in
    state[f"{prefix}:output_kind"] = inputs.output_kind
    for axis, size in inputs.axes:
        state[f"{prefix}:axis:{axis}"] = size
    uploading.put(f"{prefix}:data", inputs.data)


def model_fields(
    prefix: str,
    examples: Sequence[str],
    prompt_per_line: bool = False,
    asks_output_kind: bool = True,
    title: str = "Model",
) -> ModelAndInputs:
    """Draw the fields for a model and for its inputs, side by side. Their keys start with `prefix`."""
    left, right = st.columns(2, gap="large")
    output_kind = None
    with left:
        subject = _subject_field(prefix, examples, title)
        if asks_output_kind and subject.location not in catalogue.EXAMPLES:
            output_kind = _output_kind_field(prefix)
    with right:
        inputs = input_fields(prefix, subject, prompt_per_line)
    return ModelAndInputs(subject, with_fields(inputs, output_kind=output_kind))


def _output_kind_field(prefix: str) -> str | None:
    kind: str | None = st.selectbox(
        "Kind of output",
        [kind.value for kind in OutputKind],
        index=None,
        placeholder="Detect it from the model",
        help="Logits are judged by KL, values by SQNR, embeddings by cosine too, and scores by their order too.",
        **kept(f"{prefix}:output_kind", None),
    )
    return kind


def _subject_field(prefix: str, examples: Sequence[str], title: str) -> SourceSpec:
    model = open_model()
    kinds = [OPEN, EXAMPLE, TYPED, UPLOADED] if model else [EXAMPLE, TYPED, UPLOADED]
    if st.session_state.get(f"{prefix}:kind") not in kinds:
        st.session_state[f"{prefix}:kind"] = kinds[0]
    kind = st.segmented_control(title, kinds, required=True, **kept(f"{prefix}:kind", kinds[0]))
    if kind == OPEN and model:
        st.markdown(code(model.subject.label))
        return model.subject
    if kind == EXAMPLE:
        return _example_field(prefix, examples)
    if kind == UPLOADED:
        label = "Its config, tokenizer and weights, or an .onnx or .pt2 file"
        upload = uploading.upload_field(f"{prefix}:files", label, several=True, folders=True)
        if upload is None:
            st.caption("To make a .pt2 file of your own torch module, put it in eval mode, and give it a real input.")
            st.code(HOW_TO_EXPORT)
        return SourceSpec(upload=upload)
    allows_paths = this_tab().service.access.allows_local_paths
    label = "Hugging Face id, folder, or .onnx or .pt2 file" if allows_paths else "Hugging Face id"
    example = "stabilityai/sdxl-vae" if is_about("pictures") else "google/flan-t5-small"
    typed = st.text_input(label, placeholder=example, **kept(f"{prefix}:place", ""))
    return SourceSpec(typed_location(typed))


def _example_field(prefix: str, examples: Sequence[str]) -> SourceSpec:
    """Draw a choice among the page's examples, and any other that the form was filled with."""
    options = kept(f"{prefix}:example", examples[0])
    offered = list(dict.fromkeys([*examples, st.session_state[f"{prefix}:example"]]))
    location = st.selectbox("Example", offered, format_func=lambda name: catalogue.EXAMPLES[name].title, **options)
    st.caption(catalogue.EXAMPLES[location].story)
    return SourceSpec(location)


def input_fields(prefix: str, subject: SourceSpec, prompt_per_line: bool) -> InputSpec:
    """Draw the fields for those inputs that the model may take."""
    if subject.location in catalogue.EXAMPLES and subject.location != catalogue.TRANSFORMER:
        st.caption("This example has inputs of its own.")
        return InputSpec()
    kinds = input_kinds.of(subject)
    text = target = ""
    with_built_in = False
    if kinds.takes_text:
        label = "Prompts, one on each line" if prompt_per_line else "Text"
        text = st.text_area(label, placeholder="Built-in inputs", height=96, **kept(f"{prefix}:text", "")).strip()
    if prompt_per_line and text:
        label = "Treat this as one prompt, and add the built-in inputs"
        with_built_in = st.checkbox(label, **kept(f"{prefix}:with_built_in", False))
    if subject.location == catalogue.TRANSFORMER:
        return InputSpec(text=text, with_built_in=with_built_in)
    if kinds.takes_target:
        options = kept(f"{prefix}:target", "")
        target = st.text_input("The answer that it should give", placeholder="Its own answer", **options).strip()
    data = uploading.upload_field(f"{prefix}:data", f"Your own {kinds.data}", several=True, folders=True, is_data=True)
    axes = () if data else free_axes.axis_fields(prefix, subject)
    return InputSpec(text=text, target=target, with_built_in=with_built_in, data=data, axes=axes)
