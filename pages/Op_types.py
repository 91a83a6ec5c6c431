"""Which kinds of op, and which roles, lose the most?"""

import streamlit as st

from numstab_core.charts.tensors.distributions import box_plot, histogram
from numstab_core.results.summaries import loss_statistics, worst_rows
from numstab_core.ui import shell
from numstab_core.ui.views import answers, widgets

run = shell.require("Op types").run
answer = st.container()

with st.container(horizontal=True):
    measure = widgets.choose_measure("loss_measure", ["bits_lost", "excess_bits", "underflow_percent"])
    format = widgets.choose_one("Format", "format", list(run.verdicts))
    by = widgets.choose_one("Group by", "by", ["op_type", "role"])
    table = widgets.choose_step(run.table[run.table["format"] == format])

statistics = loss_statistics(table, measure, by, run.thresholds)
answer.markdown(answers.worst_group(statistics, measure, format, run.thresholds))

left, right = st.columns(2)
with left:
    widgets.chart(box_plot(table, measure, by, run.thresholds), f"Quartiles and extremes of {measure.title} by {by}")
with right:
    widgets.chart(histogram(table, measure, by, run.thresholds), f"Histogram of {measure.title} by {by}")
st.caption(f"{measure.explanation} Boxes span the quartiles, and whiskers the extremes.")
widgets.table(statistics, "statistics", "%.3f", share_above=st.column_config.NumberColumn(format="percent"))

st.subheader("The worst of each", anchor=False)
widgets.rows_table(worst_rows(table, measure).groupby(by).head(3).sort_values(by, kind="stable"), "worst")
