"""Which inputs the model in a form takes."""

from dataclasses import replace

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.examples import catalogue
from numstab_core.service.requests import SourceSpec
from numstab_core.service.working.models.input_kinds import InputKinds, input_kinds
from numstab_core.ui.state.server import this_tab


def of(subject: SourceSpec) -> InputKinds:
    if subject.location in catalogue.EXAMPLES or not (subject.location or subject.upload):
        return InputKinds(is_graph=subject.location == catalogue.GRAPH)
    kinds = _cached(repr(subject), subject)
    answer = this_tab().answer()
    return replace(kinds, is_graph=answer.is_graph) if answer and answer.model == subject else kinds


@st.cache_data(max_entries=64, show_spinner=False, ttl=600)
def _cached(key: str, _subject: SourceSpec) -> InputKinds:
    try:
        return this_tab().service.call(input_kinds, _subject)
    except NumstabError:  # running it will say why
        return InputKinds()
