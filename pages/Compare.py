"""Where do two checkpoints or dumps part?"""

import pandas as pd
import streamlit as st

from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.details import CompareDetails
from numstab_core.results.measures import measures_of
from numstab_core.results.vocabulary import RunKind
from numstab_core.ui import shell
from numstab_core.ui.forms import comparing
from numstab_core.ui.views import verdicts, widgets

opened = shell.begin("Compare")
if opened is None or opened.run.kind != RunKind.COMPARE:
    st.header("Compare")
    st.write("Find the first tensor at which two checkpoints or dumps differ by more than rounding explains.")
    comparing.compare_form()
    st.stop()

run, details = opened.run, CompareDetails.of(opened.run)
with st.expander("Compare others", icon=":material/difference:"):
    comparing.compare_form()
verdicts.heading(run)

with st.container(horizontal=True, vertical_alignment="bottom"):
    measure = widgets.choose_measure("compare_measure", measures_of(run.table, "sqnr_db"))
    if first := details.first_divergence:
        address = shell.link_to(opened) | {"tensor": first}
        st.page_link("pages/Heatmaps.py", label="See its error map", icon=":material/grid_on:", query_params=address)
widgets.chart(timeline(run.table, measure, run.thresholds), f"{measure.title} of each tensor, in order")
st.caption(measure.explanation)

verdicts.findings(run)
if unmatched := details.unmatched:
    with st.expander(f"{len(unmatched):,} unmatched", expanded=True):
        widgets.table(pd.DataFrame(entry.as_dict() for entry in unmatched), "unmatched")
verdicts.skipped(run)
widgets.rows_table(run.table, "comparison")
widgets.run_downloads(run)
