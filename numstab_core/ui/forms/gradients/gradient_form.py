"""The form of the gradient check. Each input and each gradient has one source, which is chosen in plain view."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import streamlit as st

from numstab_core.analyses.gradcheck.gradient_settings import DISTRIBUTIONS
from numstab_core.base.errors import NumstabError
from numstab_core.examples.gradient_presets import EXAMPLE_BUG, PRESETS
from numstab_core.results.table import at_step
from numstab_core.service.requests import (
    CheckpointTensor,
    GradcheckRequest,
    OpenRequest,
    RandomTensor,
    TensorInput,
    TypedTensor,
    Upload,
    UploadedTensor,
)
from numstab_core.service.viewing import View
from numstab_core.service.working.checkpoints import array_names
from numstab_core.ui.forms import uploading
from numstab_core.ui.forms.form import Form
from numstab_core.ui.forms.gradients import settings_fields
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_MOST_INPUTS, _MOST_CHOICES = 8, 5000
_KINDS = {
    RandomTensor: "random",
    TypedTensor: "typed",
    UploadedTensor: "uploaded",
    CheckpointTensor: "from the open file",
}
_AUTOGRAD = "autograd's"
_INPUT_FILES, _UPSTREAM = "gradient inputs", "upstream gradient"
# A name that is neither called, nor an attribute, nor an option, nor part of a number or a string.
_NAME = re.compile(r"""(?<![\w.'"])(?!(?:pi|inf|True|False|None|torch|F|np|math)\b)[^\W\d]\w*\b(?!\s*(?:\(|=[^=]))""")


def _names_in(expression: str) -> list[str]:
    return list(dict.fromkeys(_NAME.findall(expression)))[:_MOST_INPUTS]


def _set(name: str, **fields: object) -> None:
    st.session_state.update({f"input:{name}:{field}": value for field, value in fields.items()})


def _fill(
    expression: str,
    inputs: Mapping[str, TensorInput],
    gradients: Mapping[str, TypedTensor | UploadedTensor],
    upstream: Upload | None,
) -> None:
    """Nothing of the check before it stays."""
    st.session_state["expression"] = expression
    for box in [box for box in this_tab().boxes if box == _INPUT_FILES or box.startswith("input:")]:
        uploading.put(box, None)
    uploading.put(_UPSTREAM, upstream)
    for name, given in inputs.items():
        _set(name, kind=_KINDS[type(given)], whose=_AUTOGRAD, gradient="")
        if isinstance(given, RandomTensor):
            _set(name, shape=given.shape, distribution=given.distribution, scale=given.scale, seed=given.seed)
        elif isinstance(given, TypedTensor):
            _set(name, typed=given.text)
        elif isinstance(given, UploadedTensor):
            uploading.put(_INPUT_FILES, given.upload)
            _set(name, array=given.name or None)
        else:
            _set(name, tensor=given.name or None)
    for name, gradient in gradients.items():
        _set(name, whose=_KINDS[type(gradient)])
        if isinstance(gradient, TypedTensor):
            _set(name, gradient=gradient.text)
        else:
            uploading.put(f"input:{name}:dump", gradient.upload)
            _set(name, dumped=gradient.name or None)


def _use_preset() -> None:
    preset = PRESETS[st.session_state["preset"]]
    inputs: dict[str, TensorInput] = {
        name: TypedTensor(given) if isinstance(given, str) else RandomTensor(**vars(given), seed=seed)
        for seed, (name, given) in enumerate(preset.inputs.items())
    }
    _fill(preset.expression, inputs, {name: TypedTensor(text) for name, text in preset.gradients.items()}, None)


def _use_example() -> None:
    st.session_state["preset"] = EXAMPLE_BUG
    _use_preset()


@st.cache_data(max_entries=64, show_spinner=False)
def _cached_names(folder: str, _upload: Upload) -> list[str]:
    return this_tab().service.call(array_names, _upload)[:_MOST_CHOICES]


def _arrays(upload: Upload | None) -> list[str]:
    try:
        return _cached_names(upload.folder, upload) if upload else []
    except NumstabError as error:
        st.error(plain(error))
        return []


def _match_by_name(upload: Upload) -> None:
    """An input takes the array of its name, which for a file of one array is the file's."""
    try:
        arrays = _cached_names(upload.folder, upload)
    except NumstabError:
        uploading.put(_INPUT_FILES, None)  # else it would spoil every file that is added to it
        raise
    for name in _names_in(st.session_state.get("expression", "")):
        if found := [array for array in arrays if PurePosixPath(array).name == name]:
            _set(name, kind=_KINDS[UploadedTensor], array=found[0] if len(found) == 1 else None)


def _choose(label: str, key: str, choices: list[str], usual: str | None, hint: str) -> str:
    choices = choices or list(filter(None, [st.session_state.get(key)]))  # its file has gone, and the request stands
    if st.session_state.get(key) not in choices:
        st.session_state[key] = usual if usual in choices else None
    return st.selectbox(label, choices, index=None, placeholder=hint, **kept(key, None)) or ""


def _input(name: str, seed: int, files: Upload | None, arrays: list[str], view: View | None) -> TensorInput:
    key = f"input:{name}"
    kind = st.selectbox(
        f"Input {code(name)}", list(_KINDS.values()), width=170, **kept(f"{key}:kind", _KINDS[RandomTensor])
    )
    if kind == _KINDS[RandomTensor]:
        return RandomTensor(
            st.text_input("Shape", **kept(f"{key}:shape", "8, 16")),
            st.selectbox("Distribution", DISTRIBUTIONS, **kept(f"{key}:distribution", DISTRIBUTIONS[0])),
            st.number_input("Scale", 0.0, format="%g", **kept(f"{key}:scale", 1.0)),
            st.number_input("Seed", 0, **kept(f"{key}:seed", seed)),
        )
    if kind == _KINDS[TypedTensor]:
        return TypedTensor(st.text_area("Numbers, a line for each row", height=68, **kept(f"{key}:typed", "")))
    if kind == _KINDS[UploadedTensor]:
        return UploadedTensor(
            files, _choose("Array", f"{key}:array", arrays, name, f"Upload {name}.npy below, or choose")
        )
    if view is None or not view.has_tensors or not isinstance(request := view.answer.request, OpenRequest):
        _choose("Tensor", f"{key}:tensor", [], None, "Open a checkpoint on the home page")
        return CheckpointTensor(None)
    tensors = at_step(view.run.table)["name"].unique()[:_MOST_CHOICES].tolist()
    return CheckpointTensor(
        request.subject, view.variant, _choose("Tensor", f"{key}:tensor", tensors, name, "Choose one")
    )


def _gradient(name: str) -> TypedTensor | UploadedTensor | None:
    key, sources = f"input:{name}", [_AUTOGRAD, _KINDS[TypedTensor], _KINDS[UploadedTensor]]
    whose = st.selectbox(f"Gradient of {code(name)}", sources, width=170, **kept(f"{key}:whose", _AUTOGRAD))
    if whose == _KINDS[TypedTensor]:
        hint = "It may use the inputs, `out` for the output, and `upstream` for the output's gradient."
        return TypedTensor(
            st.text_input(f"Expression for {code(name)}", help=hint, **kept(f"{key}:gradient", "")).strip()
        )
    if whose == _KINDS[UploadedTensor]:
        dump = uploading.upload_field(f"{key}:dump", f"A dump of the gradient of {code(name)}")
        arrays = _arrays(dump)
        if len(arrays) > 1 or (dump and not arrays and st.session_state.get(f"{key}:dumped")):
            # An array called x is as likely the input as its gradient.
            return UploadedTensor(dump, _choose("Array", f"{key}:dumped", arrays, f"{name}.grad", "Choose one"))
        return UploadedTensor(dump)
    return None


def gradient_form(view: View | None) -> GradcheckRequest | None:
    form = Form(GradcheckRequest, Slot.GRADIENT)
    if news := form.news():
        _fill(news.expression, news.inputs, news.gradients, news.upstream)
        settings_fields.fill(news.settings)
    with st.container(horizontal=True):
        st.selectbox("Start from", list(PRESETS), key="preset", on_change=_use_preset, bind="query-params", width=320)
        if "expression" not in st.session_state:
            _use_preset()
        expression = st.text_input("Expression", max_chars=1000, **kept("expression", ""))
    rows = st.container()
    left, right = st.columns(2, gap="large")
    with left:
        label, hint = "Upload inputs", "They are matched by name: x.npy, or the array x of an .npz, is the input x."
        files = uploading.upload_field(_INPUT_FILES, label, several=True, collects=True, then=_match_by_name, help=hint)
        arrays = _arrays(files)
    inputs, gradients = {}, {}
    for seed, name in enumerate(names := _names_in(expression)):
        with rows.container(horizontal=True):
            inputs[name] = _input(name, seed, files, arrays, view)
    for name in names:
        with right.container(horizontal=True):
            if gradient := _gradient(name):
                gradients[name] = gradient
    used = {given.name for given in inputs.values() if isinstance(given, UploadedTensor)}
    if unused := [array for array in arrays if array not in used]:
        left.caption(f"No input uses {', '.join(map(code, unused[:_MOST_INPUTS]))}.")
    upstream = None
    if any(isinstance(gradient, UploadedTensor) for gradient in gradients.values()):
        with left:
            upstream = uploading.upload_field(_UPSTREAM, "The upstream gradient of the dump, if it is not all ones")
    settings = settings_fields.settings_fields()
    request = GradcheckRequest(expression, inputs, gradients, upstream, settings) if settings else None
    with st.container(horizontal=True):
        form.send_button("Check the gradient", request)
        form.example_button("Check the example", _use_example)
    return request
