"""The form of the gradient check, and its background job."""

import re
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.examples.gradient_presets import PRESETS, Random
from numstab_core.files.tensor import Tensor
from numstab_core.gradients import settings as stored
from numstab_core.gradients.settings import DISTRIBUTIONS
from numstab_core.ui.state import jobs
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import store_uploads
from numstab_core.ui.text import code, plain
from numstab_core.ui.views import widgets

_MOST_INPUTS, _MOST_CHOICES = 8, 5000
_KEPT: dict[str, Any] = {"persist_state": "session"}
# A name that is neither called, nor an attribute, nor an option, nor part of a number or a string.
_NAME = re.compile(r"""(?<![\w.'"])(?!(?:pi|inf|True|False|None|torch|F|np|math)\b)[^\W\d]\w*\b(?!\s*(?:\(|=[^=]))""")

Maker = Callable[[Any, Path, Progress], Any]  # given gradients.inputs and a scratch folder; it runs in the job


def _use_preset() -> None:
    state = st.session_state
    preset = PRESETS[state["preset"]]
    state["expression"] = preset.expression
    for seed, (name, given) in enumerate(preset.inputs.items()):
        state[f"{name}:gradient"] = preset.gradients.get(name, "")
        if isinstance(given, Random):
            fields = {"kind": "random", "seed": seed} | vars(given)
        else:
            fields = {"kind": "typed", "typed": given}
        state.update({f"{name}:{field}": value for field, value in fields.items()})


def _use_settings(settings: stored.GradientSettings) -> None:
    st.session_state.update({f"setting:{name}": value for name, value in vars(settings).items()})
    st.session_state["setting:elements"] = str(settings.elements)


def _load_settings() -> None:
    if upload := st.session_state["settings_file"]:
        try:
            _use_settings(stored.from_json(upload.getvalue(), upload.name))
        except NumstabError as error:
            jobs.fail(error)


def _settings() -> stored.GradientSettings | None:
    if "setting:step" not in st.session_state:
        _use_settings(stored.GradientSettings())
    with st.container(horizontal=True):
        numbers = {
            name: st.number_input(label, 0.0, 1.0, step=1e-6, format="%g", key=f"setting:{name}", **_KEPT)
            for name, label in (("step", "Step"), ("rtol", "Relative tolerance"), ("atol", "Absolute tolerance"))
        }
        elements = st.text_input("Elements, or all", key="setting:elements", **_KEPT).strip().lower().replace(",", "")
        method = st.selectbox("Differences", stored.METHODS, key="setting:method", **_KEPT)
        comparison = st.selectbox("Comparison", stored.COMPARISONS, key="setting:comparison", **_KEPT)
        seed = st.number_input("Seed", 0, key="setting:seed", **_KEPT)
    st.file_uploader("Load settings", key="settings_file", on_change=_load_settings)
    try:
        count = int(elements) if elements.isdecimal() and len(elements) < 18 else elements
        chosen = stored.GradientSettings(
            numbers["step"], numbers["rtol"], numbers["atol"], method, count, comparison, seed
        )
    except NumstabError as error:
        st.error(plain(error))
        return None
    widgets.download("Save settings", lambda: stored.to_json(chosen), "gradcheck.json", "application/json")
    return chosen


def _from_upload(upload: Any, label: str) -> Maker:
    return lambda inputs, folder, progress: inputs.file_tensor(store_uploads([upload], folder / label, progress)[0])


def _input(name: str, seed: int, tensors: dict[str, Tensor]) -> Maker:
    state = st.session_state
    for field, value in {"kind": "random", "shape": "8, 16", "scale": 1.0, "seed": seed}.items():
        state.setdefault(f"{name}:{field}", value)
    kinds = ["random", "typed", "from the open file"]
    kind = st.selectbox(f"Input {code(name)}", kinds, key=f"{name}:kind", width=170, **_KEPT)
    if kind == "typed":
        text = st.text_area("Numbers, a line for each row", key=f"{name}:typed", height=68, **_KEPT)
        return lambda inputs, *_: inputs.typed_tensor(text)
    if kind == "random":
        shape = st.text_input("Shape", key=f"{name}:shape", **_KEPT)
        distribution = st.selectbox("Distribution", DISTRIBUTIONS, key=f"{name}:distribution", **_KEPT)
        scale = st.number_input("Scale", 0.0, format="%g", key=f"{name}:scale", **_KEPT)
        own_seed = st.number_input("Seed", 0, key=f"{name}:seed", **_KEPT)
        return lambda inputs, *_: inputs.random_tensor(shape, distribution, scale, own_seed)
    choices = list(tensors)[:_MOST_CHOICES]
    chosen = st.selectbox("Tensor", choices, key=f"{name}:tensor", placeholder="Open a file on the home page", **_KEPT)

    def load(inputs: Any, *_: Any) -> Any:
        if chosen not in tensors:
            raise NumstabError("No tensor is chosen. Open a file on the home page first.")
        return inputs.loaded_tensor(tensors[chosen])

    return load


def _own_gradients(names: list[str]) -> tuple[dict[str, Maker], Maker | None]:
    st.caption("An expression may use the inputs, `out` for the output, and `upstream` for the output's gradient.")
    makers: dict[str, Maker] = {}
    for index, name in enumerate(names):
        left, right = st.columns(2)
        text = left.text_input(f"Gradient of {code(name)}", placeholder="Autograd's", key=f"{name}:gradient", **_KEPT)
        if upload := right.file_uploader("Or a dump of it", key=f"{name}:dump"):
            makers[name] = _from_upload(upload, str(index))
        elif text.strip():
            makers[name] = lambda *_, given=text: given
    upstream = st.file_uploader("The upstream gradient that a dump was made with, if not all ones", key="upstream")
    return makers, _from_upload(upstream, "upstream") if upstream else None


def gradient_form(opened: Opened | None) -> None:
    state = st.session_state
    with st.container(horizontal=True):
        st.selectbox("Start from", list(PRESETS), key="preset", on_change=_use_preset, bind="query-params", width=320)
        if "expression" not in state:
            _use_preset()
        expression = st.text_input("Expression", key="expression", max_chars=1000, **_KEPT)
    names = list(dict.fromkeys(_NAME.findall(expression)))[:_MOST_INPUTS]
    tensors = opened.source.checkpoints[-1].tensors if opened and opened.source else {}
    makers = {}
    for seed, name in enumerate(names):
        with st.container(horizontal=True):
            makers[name] = _input(name, seed, tensors)
    with st.expander("Your own gradient", expanded=any(state.get(f"{name}:gradient") for name in names)):
        gradients, upstream = _own_gradients(names)
    with st.expander("Settings"):
        settings = _settings()

    def work(progress: Progress) -> Any:
        from numstab_core.gradients import check, inputs  # they load torch

        def made(label: str, maker: Maker) -> Any:
            try:
                return maker(inputs, Path(scratch), progress)
            except NumstabError as error:
                raise NumstabError(f"{label}: {error}") from error

        with TemporaryDirectory(prefix="numstab-") as scratch:
            values = {name: made(f"Input {name}", maker) for name, maker in makers.items()}
            supplied = {name: made(f"Gradient of {name}", maker) for name, maker in gradients.items()}
            given = made("Upstream gradient", upstream) if upstream else None
        return check.check_gradients(expression, values, supplied, upstream=given, progress=progress, **vars(settings))

    if st.button("Check the gradient", type="primary", disabled=settings is None):
        state.pop("gradient_report", None)
        jobs.start("Checking", work, lambda report: state.update(gradient_report=(expression, report)))
        st.rerun()
