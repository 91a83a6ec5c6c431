"""Where along the model, or along training, is precision lost?"""

import streamlit as st

from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.measures import measures_of
from numstab_core.results.summaries import worst_rows
from numstab_core.results.table import has_steps
from numstab_core.ui import shell
from numstab_core.ui.views import answers, widgets

run = shell.require("Timeline").run
answer = st.container()

with st.container(horizontal=True):
    measure = widgets.choose_measure("timeline_measure", measures_of(run.table, "bits_lost"))
    along = widgets.choose_one("Along", "along", ["steps", "layers"] if has_steps(run.table) else ["layers"])
    table = widgets.choose_role(run.table if along == "steps" else widgets.choose_step(run.table))

answer.markdown(answers.first_problem(table))
widgets.chart(
    timeline(table, measure, run.thresholds, "step" if along == "steps" else "position"),
    f"{measure.title} along {along}, for each format",
)
st.caption(f"{measure.explanation} Of several in one place the worst is drawn; exact ones may be left out.")
widgets.rows_table(worst_rows(table, measure), "timeline")
