"""The fields that say which model to run, and on what. Model run, Fix, Stability and Trade-offs share them."""

from collections.abc import Sequence

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.examples import catalogue
from numstab_core.results.vocabulary import OutputKind
from numstab_core.service.requests import InputSpec, OpenRequest, SourceSpec, TraceRequest
from numstab_core.ui.forms import free_axes, uploading
from numstab_core.ui.forms.form import typed_place
from numstab_core.ui.markdown import code
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

OPEN, EXAMPLE, TYPED, UPLOADED = "What is open", "Example", "Id or folder", "Upload"


def open_model() -> tuple[SourceSpec, InputSpec] | None:
    """The model behind what is open, with the inputs that it was given."""
    answer = this_tab().answer()
    return (answer.model, getattr(answer.request, "inputs", InputSpec())) if answer and answer.model else None


def expected_model() -> tuple[SourceSpec, InputSpec] | None:
    """The same, or while the first thing is still being opened, that. A link to a page is to its form too."""
    tab = this_tab()
    if tab.answer() is None and (job := tab.jobs.get(Slot.SOURCE)) and isinstance(job.work, OpenRequest | TraceRequest):
        return job.work.subject, job.work.inputs
    return open_model()


def fill(name: str, subject: SourceSpec, inputs: InputSpec) -> None:
    state, model = st.session_state, open_model()
    if model and subject == model[0]:
        state[f"{name}:kind"] = OPEN
    elif subject.location in catalogue.EXAMPLES:
        state.update({f"{name}:kind": EXAMPLE, f"{name}:example": subject.location})
    elif subject.upload:
        state[f"{name}:kind"] = UPLOADED
        uploading.put(f"{name}:files", subject.upload)
    else:
        state.update({f"{name}:kind": TYPED, f"{name}:place": subject.location})
    fill_inputs(name, inputs)


def fill_inputs(name: str, inputs: InputSpec) -> None:
    fields = {
        "text": inputs.text,
        "target": inputs.target,
        "with_built_in": inputs.with_built_in,
        "output_kind": inputs.output_kind,
    } | {f"axis:{axis}": size for axis, size in inputs.axes}
    st.session_state.update({f"{name}:{field}": value for field, value in fields.items()})
    uploading.put(f"{name}:data", inputs.data)


def model_fields(
    name: str, examples: Sequence[str], apart: bool = False, judged: bool = True, title: str = "Model"
) -> tuple[SourceSpec, InputSpec]:
    left, right = st.columns(2, gap="large")
    with left:
        subject = _subject_field(name, examples, title)
        kind = _output_kind_field(name) if judged and subject.location not in catalogue.EXAMPLES else None
    with right:
        inputs = input_fields(name, subject, apart)
    return subject, with_fields(inputs, output_kind=kind)


def _output_kind_field(name: str) -> str | None:
    kind: str | None = st.selectbox(
        "Kind of output",
        [kind.value for kind in OutputKind],
        index=None,
        placeholder="Detect it from the model",
        help="Logits are judged by KL, values by SQNR, embeddings by cosine too, and scores by their order too.",
        **kept(f"{name}:output_kind", None),
    )
    return kind


def _subject_field(name: str, examples: Sequence[str], title: str) -> SourceSpec:
    state, model = st.session_state, open_model()
    kinds = [*[OPEN] * bool(model), EXAMPLE, TYPED, UPLOADED]
    if state.get(f"{name}:kind") not in kinds:
        state[f"{name}:kind"] = kinds[0]
    kind = st.segmented_control(title, kinds, required=True, **kept(f"{name}:kind", kinds[0]))
    if kind == OPEN and model:
        st.markdown(code(model[0].label))
        return model[0]
    if kind == EXAMPLE:
        options = kept(f"{name}:example", examples[0])
        offered = list(dict.fromkeys([*examples, state[f"{name}:example"]]))
        place = st.selectbox("Example", offered, format_func=lambda p: catalogue.EXAMPLES[p].title, **options)
        st.caption(catalogue.EXAMPLES[place].story)
        return SourceSpec(place)
    if kind == UPLOADED:
        label = "Its config, tokenizer and weights, or an .onnx file"
        return SourceSpec(upload=uploading.upload_field(f"{name}:files", label, several=True, folders=True))
    label = "Hugging Face id, folder or .onnx file" if this_tab().service.access.local_paths else "Hugging Face id"
    return SourceSpec(
        typed_place(st.text_input(label, placeholder="google/flan-t5-small", **kept(f"{name}:place", "")))
    )


def input_fields(name: str, subject: SourceSpec, apart: bool) -> InputSpec:
    """Only those that the model may take. With `apart`, each line of the text is a prompt."""
    if subject.location in catalogue.EXAMPLES and subject.location != catalogue.TRANSFORMER:
        st.caption("This example has inputs of its own.")
        return InputSpec()
    label, hint = "Prompts, one on each line" if apart else "Text", "Built-in inputs"
    text = st.text_area(label, placeholder=hint, height=96, **kept(f"{name}:text", "")).strip()
    label = "Treat this as one prompt, and add the built-in inputs"
    with_built_in = apart and bool(text) and st.checkbox(label, **kept(f"{name}:with_built_in", False))
    if subject.location == catalogue.TRANSFORMER:
        return InputSpec(text, with_built_in=with_built_in)
    label, hint = "Target, for a seq2seq model", "The model's own answer"
    target = st.text_input(label, placeholder=hint, **kept(f"{name}:target", "")).strip()
    about = (
        "Prompts as .txt (one on each line), .jsonl or .csv; pictures; sound; or named arrays as .npz or .safetensors."
    )
    data = uploading.upload_field(f"{name}:data", "Or your own data", several=True, folders=True, help=about)
    return InputSpec(text, target, with_built_in, data, axes=() if data else free_axes.axis_fields(name, subject))
