"""Opens an upload, a path, a hub id or the example, as a background job."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.base.serving import SOURCE_VARIABLE
from numstab_core.examples import weights
from numstab_core.examples.history import example_history
from numstab_core.files.sources import companions
from numstab_core.files.sources.checkpoint import Source, as_place, locate, open_layout, open_source, place_label
from numstab_core.files.sources.grouping import model_folder
from numstab_core.files.tensor import ReadOptions
from numstab_core.loading import is_loadable, open_files
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled_formats import parse_formats, parse_targets
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import RunKind
from numstab_core.tensors.scan import scan_source, with_formats
from numstab_core.ui.state import jobs, session
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.following import Follower
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import scratch_folder, store_uploads, taking, uploader_key

EXAMPLE, COMMAND_LINE, UPLOADED = "example:transformer", "command-line:", "uploaded:"
TRAINING_EXAMPLE, HISTORY_EXAMPLE = "example:training", "example:history"


def _scanned(source: Source, progress: Progress) -> Opened:
    """Every plain format is scanned at once, so that choosing among them later needs no second read."""
    return Opened(scan_source(source, tuple(FORMATS.values()), Thresholds(), progress=progress), source)


def scan_more(opened: Opened, formats: Iterable[str], activity: str = "Scanning") -> bool:
    """Scaled formats take longer, and are scanned when they are first chosen. Returns whether that has begun."""
    missing = tuple(name for name in formats if name not in opened.run.verdicts)
    if not opened.source or not missing:
        return False
    work = partial(with_formats, opened.run, opened.source, parse_targets(missing))
    return jobs.start_once((opened.identity, missing), activity, work, partial(setattr, opened, "run"))


def untyped_choice() -> ReadOptions:
    chosen = st.session_state.get("untyped")
    return ReadOptions(parse_formats(chosen) if chosen else ())


def read_place(place: Path | str, options: ReadOptions, access: Access | None) -> tuple[Source, Path]:
    """What is at a path or a hub id, and where that is on disk."""
    (path,), found = locate([place], options.progress)
    if access and path is place:
        on_disk = [part for part in found.parts if not part.owner]
        access.check_all(file for part in on_disk for file in part.files)
        for home in {home for part in on_disk if (home := companions.home_of(part))}:
            access.check_all(home.sort_out()[0])  # a conversion copies these
    return open_layout(place_label(place), found, options), path


def _open_place(place: Path | str, options: ReadOptions, access: Access | None) -> Opened:
    if isinstance(place, Path) and is_loadable(place):
        run = (follower := Follower(place, access)).read()
        return Opened(run, follows=follower.grown if run.kind == RunKind.TRAINING else None)
    source, path = read_place(place, options, access)
    folder = model_folder(path)
    model = None if folder is None else str(place if folder == path else folder)
    return replace(_scanned(source, options.progress), model=model)


def open_address(address: str) -> None:
    """Open what was typed, or what `?source=` says."""
    access, untyped = Access(), untyped_choice()

    def work(progress: Progress) -> list[Opened]:
        options = replace(untyped, progress=progress)
        if address.startswith(session.TOKEN_PREFIX):
            raise NumstabError("This link is to an upload or a result that has since been closed. Open it again.")
        if address == EXAMPLE:
            opened = _scanned(replace(open_source(weights.example_weights(), options), label=weights.LABEL), progress)
        elif address == TRAINING_EXAMPLE:
            from numstab_core.examples.training_run import example_run  # it loads torch

            opened = Opened(example_run(progress))
        elif address == HISTORY_EXAMPLE:
            opened = Opened(example_history())
        elif address == COMMAND_LINE:  # named by whoever started the server, so it needs no permission
            opened = _open_place(as_place(os.environ.get(SOURCE_VARIABLE, "")), options, None)
        else:
            opened = _open_place(access.resolve(address), options, access)
        return [replace(opened, address=address, model=EXAMPLE if address == EXAMPLE else opened.model)]

    jobs.start("Opening", work, session.add)


def typed_place(text: str) -> str:
    return text.strip().strip("\"'")  # "Copy as path" adds quotes


def open_typed(text: str) -> None:
    if address := typed_place(text):
        open_address(address)


def open_uploads(uploads: Sequence[UploadedFile]) -> None:
    untyped = untyped_choice()

    def work(progress: Progress) -> list[Opened]:
        with scratch_folder() as scratch:
            paths = store_uploads(uploads, Path(scratch.name), progress)
            runs, sources = open_files(paths, replace(untyped, progress=progress))
            opened = [*map(Opened, runs), *(_scanned(source, progress) for source in sources)]
        runnable = len(opened) == 1 and Path(scratch.name, "config.json") in paths
        return [replace(item, scratch=scratch, model=UPLOADED if runnable else None) for item in opened]

    if uploads:
        jobs.start("Storing the upload", work, taking(uploads, session.add))


def example_button(address: str = EXAMPLE) -> None:
    st.button("Open the example", icon=":material/science:", on_click=open_address, args=(address,), key="example")


def open_form(example_address: str = EXAMPLE) -> None:
    key, local = uploader_key("uploads"), Access().local_paths
    upload, typed = st.columns(2, gap="large")
    upload.file_uploader(
        "Upload files",
        accept_multiple_files=True,
        key=key,
        on_change=lambda: open_uploads(st.session_state[key]),
        help="safetensors, torch, GGUF, ONNX, HDF5, Keras, Flax, NumPy, CSV, Polygraphy outputs, a zip of dumps, "
        ".numstab files or trainer_state.json. "
        "Choose together a checkpoint's shards, a run's checkpoints, or a model's config, tokenizer and weights.",
    )
    with typed.form("open", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        label = "Or a path, a folder or a Hugging Face id" if local else "Or a Hugging Face id"
        st.text_input(label, placeholder="distilbert/distilgpt2", key="typed")
        st.form_submit_button("Open", type="primary", on_click=lambda: open_typed(st.session_state["typed"]))
    with typed.container(horizontal=True):
        example_button(example_address)
        with st.popover("NumPy types", type="tertiary"):
            st.selectbox(
                "`np.save` does not record bf16 or fp8. Read such files as",
                [name for name, format in FORMATS.items() if format.bits < 32],
                index=None,
                placeholder="bf16, or fp8_e4m3",
                key="untyped",
                persist_state="session",
            )
