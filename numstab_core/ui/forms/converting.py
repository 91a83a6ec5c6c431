"""Hands over a mix: as a converted checkpoint to download, or as a command."""

import json
import shutil
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import Source
from numstab_core.tensors.convert import convert_source
from numstab_core.tensors.converting.format_patterns import writable_patterns
from numstab_core.ui.state import jobs
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import scratch_folder
from numstab_core.ui.text import plain
from numstab_core.ui.views import widgets

_MOST_BYTES = 2 * 10**9  # a download passes through the server's memory


@dataclass(frozen=True)
class _Converted:
    file: Path
    notes: tuple[str, ...]
    scratch: TemporaryDirectory[str]  # goes when this does


def _converted(source: Source, mix: dict[str, str], progress: Progress) -> _Converted:
    """One file as it is, and a folder of several as a zip."""
    with scratch_folder() as scratch:
        folder = Path(scratch.name, "converted")
        notes = convert_source(source, folder, mix, progress).notes
        first, *others = folder.rglob("*")
        if others:
            progress(1, "Packing")
            with zipfile.ZipFile(first := folder.with_suffix(".zip"), "w") as archive:
                for path in folder.rglob("*"):
                    archive.write(path, path.relative_to(folder))
            shutil.rmtree(folder)
        return _Converted(first, notes, scratch)


def take_away(opened: Opened, mix: dict[str, str], size: int) -> None:
    state, key, source = st.session_state, (opened.identity, mix), opened.source
    try:
        writable_patterns({name: name for name in mix.values()})
    except NumstabError as error:
        st.info(plain(error))
        return
    ready: _Converted | None = state["converted"][1] if state.get("converted", (None,))[0] == key else None
    with st.container(horizontal=True):
        if ready:
            label = f"Download {ready.file.name}, {size_text(ready.file.stat().st_size)}"
            widgets.download(plain(label), lambda: ready.file.read_bytes(), ready.file.name, "application/octet-stream")
        elif source and size <= _MOST_BYTES:
            work, done = partial(_converted, source, mix), lambda found: state.update(converted=(key, found))
            st.button("Convert to safetensors", type="primary", on_click=jobs.start, args=("Converting", work, done))
        widgets.download("mix.json", lambda: json.dumps(mix, indent=1), "mix.json", "application/json")
    for note in ready.notes if ready else ():
        st.caption(plain(note))
    st.caption(f"The page converts up to {size_text(_MOST_BYTES)}. With mix.json, this does the same at any size:")
    st.code("numstab convert SOURCE converted --format keep --mix mix.json", language="sh")
