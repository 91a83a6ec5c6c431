"""Which layer and component is worst, and where inside it?"""

import streamlit as st

from numstab_core.charts.tensors.heatmap import heatmap
from numstab_core.results.kinds import presentation
from numstab_core.results.measures import measures_of
from numstab_core.results.summaries import worst_rows
from numstab_core.ui import shell
from numstab_core.ui.views import answers, inspector, widgets

opened = shell.require("Heatmaps")
run = opened.run
answer = st.container()

with st.container(horizontal=True):
    measure = widgets.choose_measure("heatmap_measure", measures_of(run.table, presentation(run).measure.key))
    available = list(run.verdicts)
    formats = st.segmented_control(
        "Side by side", available, selection_mode="multi", default=available[:2], key="shown", bind="query-params"
    )
    formats = [format for format in available if format in formats] or available[:2]
    table = widgets.choose_role(widgets.choose_step(run.table))
    inspector.tensor_picker(opened, table)

worst = worst_rows(table[table["format"].isin(formats)], measure)
answer.markdown(answers.worst_row(worst, measure))
widgets.clickable_chart(
    heatmap(table, formats, measure, run.thresholds),
    f"{measure.title} by layer and component",
    "heatmap",
    lambda row: inspector.choose(table["name"][row], table["format"][row]),
)
st.caption(f"{measure.explanation} A cell that holds several shows the worst. Click a cell to look inside.")
widgets.rows_table(worst, "heatmap")
