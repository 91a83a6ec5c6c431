"""Which kinds of op, and which roles, lose the most?"""

import streamlit as st

from numstab_core.charts.tensors.distributions import group_chart
from numstab_core.results.showing.groups import group_statistics
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.ui import shell
from numstab_core.ui.views import sentences, widgets
from numstab_core.ui.views.tensors import selection

view = shell.require("Op types", "See which kinds of op lose the most precision.")
run = view.run
opening_sentence = st.container()

with st.container(horizontal=True):
    formats = selection.choose_formats(view)
    measure_slot = st.container(width="content")
    kind = widgets.choose_one(
        "Group by", "by", ["op type", "role"] if formats.table["role"].nunique() > 1 else ["op type"]
    )
    chosen = widgets.choose_step(formats.table)
    if kind == "op type":
        chosen = widgets.choose_role(chosen)
    with measure_slot:
        measure = selection.choose_measure("loss_measure", run, chosen, for_a_trace="bits_dropped")

by = kind.replace(" ", "_")
rows = measure.rows(chosen)
statistics = group_statistics(rows, measure, by)
sentence = sentences.outstanding_group(rows, statistics, by, kind)
opening_sentence.markdown(sentences.with_advice(sentence, view, formats, chosen))
with widgets.wide("groups"):
    widgets.chart(
        group_chart(rows, measure, by, run.thresholds),
        f"The spread of {measure.title} by {kind}, and each one's part of the harm",
        f"{measure.explanation} A box spans the quartiles, and its line the extremes. A bar that passes its tick does "
        "more harm than its size would suggest.",
    )
st.subheader(f"{measure.title} by {kind}", anchor=False)
widgets.table(statistics, "statistics")

st.subheader("The worst of each", anchor=False)
widgets.rows_table(worst_rows(rows, measure).groupby(by).head(3), measure, "worst")
