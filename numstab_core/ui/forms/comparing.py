"""The form for a comparison, and its background job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.examples import weights
from numstab_core.files.sources.checkpoint import Source, open_source
from numstab_core.files.sources.grouping import open_as_one, without_companions
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.formats import FORMATS, Format
from numstab_core.results.verdicts import Thresholds
from numstab_core.tensors.compare import compare_sources
from numstab_core.ui.forms import opening
from numstab_core.ui.state import jobs, session
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import scratch_folder, store_uploads, taking, uploader_key

_SIDES = ("reference", "candidate")


def _compared(reference: Source, candidate: Source, computed_in: Format | None, progress: Progress) -> Opened:
    run, pairs = compare_sources(reference, candidate, computed_in, Thresholds(), progress=progress)
    return Opened(run, pairs={pair.name: pair for pair in pairs})


def _start() -> None:
    access, untyped, state = Access(), opening.untyped_choice(), st.session_state
    given = {side: (opening.typed_place(state[side]), state[uploader_key(side)] or []) for side in _SIDES}
    computed_in = FORMATS.get(state["computed_in"])

    def read(side: str, text: str, uploads: Sequence[UploadedFile], folder: Path, progress: Progress) -> Source:
        options = replace(untyped, progress=progress)
        if paths := without_companions(store_uploads(uploads, folder / side, progress)):
            return open_as_one(paths, options)
        if not text:
            raise NumstabError(f"The {side} is missing. Upload it, or give its path or Hugging Face id.")
        return opening.read_place(access.resolve(text), options, access)[0]

    def work(progress: Progress) -> list[Opened]:
        with scratch_folder() as scratch:
            reference, candidate = (read(side, *given[side], Path(scratch.name), progress) for side in _SIDES)
            return [replace(_compared(reference, candidate, computed_in, progress), scratch=scratch)]

    jobs.start("Comparing", work, taking([upload for _, uploads in given.values() for upload in uploads], session.add))


def _start_example() -> None:
    def work(progress: Progress) -> list[Opened]:
        reference, candidate = (
            replace(open_source(weights, ReadOptions()), label=label)
            for label, weights in (
                (weights.LABEL, weights.example_weights()),
                ("Faulty export", weights.faulty_export()),
            )
        )
        return [_compared(reference, candidate, None, progress)]

    jobs.start("Comparing", work, session.add)


def compare_form() -> None:
    typed = "Or a path or a Hugging Face id" if Access().local_paths else "Or a Hugging Face id"
    with st.form("compare", border=False):
        for column, side in zip(st.columns(2, gap="large"), _SIDES, strict=True):
            column.file_uploader(f"The {side}", accept_multiple_files=True, key=uploader_key(side))
            column.text_input(typed, key=side)
        with st.container(horizontal=True, vertical_alignment="bottom"):
            st.selectbox(
                "Candidate computed in",
                list(FORMATS),
                index=None,
                placeholder="What it is stored in",
                key="computed_in",
                width=220,
            )
            st.form_submit_button("Compare", type="primary", on_click=_start)
    st.button("Compare the example", icon=":material/science:", on_click=_start_example)
