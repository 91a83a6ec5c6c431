"""The forms for a comparison: of stored tensors, of two models' runs, or of one model run in two ways."""

import streamlit as st

from numstab_core.analyses.diff.diff_options import WAYS
from numstab_core.examples import catalogue
from numstab_core.examples.dumping import DUMPING
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.service.requests import CompareRequest, DiffRequest, SourceSpec
from numstab_core.tensors.compare import TREATMENTS
from numstab_core.ui.forms import model_fields, open_form, uploading
from numstab_core.ui.forms.form import Form, typed_place
from numstab_core.ui.state.choices import kept, prepare_for
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_SIDES = ("reference", "candidate")
_KINDS = ("Stored tensors", "Two models", "One model, two ways")
_STORED_EXAMPLE = CompareRequest(SourceSpec(catalogue.TRANSFORMER), SourceSpec(catalogue.FAULTY_EXPORT))
_RUNNING_EXAMPLE = DiffRequest(SourceSpec(catalogue.TRANSFORMER), SourceSpec(catalogue.FAULTY_PORT))


def _fill_side(side: str, given: SourceSpec) -> None:
    st.session_state[side] = given.location
    uploading.put(side, given.upload)


def _fill_stored(request: CompareRequest) -> None:
    _fill_side("reference", request.subject)
    _fill_side("candidate", request.candidate)
    fields = {"computed_in": request.computed_in, "treat_as": request.treat_as, "renames": request.renames}
    st.session_state.update(fields, compared=_KINDS[0], untyped=request.subject.npy_format or None)


def _fill_running(request: DiffRequest) -> None:
    model_fields.fill("diff", request.subject, request.inputs)
    _fill_side("candidate", request.candidate or SourceSpec())
    fields = {"diff:format": request.format, "diff:itself": request.itself, "renames": request.renames}
    st.session_state.update(fields, compared=_KINDS[1 if request.candidate else 2])


def _side(side: str, untyped: str) -> SourceSpec:
    upload = uploading.upload_field(side, f"The {side}", several=True, folders=True)
    typed = "Or a path or a Hugging Face id" if this_tab().service.access.local_paths else "Or a Hugging Face id"
    place = st.text_input(typed, disabled=upload is not None, **kept(side, ""))
    return SourceSpec("" if upload else typed_place(place), upload, untyped)


def _renames_field() -> str:
    label = "Renames: OLD=NEW on each line"
    return str(st.text_area(label, placeholder="h.=layers.", height=68, **kept("renames", ""))).strip()


def compare_form() -> CompareRequest | DiffRequest | None:
    stored, running = Form(CompareRequest, Slot.SOURCE), Form(DiffRequest, Slot.SOURCE)
    if news := stored.news():
        _fill_stored(news)
    if asked := running.news():
        _fill_running(asked)
    prepare_for("port", {"compared": _KINDS[1], "diff:kind": model_fields.TYPED})
    with st.container(horizontal=True, vertical_alignment="bottom"):
        kind = st.segmented_control("Compare", _KINDS, required=True, **kept("compared", _KINDS[0]))
        if kind == _KINDS[0]:
            stored.example_button("Compare the example", lambda: _fill_stored(_STORED_EXAMPLE))
        elif kind == _KINDS[1]:
            running.example_button("Compare the example", lambda: _fill_running(_RUNNING_EXAMPLE))
    return _stored_form(stored) if kind == _KINDS[0] else _running_form(running, has_candidate=kind == _KINDS[1])


def _stored_form(form: Form[CompareRequest]) -> CompareRequest | None:
    sides = []
    for column, side in zip(st.columns(2, gap="large"), _SIDES, strict=True):
        with column:
            sides.append(_side(side, open_form.untyped()))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        computed_in, treat_as = (
            st.selectbox(label, list(options), index=None, placeholder=hint, width=220, **kept(key, None))
            for label, options, hint, key in (
                ("Candidate computed in", FORMATS, "What it is stored in", "computed_in"),
                ("Treat the tensors as", TREATMENTS, "What their names say", "treat_as"),
            )
        )
        renames = _renames_field()
    with st.container(horizontal=True, vertical_alignment="center"):
        request = form.send_button("Compare", CompareRequest(sides[0], sides[1], computed_in, treat_as, renames))
        with st.popover("Dump a model's outputs", type="tertiary"):
            st.code(DUMPING)
    return request


def _running_form(form: Form[DiffRequest], has_candidate: bool) -> DiffRequest | None:
    subject, inputs = model_fields.model_fields("diff", [catalogue.TRANSFORMER], apart=True, title="The reference")
    candidate, itself, renames = None, None, ""
    if has_candidate:
        left, right = st.columns(2, gap="large")
        with left:
            candidate = _side("candidate", "")
        with right:
            renames = _renames_field()
            st.caption(
                "The candidate is a model, an .onnx file, or a quantised checkpoint or GGUF file of the reference."
            )
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if not has_candidate:
            options = kept("diff:itself", next(iter(WAYS)))
            itself = st.selectbox(
                "Against itself",
                list(WAYS),
                None,
                WAYS.__getitem__,
                placeholder="Only in another format",
                width=320,
                **options,
            )
        format = st.selectbox(
            "Candidate runs in", MODEL_FORMATS, None, placeholder="fp32", width=180, **kept("diff:format", None)
        )
        return form.send_button("Run both", DiffRequest(subject, candidate, inputs, format, renames, itself))
