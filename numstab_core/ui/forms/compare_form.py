"""The forms for a comparison: of stored tensors, of two models' runs, or of one model run in two ways."""

import streamlit as st

from numstab_core.analyses.diff.diff_options import SELF_COMPARISONS
from numstab_core.examples import catalogue
from numstab_core.examples.dumping import DUMP_OUTPUTS_CODE
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.service.requests import CompareRequest, DiffRequest, SourceSpec
from numstab_core.tensors.compare import TREATMENTS
from numstab_core.ui.forms import candidates_form, open_form, uploading
from numstab_core.ui.forms.fields import model_fields
from numstab_core.ui.forms.form import Form, typed_location
from numstab_core.ui.state.choices import is_about, kept, prepare_for
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

# What can be compared, as the buttons name it.
_STORED = "Stored tensors"
_TWO_MODELS = "Two models"
_TWO_WAYS = "One model, two ways"
_STORED_EXAMPLE = CompareRequest(SourceSpec(catalogue.TRANSFORMER), SourceSpec(catalogue.FAULTY_EXPORT))
_RUNNING_EXAMPLE = DiffRequest(SourceSpec(catalogue.TRANSFORMER), SourceSpec(catalogue.FAULTY_PORT))
_FIRST_GGUF, *_OTHER_GGUFS = map(SourceSpec, catalogue.GGUF_FILES)
_GGUF_EXAMPLE = DiffRequest(SourceSpec(catalogue.LLAMA), _FIRST_GGUF, others=tuple(_OTHER_GGUFS))


def compare_form() -> CompareRequest | DiffRequest | None:
    """Draw the form for the chosen kind of comparison, and return the request that it holds."""
    prepare_for("port", {"compared": _TWO_MODELS, "diff:kind": model_fields.TYPED})
    prepare_for("gguf", {"compared": _TWO_MODELS, "diff:kind": model_fields.TYPED})
    stored_form = Form(CompareRequest, Slot.SOURCE)
    running_form = Form(DiffRequest, Slot.SOURCE)
    stored_request = stored_form.request_to_fill()
    if stored_request:
        _fill_stored(stored_request)
    running_request = running_form.request_to_fill()
    if running_request:
        _fill_running(running_request)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        kinds = (_STORED, _TWO_MODELS, _TWO_WAYS)
        kind = st.segmented_control("Compare", kinds, required=True, **kept("compared", _STORED))
        if kind == _STORED:
            stored_form.example_button("Compare the example", _STORED_EXAMPLE)
        elif kind == _TWO_MODELS:
            running_form.example_button("Compare the example", _GGUF_EXAMPLE if is_about("gguf") else _RUNNING_EXAMPLE)
    if kind == _STORED:
        return _stored_fields(stored_form)
    return _running_fields(running_form, has_candidate=kind == _TWO_MODELS)


def _fill_side(side: str, spec: SourceSpec) -> None:
    st.session_state[side] = spec.location
    uploading.put(side, spec.upload)


def _fill_stored(request: CompareRequest) -> None:
    _fill_side("reference", request.subject)
    _fill_side("candidate", request.candidate)
    st.session_state.update(
        compared=_STORED,
        computed_in=request.computed_in,
        treat_as=request.treat_as,
        renames=request.renames,
        untyped=request.subject.npy_format or None,
    )


def _fill_running(request: DiffRequest) -> None:
    model_fields.fill("diff", request.subject, request.inputs)
    candidates_form.fill(request)
    st.session_state.update(
        {
            "compared": _TWO_MODELS if request.candidate else _TWO_WAYS,
            "diff:format": request.format,
            "diff:itself": request.itself,
            "renames": request.renames,
        }
    )


def _side_fields(side: str, npy_format: str = "") -> SourceSpec:
    """Draw the fields for the reference or the candidate: an upload, or else a location."""
    upload = uploading.upload_field(side, f"The {side}", several=True, folders=True)
    allows_paths = this_tab().service.access.allows_local_paths
    label = "Or a path or a Hugging Face id" if allows_paths else "Or a Hugging Face id"
    typed = st.text_input(label, disabled=upload is not None, **kept(side, ""))
    return SourceSpec(location="" if upload else typed_location(typed), upload=upload, npy_format=npy_format)


def _renames_field() -> str:
    label = "Renames: OLD=NEW on each line"
    return str(st.text_area(label, placeholder="h.=layers.", height=68, **kept("renames", ""))).strip()


def _stored_fields(form: Form[CompareRequest]) -> CompareRequest | None:
    left, right = st.columns(2, gap="large")
    with left:
        reference = _side_fields("reference", open_form.npy_format())
    with right:
        candidate = _side_fields("candidate", open_form.npy_format())
    with st.container(horizontal=True, vertical_alignment="bottom"):
        computed_in = st.selectbox(
            "Candidate computed in",
            list(FORMATS),
            index=None,
            placeholder="What it is stored in",
            width=220,
            **kept("computed_in", None),
        )
        treat_as = st.selectbox(
            "Treat the tensors as",
            list(TREATMENTS),
            index=None,
            placeholder="What their names say",
            width=220,
            **kept("treat_as", None),
        )
        renames = _renames_field()
    request = CompareRequest(
        subject=reference, candidate=candidate, computed_in=computed_in, treat_as=treat_as, renames=renames
    )
    with st.container(horizontal=True, vertical_alignment="center"):
        asked = form.send_button("Compare", request)
        with st.popover("Dump a model's outputs", type="tertiary"):
            st.code(DUMP_OUTPUTS_CODE)
    return asked


def _running_fields(form: Form[DiffRequest], has_candidate: bool) -> DiffRequest | None:
    subject, inputs = model_fields.model_fields(
        "diff", [catalogue.TRANSFORMER], prompt_per_line=True, title="The reference"
    )
    candidates: list[SourceSpec] = []
    runtime = None
    itself = None
    renames = ""
    if has_candidate:
        left, right = st.columns(2, gap="large")
        with left:
            candidates = candidates_form.choose_among(_side_fields("candidate"))
        with right:
            renames = _renames_field()
            st.caption(
                "The candidate is a model, an .onnx or .pt2 file, or a quantised checkpoint or GGUF file of the "
                "reference. Several are ranked."
            )
            runtime = candidates_form.choose_runtime()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if not has_candidate:
            itself = st.selectbox(
                "Against itself",
                list(SELF_COMPARISONS),
                index=None,
                format_func=SELF_COMPARISONS.__getitem__,
                placeholder="Only in another format",
                width=320,
                **kept("diff:itself", next(iter(SELF_COMPARISONS))),
            )
        format = st.selectbox(
            "Candidate runs in", MODEL_FORMATS, index=None, placeholder="fp32", width=180, **kept("diff:format", None)
        )
        request = DiffRequest(
            subject=subject,
            candidate=next(iter(candidates), None),
            inputs=inputs,
            format=format,
            renames=renames,
            itself=itself,
            others=tuple(candidates[1:]),
            runtime=runtime,
        )
        return form.send_button(
            "Rank them" if request.others else "Run both", request if candidates or not has_candidate else None
        )
