"""Which layer and component is worst, and where inside it?"""

import streamlit as st

from numstab_core.charts.tensors.heatmap import heatmap
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.showing.shown_measures import measures_of
from numstab_core.results.showing.summaries import worst_formats, worst_rows
from numstab_core.ui import shell
from numstab_core.ui.state.choices import linked
from numstab_core.ui.views import inspector, sentences, widgets

view = shell.require("Heatmaps", "Find the layer that loses the most precision, and look inside its tensors.")
run = view.run
opening_sentence = st.container()

with st.container(horizontal=True):
    measure = widgets.choose_measure("heatmap_measure", measures_of(run.table, presentation(run).measure.key))
    available = list(run.verdicts)
    usual = [format for format in available if format in worst_formats(run)[:2]]
    chosen = st.segmented_control(
        "Side by side", available, selection_mode="multi", default=usual, wrap=True, **linked("shown", usual)
    )
    formats = [format for format in available if format in chosen] or usual
    table = widgets.choose_role(widgets.choose_step(run.table))
    inspector.tensor_picker(view, table)

drawn = measure.rows(table[table["format"].isin(formats)])
worst = worst_rows(drawn, measure)
opening_sentence.markdown(sentences.with_verdicts(sentences.worst_fault(drawn, measure), run, table))
widgets.clickable_chart(
    heatmap(drawn, list(worst["format"].unique()), measure, run.thresholds),
    f"{measure.title} by layer and component",
    "heatmap",
    lambda row: inspector.choose(table["name"][row], table["format"][row]),
)
st.caption(f"{measure.explanation} A cell that holds several shows the worst. Click a cell to look inside.")
widgets.rows_table(worst, "heatmap")
