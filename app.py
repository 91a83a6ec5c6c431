"""The home page: open something, and read its verdict."""

import streamlit as st

from numstab_core.charts.tensors.heatmap import overview
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.showing.shown_measures import MEASURES, measures_of
from numstab_core.ui import shell
from numstab_core.ui.forms import form, model_run_form, open_form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state import address
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import headings, recent, verdict_cards, ways_in, widgets

view = shell.begin("Home", runs_model=True)
if view is None:
    st.header("Does your model survive in fewer bits?", anchor=False)
    st.write("Open a checkpoint or a tensor dump to see where it breaks, and why. No code in a file is ever run.")
with form.frame("Open another", "folder_open", view.answer if view else None):
    open_form.open_form()
    if view is None:
        ways_in.ways_in()
    recent.recent_results()
if view is None:
    st.stop()

run = view.run
tab = this_tab()
headings.run_heading(view)
open_form.opened_as(view)
if view.answer.run_error:
    st.caption(plain(f"Its model could not be run. {view.answer.run_error}"))
verdict_cards.cards(run)
page = presentation(run).page
trace = model_run_form.trace_of_open()
if page:
    st.page_link(
        f"pages/{page}.py", label="See it in full", icon=":material/arrow_forward:", query_params=address.of(tab)
    )
elif trace and st.button("Trace it op by op", icon=":material/play_circle:"):
    tab.ask(trace)
    address.go_to("pages/Model_run.py", tab)

if len(run.table):
    st.subheader("Layer by format", anchor=False)
    measure = MEASURES[measures_of(run.table, presentation(run).measure.key)[0]]
    st.caption(f"The worst of each layer. {measure.explanation}")
    figure = overview(measure.rows(run.table), measure, run.thresholds)
    widgets.chart(figure, f"{measure.label} for each layer and format")

st.subheader("Findings", anchor=False)
verdict_cards.findings(run)
verdict_cards.skipped(run)
widgets.run_downloads(run)
