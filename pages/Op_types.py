"""Which kinds of op, and which roles, lose the most?"""

import streamlit as st

from numstab_core.charts.tensors.distributions import box_plot, histogram
from numstab_core.results.showing.shown_measures import measures_of
from numstab_core.results.showing.summaries import loss_statistics, without_exact_masks, worst_formats, worst_rows
from numstab_core.ui import shell
from numstab_core.ui.views import sentences, widgets

LOSSES = ("harm", "bits_lost", "excess_bits", "underflow_percent")

run = shell.require("Op types", "See which kinds of op lose the most precision.").run
opening_sentence = st.container()

with st.container(horizontal=True):
    measure = widgets.choose_measure(
        "loss_measure", [key for key in measures_of(run.table, "bits_lost") if key in LOSSES]
    )
    format = widgets.choose_one("Format", "format", list(run.verdicts), worst_formats(run)[0])
    by = widgets.choose_one("Group by", "by", ["op_type", "role"])
    chosen = widgets.choose_step(run.table[run.table["format"] == format])
    if by == "op_type":
        chosen = widgets.choose_role(chosen)

table = without_exact_masks(measure.rows(chosen))
statistics = loss_statistics(table, measure, by, run.thresholds)
sentence = sentences.worst_group(statistics, measure, format, run.thresholds)
opening_sentence.markdown(sentences.with_verdicts(sentence, run, chosen))

left, right = st.columns(2)
with left:
    widgets.chart(box_plot(table, measure, by, run.thresholds), f"Quartiles and extremes of {measure.title} by {by}")
with right:
    widgets.chart(histogram(table, measure, by, run.thresholds), f"Histogram of {measure.title} by {by}")
st.caption(f"{measure.explanation} Boxes span the quartiles, and whiskers the extremes. Exact masks are left out.")
widgets.table(statistics, "statistics", "%.4g", share_above=st.column_config.NumberColumn(format="percent"))

st.subheader("The worst of each", anchor=False)
widgets.rows_table(worst_rows(table, measure).groupby(by).head(3).sort_values(by, kind="stable"), "worst")
