"""A form's field for files. They move to disk as they arrive, and so outlast a page switch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import streamlit as st
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.runtime.uploaded_file_manager import UploadedFile

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import variants
from numstab_core.service.requests import Upload
from numstab_core.ui.markdown import code
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import FieldFiles, Notice

_MOST_NAMED = 4


@dataclass(frozen=True)
class _DrawnField:
    """How an upload field was last drawn, which `take_arrivals` needs even when the field's page is away."""

    uploader_key: str  # a new one empties Streamlit's uploader
    several: bool
    is_folder: bool
    collects: bool
    is_data: bool
    on_arrival: Callable[[Upload], None] | None


def upload_field(
    name: str,
    label: str,
    several: bool = False,
    folders: bool = False,
    collects: bool = False,
    is_data: bool = False,
    on_arrival: Callable[[Upload], None] | None = None,
    help: str | None = None,
) -> Upload | None:
    """Draw a field for a file, for `several`, or with `folders` for a whole folder too. Returns what it holds.

    New files take the place of those that it holds, unless they complete them. In a field that `is_data`, files add
    up until they are sent, and in one that `collects`, always.
    `on_arrival` is called when files have arrived, on whichever page is showing by then.
    """
    state = st.session_state
    is_folder = folders and bool(state.get(f"{name}:folder"))
    times_taken = state.get(f"{name}:taken", 0)
    key = f"{name}:{'folder' if is_folder else 'files'}:{times_taken}"
    field = _DrawnField(
        uploader_key=key,
        several=several,
        is_folder=is_folder,
        collects=collects,
        is_data=is_data,
        on_arrival=on_arrival,
    )
    state.setdefault("upload_fields", {})[name] = field
    held = this_tab().field_files.get(name)
    with st.container(gap="xsmall"):
        if is_folder:
            st.file_uploader(label, accept_multiple_files="directory", key=key, help=help)
        else:
            st.file_uploader(label, accept_multiple_files=several, key=key, help=help)
        with st.container(horizontal=True, vertical_alignment="center"):
            if folders:
                st.toggle("A whole folder", key=f"{name}:folder")
            if held:
                st.caption(_file_names(held.upload), width="content")
                st.button("Remove", type="tertiary", key=f"{name}:remove", on_click=put, args=(name, None))
    return held.upload if held else None


def put(name: str, upload: Upload | None) -> None:
    """Fill a field with what an earlier request had in it, or with None, empty it."""
    field_files = this_tab().field_files
    if upload is None:
        field_files.pop(name, None)
    elif name not in field_files or field_files[name].upload != upload:
        field_files[name] = FieldFiles(upload, sent=True)


def _file_names(upload: Upload) -> str:
    names = [f"{upload.label}/"] if upload.is_folder else upload.names
    text = " ".join(map(code, names[:_MOST_NAMED]))
    if len(names) > _MOST_NAMED:
        text += f" and {len(names) - _MOST_NAMED:,} more"
    return text


def take_arrivals() -> None:
    """Move the files that have arrived in any field from Streamlit's memory to the server's disk.

    The shell calls it before a page draws anything, since the field may be on the page that the user has just left.
    """
    state = st.session_state
    fields: dict[str, _DrawnField] = state.get("upload_fields", {})
    for name, field in list(fields.items()):
        value = state.get(field.uploader_key) or []
        sent = value if isinstance(value, list) else [value]
        files = [file for file in sent if isinstance(file, UploadedFile)]
        if not files:
            continue
        del fields[name]
        state[f"{name}:taken"] = state.get(f"{name}:taken", 0) + 1
        try:
            if len(files) < len(sent):
                raise NumstabError("The upload was interrupted, and some files did not arrive. Upload them again.")
            _store_files(name, field, files)
        except NumstabError as error:
            this_tab().notices.append(Notice("error", str(error)))
        _free_memory(files)


def _store_files(name: str, field: _DrawnField, files: Sequence[UploadedFile]) -> None:
    tab = this_tab()
    held = tab.field_files.get(name)
    added_to = held.upload if held and _adds_to_held(files, held, field) else None
    contents = [(file.name, file.getvalue()) for file in files]
    upload = tab.service.upload(tab.id, contents, is_folder=field.is_folder, added_to=added_to)
    tab.field_files[name] = FieldFiles(upload)
    if field.on_arrival:
        field.on_arrival(upload)


def _adds_to_held(files: Sequence[UploadedFile], held: FieldFiles, field: _DrawnField) -> bool:
    """Whether new files join those that the field holds, and do not replace them.

    A checkpoint is completed by a file that it was found to lack, by another of its shards, or by its config and
    tokenizer. Any other file of tensors is a correction.
    """
    if not field.several or field.is_folder or held.upload.is_folder:
        return False
    if not this_tab().service.access.has(held.upload):
        return False
    if field.collects or (field.is_data and not held.sent):
        return True
    if held.sent and not held.missing_files:
        return False
    new_names = [file.name for file in files]
    held_names = [PurePosixPath(name).name for name in held.upload.names]
    if not held.sent and any(all(map(_accompanies_tensors, names)) for names in (new_names, held_names)):
        return True
    shards = {_without_digits(name) for name in held_names if held.missing_files or "-of-" in name}
    return any(name in held.missing_files or _without_digits(name) in shards for name in new_names)


def _accompanies_tensors(name: str) -> bool:
    return variants.is_companion(name) or variants.is_index(name) or name.endswith((".onnx_data", ".data"))


def _without_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _free_memory(files: Sequence[UploadedFile]) -> None:
    """Drop Streamlit's copy of the files, which it would keep until the session ends."""
    context = get_script_run_ctx()
    if context and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
        for file in files:
            context.uploaded_file_mgr.remove_file(context.session_id, file.file_id)
