"""Where along the model, or along training, is precision lost?"""

import streamlit as st

from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.showing.shown_measures import measures_of, with_peak_change
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.results.table import has_steps
from numstab_core.ui import shell
from numstab_core.ui.views import sentences, widgets

run = shell.require("Timeline", "See where along the model, or along training, precision is lost.").run
opening_sentence = st.container()

with st.container(horizontal=True):
    measure_slot = st.container(width="content")
    along = widgets.choose_one("Along", "along", ["steps", "layers"] if has_steps(run.table) else ["layers"])
    if along == "steps":
        rows = with_peak_change(run.table)
        usual_measure = "peak_change"
    else:
        rows = widgets.choose_step(run.table)
        usual_measure = "bits_lost"
    chosen = widgets.choose_role(rows)
    with measure_slot:
        measure = widgets.choose_measure("timeline_measure", measures_of(chosen, usual_measure))

table = measure.rows(chosen)
opening_sentence.markdown(sentences.with_verdicts(sentences.worst_fault(table, measure), run, chosen))
widgets.chart(
    timeline(table, measure, run.thresholds, "step" if along == "steps" else "position"),
    f"{measure.title} along {along}, for each format",
)
st.caption(f"{measure.explanation} Of several in one place the worst is drawn; exact ones may be left out.")
widgets.rows_table(worst_rows(table, measure), "timeline")
