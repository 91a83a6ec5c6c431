"""Hands over a mix: as a converted checkpoint to download, or as a command."""

import json

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.service.answers import ConvertedCheckpoint
from numstab_core.service.requests import ConvertMix, Upload
from numstab_core.service.viewing import View
from numstab_core.tensors.converting.format_patterns import check_writable, parse_choice
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import widgets

MOST_BYTES = 2 * 10**9  # a download passes through the server's memory


def _convert(view: View, mix: dict[str, str]) -> None:
    tab = this_tab()
    tab.follow_up(view.answer, ConvertMix(view.variant, mix, tab.new_destination()))


def download(upload: Upload) -> None:
    """Draw the button that downloads a file which a follow-up wrote."""
    (file,) = this_tab().service.access.paths(upload)
    label = f"Download {file.name}, {size_text(file.stat().st_size)}"
    widgets.download(plain(label), file.read_bytes, file.name, "application/octet-stream")


def _converted_to(view: View, mix: dict[str, str]) -> ConvertedCheckpoint | None:
    """The answer's converted checkpoint, if it is of just this mix and its file is still on the server."""
    converted = view.answer.converted
    if converted is None or converted.variant != view.variant or converted.mix != mix:
        return None
    return converted if this_tab().service.access.has(converted.file) else None


def export_buttons(view: View, mix: dict[str, str], size: int) -> None:
    """Draw the button that converts the checkpoint to a mix of `size` bytes, or else downloads it, and the command."""
    try:
        check_writable(map(parse_choice, set(mix.values())))
    except NumstabError as error:
        st.info(plain(error))
        return
    converted = _converted_to(view, mix)
    with st.container(horizontal=True):
        if converted:
            download(converted.file)
        elif view.has_tensors and size <= MOST_BYTES:
            busy = Slot.FOLLOW_UP in this_tab().jobs
            st.button("Convert to safetensors", type="primary", disabled=busy, on_click=_convert, args=(view, mix))
        widgets.download("mix.json", lambda: json.dumps(mix, indent=1), "mix.json", "application/json")
    if converted:
        for note in converted.notes:
            st.caption(plain(note))
    st.caption(f"The page converts up to {size_text(MOST_BYTES)}. With mix.json, this does the same at any size:")
    st.code("numstab convert SOURCE converted --format keep --mix mix.json", language="sh")
