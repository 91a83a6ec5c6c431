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
from numstab_core.ui.forms.form import Form, example_button
from numstab_core.ui.forms.gradients import settings_fields
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_MOST_INPUTS = 8
_MOST_CHOICES = 5000
# Where an input or a gradient comes from, as the select boxes name it.
_RANDOM = "random"
_TYPED = "typed"
_UPLOADED = "uploaded"
_FROM_OPEN_FILE = "from the open file"
_AUTOGRAD = "autograd's"
# The names of two upload fields.
_INPUT_FILES = "gradient inputs"
_UPSTREAM = "upstream gradient"
# A name that is neither called, nor an attribute, nor an option, nor part of a number or a string.
_NAME = re.compile(r"""(?<![\w.'"])(?!(?:pi|inf|True|False|None|torch|F|np|math)\b)[^\W\d]\w*\b(?!\s*(?:\(|=[^=]))""")


def gradient_form(view: View | None) -> GradcheckRequest | None:
    """Draw the form, with a row for each input that the expression names. Returns the request that it holds."""
    form = Form(GradcheckRequest, Slot.GRADIENT)
    to_fill = form.request_to_fill()
    if to_fill:
        _fill(to_fill.expression, to_fill.inputs, to_fill.gradients, to_fill.upstream)
        settings_fields.fill(to_fill.settings)
    with st.container(horizontal=True):
        st.selectbox("Start from", list(PRESETS), key="preset", on_change=_use_preset, bind="query-params", width=320)
        if "expression" not in st.session_state:
            _use_preset()
        expression = st.text_input("Expression", max_chars=1000, **kept("expression", ""))
    input_rows = st.container()
    left, right = st.columns(2, gap="large")
    with left:
        files = uploading.upload_field(
            _INPUT_FILES,
            "Upload inputs",
            several=True,
            collects=True,
            on_arrival=_match_arrays_to_inputs,
            help="They are matched by name: x.npy, or the array x of an .npz, is the input x.",
        )
        arrays = _array_names(files)
    names = _input_names(expression)
    inputs = {}
    for seed, name in enumerate(names):
        with input_rows.container(horizontal=True):
            inputs[name] = _input_fields(name, seed, files, arrays, view)
    gradients = {}
    for name in names:
        with right.container(horizontal=True):
            gradient = _gradient_fields(name)
        if gradient:
            gradients[name] = gradient
    used_arrays = {tensor.name for tensor in inputs.values() if isinstance(tensor, UploadedTensor)}
    unused_arrays = [array for array in arrays if array not in used_arrays]
    if unused_arrays:
        left.caption(f"No input uses {', '.join(map(code, unused_arrays[:_MOST_INPUTS]))}.")
    upstream = None
    if any(isinstance(gradient, UploadedTensor) for gradient in gradients.values()):
        with left:
            upstream = uploading.upload_field(_UPSTREAM, "The upstream gradient of the dump, if it is not all ones")
    settings = settings_fields.settings_fields()
    request = None
    if settings:
        request = GradcheckRequest(
            expression=expression, inputs=inputs, gradients=gradients, upstream=upstream, settings=settings
        )

    def check_example() -> None:
        """The fields are filled in, since they are the lesson."""
        _use_example()
        form.press()

    with st.container(horizontal=True):
        form.send_button("Check the gradient", request)
        example_button("Check the example", check_example)
    return request


def _input_names(expression: str) -> list[str]:
    return list(dict.fromkeys(_NAME.findall(expression)))[:_MOST_INPUTS]


def _set_fields(name: str, **fields: object) -> None:
    """Set the widgets in the rows of one input."""
    st.session_state.update({f"input:{name}:{field}": value for field, value in fields.items()})


def _fill(
    expression: str,
    inputs: Mapping[str, TensorInput],
    gradients: Mapping[str, TypedTensor | UploadedTensor],
    upstream: Upload | None,
) -> None:
    """Set all the fields but the settings, so that nothing of the check before stays."""
    st.session_state["expression"] = expression
    for field in list(this_tab().field_files):
        if field == _INPUT_FILES or field.startswith("input:"):
            uploading.put(field, None)
    uploading.put(_UPSTREAM, upstream)
    for name, tensor in inputs.items():
        _set_fields(name, whose=_AUTOGRAD, gradient="")
        match tensor:
            case RandomTensor():
                _set_fields(
                    name,
                    kind=_RANDOM,
                    shape=tensor.shape,
                    distribution=tensor.distribution,
                    scale=tensor.scale,
                    seed=tensor.seed,
                )
            case TypedTensor():
                _set_fields(name, kind=_TYPED, typed=tensor.text)
            case UploadedTensor():
                uploading.put(_INPUT_FILES, tensor.upload)
                _set_fields(name, kind=_UPLOADED, array=tensor.name or None)
            case CheckpointTensor():
                _set_fields(name, kind=_FROM_OPEN_FILE, tensor=tensor.name or None)
    for name, gradient in gradients.items():
        if isinstance(gradient, TypedTensor):
            _set_fields(name, whose=_TYPED, gradient=gradient.text)
        else:
            uploading.put(f"input:{name}:dump", gradient.upload)
            _set_fields(name, whose=_UPLOADED, dumped=gradient.name or None)


def _use_preset() -> None:
    preset = PRESETS[st.session_state["preset"]]
    inputs: dict[str, TensorInput] = {
        name: TypedTensor(values) if isinstance(values, str) else RandomTensor(**vars(values), seed=seed)
        for seed, (name, values) in enumerate(preset.inputs.items())
    }
    gradients = {name: TypedTensor(text) for name, text in preset.gradients.items()}
    _fill(preset.expression, inputs, gradients, upstream=None)


def _use_example() -> None:
    st.session_state["preset"] = EXAMPLE_BUG
    _use_preset()


@st.cache_data(max_entries=64, show_spinner=False)
def _cached_array_names(folder: str, _upload: Upload) -> list[str]:
    return this_tab().service.call(array_names, _upload)[:_MOST_CHOICES]


def _array_names(upload: Upload | None) -> list[str]:
    """The names of the arrays in an upload. If it cannot be read, this says why and returns none."""
    if upload is None:
        return []
    try:
        return _cached_array_names(upload.folder, upload)
    except NumstabError as error:
        st.error(plain(error))
        return []


def _match_arrays_to_inputs(upload: Upload) -> None:
    """Give each input the uploaded array of its name, which for a file of one array is the file's."""
    try:
        arrays = _cached_array_names(upload.folder, upload)
    except NumstabError:
        uploading.put(_INPUT_FILES, None)  # else it would spoil every file that is added to it
        raise
    for name in _input_names(st.session_state.get("expression", "")):
        matches = [array for array in arrays if PurePosixPath(array).name == name]
        if matches:
            _set_fields(name, kind=_UPLOADED, array=matches[0] if len(matches) == 1 else None)


def _choose_name(label: str, key: str, names: list[str], usual: str | None, hint: str) -> str:
    """Draw a choice among the names of arrays or tensors. Returns "" until one is chosen."""
    chosen = st.session_state.get(key)
    if chosen and not names:  # its file has gone, and the request stands
        names = [chosen]
    if chosen not in names:
        st.session_state[key] = usual if usual in names else None
    return st.selectbox(label, names, index=None, placeholder=hint, **kept(key, None)) or ""


def _input_fields(name: str, seed: int, files: Upload | None, arrays: list[str], view: View | None) -> TensorInput:
    """Draw the row that says where one input's values come from."""
    key = f"input:{name}"
    kinds = [_RANDOM, _TYPED, _UPLOADED, _FROM_OPEN_FILE]
    kind = st.selectbox(f"Input {code(name)}", kinds, width=170, **kept(f"{key}:kind", _RANDOM))
    if kind == _RANDOM:
        return RandomTensor(
            shape=st.text_input("Shape", **kept(f"{key}:shape", "8, 16")),
            distribution=st.selectbox("Distribution", DISTRIBUTIONS, **kept(f"{key}:distribution", DISTRIBUTIONS[0])),
            scale=st.number_input("Scale", min_value=0.0, format="%g", **kept(f"{key}:scale", 1.0)),
            seed=st.number_input("Seed", min_value=0, **kept(f"{key}:seed", seed)),
        )
    if kind == _TYPED:
        return TypedTensor(st.text_area("Numbers, a line for each row", height=68, **kept(f"{key}:typed", "")))
    if kind == _UPLOADED:
        array = _choose_name("Array", f"{key}:array", arrays, usual=name, hint=f"Upload {name}.npy below, or choose")
        return UploadedTensor(files, array)
    if view is None or not view.has_tensors or not isinstance(view.answer.request, OpenRequest):
        _choose_name("Tensor", f"{key}:tensor", [], usual=None, hint="Open a checkpoint on the home page")
        return CheckpointTensor(None)
    tensors = at_step(view.run.table)["name"].unique()[:_MOST_CHOICES].tolist()
    tensor = _choose_name("Tensor", f"{key}:tensor", tensors, usual=name, hint="Choose one")
    return CheckpointTensor(view.answer.request.subject, view.variant, tensor)


def _gradient_fields(name: str) -> TypedTensor | UploadedTensor | None:
    """Draw the row that says whose gradient of one input is checked. None stands for autograd's."""
    key = f"input:{name}"
    sources = [_AUTOGRAD, _TYPED, _UPLOADED]
    whose = st.selectbox(f"Gradient of {code(name)}", sources, width=170, **kept(f"{key}:whose", _AUTOGRAD))
    if whose == _TYPED:
        hint = "It may use the inputs, `out` for the output, and `upstream` for the output's gradient."
        expression = st.text_input(f"Expression for {code(name)}", help=hint, **kept(f"{key}:gradient", ""))
        return TypedTensor(expression.strip())
    if whose == _UPLOADED:
        dump = uploading.upload_field(f"{key}:dump", f"A dump of the gradient of {code(name)}")
        arrays = _array_names(dump)
        has_lost_its_file = dump and not arrays and st.session_state.get(f"{key}:dumped")
        if len(arrays) > 1 or has_lost_its_file:
            # An array called x is as likely the input as its gradient.
            array = _choose_name("Array", f"{key}:dumped", arrays, usual=f"{name}.grad", hint="Choose one")
            return UploadedTensor(dump, array)
        return UploadedTensor(dump)
    return None
