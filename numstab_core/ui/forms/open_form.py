"""The form that opens an upload, a path, a hub id or an example, and what is said of how it was opened."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.examples import catalogue
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.showing.kinds import headline
from numstab_core.service.requests import OpenRequest, SourceSpec, Upload
from numstab_core.service.viewing import View
from numstab_core.ui.forms import uploading
from numstab_core.ui.forms.form import example_button, typed_location
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_FIELD = "open"
_MOST_LISTED = 12


def npy_format() -> str:
    """The format that the user chose for NumPy files that do not record theirs, if any."""
    return st.session_state.get("untyped") or ""


def _open_upload(upload: Upload) -> None:
    this_tab().ask(OpenRequest(SourceSpec(upload=upload, npy_format=npy_format())))


def _open_typed() -> None:
    location = typed_location(st.session_state["typed"])
    if location:
        this_tab().ask(OpenRequest(SourceSpec(location, npy_format=npy_format())))


def open_form(example: str = catalogue.TRANSFORMER) -> None:
    """Draw the form. Uploaded files open as soon as they have arrived, without a button."""
    tab = this_tab()
    left, right = st.columns(2, gap="large")
    with left:
        uploading.upload_field(
            _FIELD,
            "Upload files",
            several=True,
            folders=True,
            on_arrival=_open_upload,
            help="safetensors, torch, GGUF, ONNX, HDF5, Keras, Flax, NumPy, CSV, Polygraphy outputs, a zip of dumps, "
            ".numstab files or trainer_state.json. "
            "Choose together a checkpoint's shards, a run's checkpoints, or a model's config, tokenizer and weights.",
        )
    with right.form("open", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        allows_paths = tab.service.access.allows_local_paths
        label = "Or a path, a folder or a Hugging Face id" if allows_paths else "Or a Hugging Face id"
        st.text_input(label, placeholder="distilbert/distilgpt2", key="typed")
        st.form_submit_button("Open", type="primary", on_click=_open_typed)
    with right.container(horizontal=True):
        example_button("Open the example", lambda: this_tab().ask(OpenRequest(SourceSpec(example))))
        with st.popover("bf16 or fp8 in .npy", type="tertiary"):
            st.selectbox(
                "`np.save` does not record bf16 or fp8. Read such files as",
                [name for name, format in FORMATS.items() if format.bits < 32],
                index=None,
                placeholder="bf16, or fp8_e4m3",
                **kept("untyped", None),
            )


def clear_used_files() -> None:
    """Empty the field once its files have been opened, or could not be. Those that wait for another file stay."""
    tab = this_tab()
    held = tab.field_files.get(_FIELD)
    if held and not held.missing_files and Slot.SOURCE not in tab.jobs:
        uploading.put(_FIELD, None)


def opened_as(view: View) -> None:
    """Say how several files were put together, and the verdict of each if they were not."""
    answer = view.answer
    request = answer.request
    several = len(answer.runs) > 1
    if not isinstance(request, OpenRequest) or not (answer.files.opened_as or several):
        return
    with st.container(border=several, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(plain(answer.files.opened_as or f"{len(answer.runs):,} results were opened."), width="content")
            if answer.files.joinable:
                joined = with_fields(request, subject=with_fields(request.subject, as_steps=True))
                st.button("Join them as the steps of one run", on_click=this_tab().ask, args=(joined,), size="small")
        if several:
            for name in list(answer.runs)[:_MOST_LISTED]:
                st.markdown(f"{code(name)} {plain(headline(view.with_variant(name).run))}")
            st.caption("The worst come first. The sidebar chooses the one that the pages show, and none is run.")


def unsuitable(view: View | None, lacks: str) -> None:
    """Say why a page cannot draw what is open. `lacks` is the end of that sentence."""
    if view:
        st.info(f"{code(view.run.source)} is open, and {lacks}", icon=":material/info:")
