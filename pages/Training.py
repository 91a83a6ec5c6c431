"""At which step did training go wrong, and which loss scale suits it?"""

import streamlit as st

from numstab_core.examples import catalogue
from numstab_core.results.vocabulary import RunKind
from numstab_core.ui import shell
from numstab_core.ui.forms import form, open_form
from numstab_core.ui.state.choices import is_about
from numstab_core.ui.views import headings, training, widgets

view = shell.begin("Training", follows_recording=True)
example = catalogue.STALLED_TRAINING if is_about("stalled") else catalogue.TRAINING
parts = training.views_of(view.run) if view else {}
if view is None or not parts:
    st.header("Training", anchor=False)
    st.write(
        "Find the step and the layer where a run went wrong. Open a recording, a trainer_state.json, "
        "a dump of gradients or a checkpoint with Adam state."
    )
    open_form.unsuitable(view, "is none of those: it holds no steps of training, no gradients and no Adam state.")
    open_form.open_form(example)
    st.write("To record a run, wrap your training loop:")
    st.code(training.SNIPPET)
    st.stop()

with form.frame("Open another", "folder_open", view.answer):
    open_form.open_form(example)
headings.run_heading(view)
if view.run.kind == RunKind.TRAINING:
    training.cause_and_checks(view.run)
with st.container(horizontal=True, vertical_alignment="bottom"):
    chosen = widgets.choose_one("View", "training_view", list(parts))
    if view.answer.files.recording:
        st.toggle("Follow the file", value=True, key="follow", bind="query-params")
parts[chosen](view.run)
widgets.run_downloads(view)
