"""Opens an upload, a path, a hub id or the example, as a background job."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import streamlit as st
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.runtime.uploaded_file_manager import UploadedFile

from numstab_core.files import layout
from numstab_core.files.checkpoint import Source, label_for, locate, open_layout, open_source, place_label
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.errors import NumstabError
from numstab_core.numerics.formats import FORMATS, parse_formats
from numstab_core.results import container
from numstab_core.results.progress import Progress
from numstab_core.results.run import load
from numstab_core.results.verdicts import Thresholds
from numstab_core.serving import SOURCE_VARIABLE
from numstab_core.tensors import example
from numstab_core.tensors.scan import scan_source
from numstab_core.ui import jobs, session
from numstab_core.ui.access import Access
from numstab_core.ui.session import Opened

EXAMPLE, COMMAND_LINE = "example:transformer", "command-line:"


def _scanned(source: Source, progress: Progress) -> Opened:
    """Every format is scanned at once, so that choosing among them later needs no second read."""
    return Opened(scan_source(source, tuple(FORMATS.values()), Thresholds(), progress=progress), source)


def _untyped() -> ReadOptions:
    chosen = st.session_state.get("untyped")
    return ReadOptions(parse_formats(chosen) if chosen else ())


def _open_path(path: Path, label: str, options: ReadOptions, check: Callable[[Path], None] | None) -> Opened:
    if path.name.lower().endswith(container.SUFFIX):
        return Opened(load(path))
    found = layout.find([path])
    for file in (file for part in found.parts for file in part.files):
        if check:
            check(file)
    return _scanned(open_layout(label, found, options), options.progress)


def open_address(address: str) -> None:
    """Open what was typed, or what `?source=` says."""
    access, untyped = Access(), _untyped()

    def work(progress: Progress) -> list[Opened]:
        options = replace(untyped, progress=progress)
        if address.startswith(session.TOKEN_PREFIX):
            raise NumstabError("This link is to an upload or a result that has since been closed. Open it again.")
        if address == EXAMPLE:
            opened = _scanned(replace(open_source(example.example_weights(), options), label=example.LABEL), progress)
        elif address == COMMAND_LINE:  # named by whoever started the server, so it needs no permission
            path = locate(text := os.environ.get(SOURCE_VARIABLE, ""), progress)
            opened = _open_path(path, place_label(text, path), options, None)
        else:
            path, confined = access.locate(address, progress)
            label = path.name if confined else place_label(address, path)
            opened = _open_path(path, label, options, access.check if confined else None)
        return [replace(opened, address=address)]

    jobs.start("Opening", work, session.add)


def open_typed(text: str) -> None:
    if address := text.strip().strip("\"'"):  # "Copy as path" adds quotes
        open_address(address)


def store_uploads(uploads: Sequence[UploadedFile], folder: Path, progress: Progress) -> list[Path]:
    """Write uploads under their own names, and files of the same name into numbered folders."""
    names = [PureWindowsPath(upload.name.replace("\0", "")).name.strip(". ") or "upload" for upload in uploads]
    paths = []
    for index, (name, upload) in enumerate(zip(names, uploads, strict=True)):
        progress(index / len(uploads), f"Storing {name}")
        paths.append(path := folder / (str(index + 1) if names.count(name) > 1 else "") / name)
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(upload.getvalue())
        except OSError as error:
            raise NumstabError(f"{name} could not be stored in the temporary folder: {error.strerror}.") from error
    return paths


def _open_files(paths: list[Path], options: ReadOptions) -> list[Opened]:
    """Shards, the steps of a run and loose arrays each open as one source; other files each as their own."""
    saved = [path for path in paths if path.name.lower().endswith(container.SUFFIX)]
    # A model folder's config and tokenizer often come along with its weights.
    rest = [path for path in paths if path not in saved and not layout.is_companion(path)]
    opened = [Opened(load(path)) for path in saved]
    if saved and not rest:
        return opened
    found = layout.find(rest or paths)
    together = found.parts[0].step is not None or all(part.label.lower().endswith(".npy") for part in found.parts)
    for parts in [found.parts] if together else [(part,) for part in found.parts]:
        label = label_for([part.files[0].name if together and len(parts) > 1 else part.label for part in parts])
        opened.append(_scanned(open_layout(label, replace(found, parts=parts), options), options.progress))
    return opened


def open_uploads(uploads: Sequence[UploadedFile]) -> None:
    untyped = _untyped()

    def work(progress: Progress) -> list[Opened]:
        scratch = tempfile.TemporaryDirectory(prefix="numstab-")
        try:
            opened = _open_files(
                store_uploads(uploads, Path(scratch.name), progress), replace(untyped, progress=progress)
            )
        except BaseException:
            scratch.cleanup()
            raise
        return [replace(item, scratch=scratch) for item in opened]

    def done(opened: list[Opened]) -> None:
        """Only now is the uploader emptied: after an error, its files wait for the missing one."""
        session.add(opened)
        st.session_state["uploads_taken"] = st.session_state.get("uploads_taken", 0) + 1
        # Streamlit would keep the bytes in memory until the session ends.
        if (context := get_script_run_ctx()) and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
            for upload in uploads:
                context.uploaded_file_mgr.remove_file(context.session_id, upload.file_id)

    if uploads:
        jobs.start("Storing the upload", work, done)


def example_button() -> None:
    st.button("Open the example", icon=":material/science:", on_click=open_address, args=(EXAMPLE,), key="example")


def open_form() -> None:
    key, local = f"uploads_{st.session_state.get('uploads_taken', 0)}", Access().local_paths
    upload, typed = st.columns(2, gap="large")
    upload.file_uploader(
        "Upload checkpoints",
        accept_multiple_files=True,
        key=key,
        on_change=lambda: open_uploads(st.session_state[key]),
        help="safetensors, torch (.pt, .pth, .bin, .ckpt), .npy, .npz, or saved .numstab results. "
        "Choose a checkpoint's shards, or the checkpoints of one run, together.",
    )
    with typed.form("open", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        label = "Or a path, a folder or a Hugging Face id" if local else "Or a Hugging Face id"
        st.text_input(label, placeholder="distilbert/distilgpt2", key="typed")
        st.form_submit_button("Open", type="primary", on_click=lambda: open_typed(st.session_state["typed"]))
    with typed.container(horizontal=True):
        example_button()
        with st.popover("NumPy types", type="tertiary"):
            st.selectbox(
                "`np.save` does not record bf16 or fp8. Read such files as",
                [name for name, format in FORMATS.items() if format.bits < 32],
                index=None,
                placeholder="bf16, or fp8_e4m3",
                key="untyped",
                persist_state="session",
            )
