"""The home page: open something, and read its verdict."""

import streamlit as st

from numstab_core.charts.tensors.heatmap import overview
from numstab_core.results.kinds import presentation
from numstab_core.ui import shell
from numstab_core.ui.forms import opening, running
from numstab_core.ui.views import verdicts, widgets

opened = shell.begin("Home")
if opened is None:
    st.header("Does your model survive fp16, bf16 or fp8?")
    st.write("Open a checkpoint or a tensor dump to see where it breaks, and why. Nothing in the file is run.")
    opening.open_form()
    st.stop()

run = opened.run
with st.expander("Open another", icon=":material/folder_open:"):
    opening.open_form()
verdicts.heading(run)
verdicts.cards(run)
if (
    opened.model
    and opened.source
    and st.button("Run it, to check its activations too", icon=":material/play_circle:", type="primary")
):
    running.start(running.request_for(opened))
    st.switch_page("pages/Model_run.py")

if own_page := presentation(run).page:
    st.page_link(
        f"pages/{own_page}.py",
        label="See it in full",
        icon=":material/arrow_forward:",
        query_params=shell.link_to(opened),
    )

if len(run.table):
    st.subheader("Layer by format", anchor=False)
    measure = presentation(run).measure
    st.caption(f"The worst of each layer. {measure.explanation}")
    widgets.chart(overview(run.table, measure, run.thresholds), f"{measure.label} for each layer and format")

st.subheader("Findings", anchor=False)
verdicts.findings(run)
verdicts.skipped(run)
widgets.run_downloads(run)
