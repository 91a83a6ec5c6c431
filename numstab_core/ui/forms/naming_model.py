"""The form that asks which model some lone weights belong to, so that they can be run."""

import streamlit as st

from numstab_core.service.requests import OpenRequest, PutInModel, SourceSpec
from numstab_core.service.viewing import View
from numstab_core.ui.forms import uploading
from numstab_core.ui.forms.form import typed_location
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab

_FILES = "named_model:files"


def _run_in(weights: SourceSpec, model: SourceSpec) -> None:
    tab = this_tab()
    tab.ask(PutInModel(weights, model, tab.new_destination()))


def _run_in_typed(weights: SourceSpec) -> None:
    _run_in(weights, SourceSpec(typed_location(st.session_state["named_model"])))


def model_question(view: View) -> None:
    """Draw the question, with a field for an id or a folder, and one for a config."""
    request = view.answer.request
    assert isinstance(request, OpenRequest)
    allows_paths = this_tab().service.access.allows_local_paths
    with st.container(horizontal=True, vertical_alignment="bottom", border=True):
        with (
            st.form("named_model:form", border=False, width="stretch"),
            st.container(horizontal=True, vertical_alignment="bottom"),
        ):
            st.text_input(
                "**Which model is this?** Weights that fit can still overflow as they run, and only a run shows that.",
                placeholder="Its Hugging Face id, or its folder" if allows_paths else "Its Hugging Face id",
                **kept("named_model", ""),
            )
            st.form_submit_button("Run these weights", type="primary", on_click=_run_in_typed, args=(request.subject,))
        with st.popover("Or upload its config"):
            label = "Its config.json, with its tokenizer's or processor's files"
            upload = uploading.upload_field(_FILES, label, several=True, collects=True)
            model = SourceSpec(upload=upload)
            st.button("Run them with these files", disabled=not upload, on_click=_run_in, args=(request.subject, model))
