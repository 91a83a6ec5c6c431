"""The fields that turn Compare's one candidate into several, and that say where GGUF files run."""

import streamlit as st
from msgspec.structs import replace as with_fields

from numstab_core.backends.llama_cpp.library import HOW_TO_GET_IT, LLAMA_CPP, find_library
from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.variants import gguf_models
from numstab_core.service.requests import DiffRequest, SourceSpec, Upload
from numstab_core.service.working.gguf_listing import gguf_files_at
from numstab_core.ui.forms import uploading
from numstab_core.ui.forms.form import typed_location
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab

_FILES, _MORE, _RUNTIME = "candidate:files", "candidate:more", "candidate:runtime"


def fill(request: DiffRequest) -> None:
    """Put a request's candidates in the fields. Those that were uploaded together become one upload again."""
    first = request.candidate or SourceSpec()
    uploads = [spec.upload for spec in (first, *request.others) if spec.upload]
    upload = first.upload
    if upload and len(uploads) > 1:
        names = tuple(name for part in uploads for name in part.names)
        upload = with_fields(upload, names=names, label=f"{len(names)} files")
    uploading.put("candidate", upload)
    more = [spec.location for spec in request.others if spec.location]
    st.session_state.update({"candidate": first.location, _MORE: more, _RUNTIME: bool(request.runtime)})


def choose_among(given: SourceSpec) -> list[SourceSpec]:
    """Draw the choice among the GGUF files of what was given, and the field for further candidates."""
    candidates = _uploaded(given.upload) if given.upload else _located(given)
    more = st.multiselect(
        "More candidates",
        st.session_state.get(_MORE, []),
        accept_new_options=True,
        placeholder="Further paths or ids, to rank them",
        **kept(_MORE, []),
    )
    return [*candidates, *(SourceSpec(typed_location(location)) for location in more)]


def _uploaded(upload: Upload) -> list[SourceSpec]:
    """A candidate for each GGUF model, if the upload has several."""
    models = gguf_models(upload.names)
    if len(models) < 2:
        return [SourceSpec(upload=upload)]
    parts = (Upload(upload.folder, tuple(names), label=first.rpartition("/")[2]) for first, names in models.items())
    return [SourceSpec(upload=part) for part in parts]


def _located(given: SourceSpec) -> list[SourceSpec]:
    files = _gguf_files(given.location) if given.location else {}
    if len(files) < 2:
        return [given]
    chosen = st.multiselect("Which of its files", list(files), wrap=True, **kept(f"{_FILES}:{given.location}", []))
    return [SourceSpec(files[name]) for name in chosen]


@st.cache_data(ttl=30, max_entries=16, show_spinner="Looking for GGUF files")
def _gguf_files(location: str) -> dict[str, str]:
    try:
        return this_tab().service.call(gguf_files_at, location)
    except NumstabError:  # running it says what is wrong
        return {}


def choose_runtime() -> str | None:
    try:
        problem = "" if find_library() else f"It was not found. {HOW_TO_GET_IT}."
    except NumstabError as error:
        problem = str(error)
    how = problem or "Otherwise they run in torch, by their own settings, and each module is compared too."
    is_wanted = st.checkbox(
        "Run GGUF files in llama.cpp", disabled=bool(problem), help=plain(how), **kept(_RUNTIME, False)
    )
    return LLAMA_CPP if is_wanted and not problem else None
