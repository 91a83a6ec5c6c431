"""Moves uploads out of memory into a temporary folder, which lasts as long as something refers to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import TypeVar

import streamlit as st
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.runtime.uploaded_file_manager import UploadedFile

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress

Result = TypeVar("Result")


@contextmanager
def scratch_folder() -> Iterator[TemporaryDirectory[str]]:
    """Removed at once if the work fails."""
    scratch = TemporaryDirectory(prefix="numstab-")
    try:
        yield scratch
    except BaseException:
        scratch.cleanup()
        raise


def store_uploads(uploads: Sequence[UploadedFile], folder: Path, progress: Progress) -> list[Path]:
    """Write uploads under their own names, and files of the same name into numbered folders."""
    names = [PureWindowsPath(upload.name.replace("\0", "")).name.strip().rstrip(". ") or "upload" for upload in uploads]
    paths = []
    for index, (name, upload) in enumerate(zip(names, uploads, strict=True)):
        progress(index / len(uploads), f"Storing {name}")
        paths.append(path := folder / (str(index + 1) if names.count(name) > 1 else "") / name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(upload.getvalue())
        except OSError as error:
            raise NumstabError(f"{name} could not be stored in the temporary folder: {error.strerror}.") from error
    return paths


def uploader_key(name: str) -> str:
    """It changes when uploads are taken, which empties the uploader."""
    return f"{name}_{st.session_state.get('uploads_taken', 0)}"


def taking(uploads: Sequence[UploadedFile], done: Callable[[Result], None]) -> Callable[[Result], None]:
    """A job's `done` that also lets go of its uploads. After an error they stay, and wait for what was missing."""

    def finish(result: Result) -> None:
        done(result)
        st.session_state["uploads_taken"] = st.session_state.get("uploads_taken", 0) + 1
        # Streamlit would keep the bytes in memory until the session ends.
        if (context := get_script_run_ctx()) and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
            for upload in uploads:
                context.uploaded_file_mgr.remove_file(context.session_id, upload.file_id)

    return finish
