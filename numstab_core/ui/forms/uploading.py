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
from numstab_core.service.requests import Upload
from numstab_core.ui.markdown import code
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Box, Notice

_MOST_NAMED = 4


@dataclass(frozen=True)
class _Field:
    key: str  # a new one empties Streamlit's uploader
    several: bool
    is_folder: bool
    collects: bool
    then: Callable[[Upload], None] | None


def upload_field(
    name: str,
    label: str,
    several: bool = False,
    folders: bool = False,
    collects: bool = False,
    then: Callable[[Upload], None] | None = None,
    help: str | None = None,
) -> Upload | None:
    """What the field holds. `then` is called when files have arrived, on whichever page is showing by then.

    Several files add up until they are sent, and the next ones take their place, unless the field `collects` them all.
    """
    state, tab = st.session_state, this_tab()
    is_folder = folders and bool(state.get(f"{name}:folder"))
    key = f"{name}:{'folder' if is_folder else 'files'}:{state.get(f'{name}:taken', 0)}"
    state.setdefault("upload_fields", {})[name] = _Field(key, several, is_folder, collects, then)
    with st.container(gap="xsmall"):
        if is_folder:
            st.file_uploader(label, accept_multiple_files="directory", key=key, help=help)
        else:
            st.file_uploader(label, accept_multiple_files=several, key=key, help=help)
        with st.container(horizontal=True, vertical_alignment="center"):
            if folders:
                st.toggle("A whole folder", key=f"{name}:folder")
            if box := tab.boxes.get(name):
                st.caption(_names(box.upload), width="content")
                st.button("Remove", type="tertiary", key=f"{name}:remove", on_click=put, args=(name, None))
    return box.upload if box else None


def put(name: str, upload: Upload | None) -> None:
    """Fills a field with what an earlier request had in it, or empties it."""
    boxes = this_tab().boxes
    if upload is None:
        boxes.pop(name, None)
    elif name not in boxes or boxes[name].upload != upload:
        boxes[name] = Box(upload, sent=True)


def _names(upload: Upload) -> str:
    names = [f"{upload.label}/"] if upload.is_folder else upload.names
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return " ".join(map(code, names[:_MOST_NAMED])) + more


def take_arrivals() -> None:
    """Before a page draws anything, since the field may be on the page that the user has just left."""
    state, tab = st.session_state, this_tab()
    fields: dict[str, _Field] = state.get("upload_fields", {})
    for name, field in list(fields.items()):
        given = state.get(field.key) or []
        arrived = given if isinstance(given, list) else [given]
        if not (files := [file for file in arrived if isinstance(file, UploadedFile)]):
            continue
        del fields[name]
        state[f"{name}:taken"] = state.get(f"{name}:taken", 0) + 1
        try:
            if len(files) < len(arrived):
                raise NumstabError("The upload was interrupted, and some files did not arrive. Upload them again.")
            earlier = box.upload if (box := tab.boxes.get(name)) and _joins(files, box, field) else None
            contents = [(file.name, file.getvalue()) for file in files]
            tab.boxes[name] = Box(upload := tab.service.upload(tab.id, contents, field.is_folder, earlier))
            if field.then:
                field.then(upload)
        except NumstabError as error:
            tab.notices.append(Notice("error", str(error)))
        _forget(files)


def _joins(files: Sequence[UploadedFile], box: Box, field: _Field) -> bool:
    """Files that were sent and failed stay out of the next try, unless it brings what they lacked."""
    if not field.several or field.is_folder or box.upload.is_folder or not this_tab().service.access.has(box.upload):
        return False
    if field.collects or not box.sent:
        return True
    kinds = {re.sub(r"\d+", "", PurePosixPath(name).name) for name in box.upload.names}
    return bool(box.lacks) and any(file.name in box.lacks or re.sub(r"\d+", "", file.name) in kinds for file in files)


def _forget(files: Sequence[UploadedFile]) -> None:
    """Streamlit would keep the bytes in memory until the session ends."""
    if (context := get_script_run_ctx()) and isinstance(context.uploaded_file_mgr, MemoryUploadedFileManager):
        for file in files:
            context.uploaded_file_mgr.remove_file(context.session_id, file.file_id)
