"""Is this gradient right, and if not, how is it wrong?"""

import pandas as pd
import streamlit as st

from numstab_core.charts import gradient_charts as charts
from numstab_core.charts.parts.style import has_points_to_compare
from numstab_core.service import answer_sentences
from numstab_core.ui import shell
from numstab_core.ui.forms import form
from numstab_core.ui.forms.gradients.gradient_form import gradient_form
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import badges, headings, widgets

view = shell.begin("Gradient check")
answer = this_tab().answer(Slot.GRADIENT)
if answer is None:
    st.header("Gradient check", anchor=False)
    st.write("Check autograd, a hand-written backward or a kernel's dump against finite differences in float64.")
with form.frame("Check another", "function", answer):
    request = gradient_form(view)
if answer is None or answer.gradients is None:
    st.stop()

report = answer.gradients
headings.heading(answer, answer_sentences.sentence(answer), " ".join(report.notes), request)

names = sorted(report.inputs, key=lambda name: report.inputs[name].verdict != report.verdict)
with st.container(horizontal=True, vertical_alignment="bottom"):
    chosen = st.selectbox("Input", names, width=170) if len(names) > 1 else names[0]
    input_report = report.inputs[chosen]
    badges.badge(input_report.verdict)
for note in input_report.notes:
    st.text(note)
if input_report.failures:
    st.subheader("Wrong elements, worst first", anchor=False)
    failures = pd.DataFrame(vars(failure) | {"index": str(list(failure.index))} for failure in input_report.failures)
    widgets.table(failures, "failures", "%.9g")

with st.grid(2, min_column_width=380):
    for figure, caption in (
        (charts.agreement(input_report), "A right gradient lies on the diagonal."),
        (charts.error_heatmap(input_report), "Where the checked elements are, and the worst error in each cell."),
        (
            charts.step_sweep(input_report, report.settings.step),
            "A right gradient's error makes a V. A wrong one's levels off.",
        ),
        (charts.bits_by_format(input_report), "How many bits of the gradient are correct in each format."),
    ):
        if has_points_to_compare(figure):
            with st.container():
                widgets.chart(figure, caption, caption)

widgets.table(report.summary(), "gradient_check", "%.3g")
with st.container(horizontal=True):
    widgets.download("Text report", lambda: str(report), "gradcheck.txt", "text/plain")
    widgets.download("JSON", report.to_json, "gradcheck.json", "application/json")
