"""At which step did training go wrong, and which loss scale suits it?"""

import streamlit as st

from numstab_core.ui import shell
from numstab_core.ui.forms import opening
from numstab_core.ui.state import following
from numstab_core.ui.views import training, verdicts, widgets

opened = shell.begin("Training")
if opened is None or not (views := training.views_of(opened.run)):
    st.header("Training")
    st.write(
        "Find the step and the layer where a run went wrong. Open a recording, a trainer_state.json, "
        "a dump of gradients or a checkpoint with Adam state."
    )
    opening.open_form(opening.TRAINING_EXAMPLE)
    st.write("Two lines record a run:")
    st.code(training.SNIPPET)
    st.stop()

with st.expander("Open another", icon=":material/folder_open:"):
    opening.open_form(opening.TRAINING_EXAMPLE)
verdicts.heading(opened.run)
with st.container(horizontal=True, vertical_alignment="bottom"):
    view = widgets.choose_one("View", "training_view", list(views))
    if opened.follows:
        following.follow()
views[view](opened.run)
widgets.run_downloads(opened.run)
