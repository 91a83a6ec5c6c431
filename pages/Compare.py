"""Where do two checkpoints, dumps or models part?"""

import pandas as pd
import streamlit as st

from numstab_core.base.phrases import counted
from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.details import CompareDetails
from numstab_core.results.showing.kinds import headline, presentation
from numstab_core.results.showing.shown_measures import measures_of
from numstab_core.results.vocabulary import RunKind
from numstab_core.results.wording import verb_for_count
from numstab_core.service.viewing import is_ranking
from numstab_core.ui import shell
from numstab_core.ui.forms import compare_form, form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state import address
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import findings, headings, ranking, widgets
from numstab_core.ui.views.traces import diffusion

view = shell.begin("Compare")
view = view if view and view.run.kind == RunKind.COMPARE else None
if view is None:
    st.header("Compare", anchor=False)
    st.write("Find where two checkpoints, dumps or running models differ by more than rounding explains.")
with form.frame("Compare others", "difference", view.answer if view else None):
    request = compare_form.compare_form()
if view is None:
    st.stop()

run = view.run
details = CompareDetails.of(run)
if is_ranking(view.answer):
    ranking.ranking(view, request)
    st.subheader(plain(f"{view.variant}: {headline(run)}"), anchor=False)
    st.caption("Choose another file in the sidebar.")
else:
    headings.run_heading(view, request)
for remark in presentation(run).remarks(run):
    st.text(remark)
diffusion.pictures(run, "Candidate")

if len(run.table):  # an export and its torch model are compared at their outputs alone
    with st.container(horizontal=True, vertical_alignment="bottom"):
        measure = widgets.choose_measure("compare_measure", measures_of(run.table, "sqnr_db"))
        if view.has_tensors and details.first_divergence:
            link = address.of(this_tab()) | {"tensor": details.first_divergence}
            st.page_link("pages/Heatmaps.py", label="See its error map", icon=":material/grid_on:", query_params=link)
    exact = int((run.table["sqnr_db"] == float("inf")).sum())
    caption = measure.explanation
    if exact:
        share = f"{exact:,} of {counted(len(run.table), 'tensor')} {verb_for_count(exact, 'agrees', 'agree')}"
        caption += f" {share} exactly, and may be left out of the chart."
    widgets.chart(timeline(run.table, measure, run.thresholds), f"{measure.title} of each tensor, in order", caption)

findings.checks_of(run)
findings.findings(run)
unmatched = details.unmatched
if unmatched:
    with st.expander(counted(len(unmatched), "unmatched name"), expanded=details.output is None):
        widgets.table(pd.DataFrame(entry.as_dict() for entry in unmatched), "unmatched")
findings.skipped(run)
if len(run.table):
    widgets.rows_table(run.table, measure, "comparison")
widgets.run_downloads(view)
