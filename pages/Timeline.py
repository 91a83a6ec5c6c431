"""Where along the model, or along training, is precision lost?"""

import streamlit as st

from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.showing.shown_measures import with_peak_change
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.results.table import has_steps
from numstab_core.ui import shell
from numstab_core.ui.views import sentences, widgets
from numstab_core.ui.views.tensors import selection
from numstab_core.ui.views.traces import diffusion

view = shell.require("Timeline", "See where along the model, or along training, precision is lost.")
run = view.run
if diffusion.details_of(run).steps:
    diffusion.steps(run)
    st.subheader("Along the layers", anchor=False)

opening_sentence = st.container()

with st.container(horizontal=True):
    formats = selection.choose_formats(view)
    measure_slot = st.container(width="content")
    along = widgets.choose_one("Along", "along", ["steps", "layers"] if has_steps(run.table) else ["layers"])
    if along == "steps":
        all_rows = widgets.choose_role(with_peak_change(formats.table))
        chosen = selection.choose_followed_tensor(all_rows)
    else:
        all_rows = chosen = widgets.choose_role(widgets.choose_step(formats.table))
    with measure_slot:
        measure = selection.choose_measure("timeline_measure", run, chosen, for_a_trace="bits_lost")

rows = measure.rows(chosen)
sentence = sentences.worst_fault(measure.rows(all_rows), measure, formats)
if along == "steps":
    change = sentences.greatest_change(all_rows)
    sentence = "  \n".join((sentence, change) if formats.findings else (change, sentence))
opening_sentence.markdown(sentences.with_advice(sentence, view, formats, all_rows))
widgets.chart(
    timeline(rows, measure, run.thresholds, "step" if along == "steps" else "position"),
    f"{measure.title} along {along}, with a line for each format",
    f"{measure.explanation} Where several share a place, the worst is drawn.",
)
widgets.rows_table(worst_rows(rows, measure), measure, "timeline")
