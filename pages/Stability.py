"""Is the model numerically sound even in fp32?"""

import pandas as pd
import streamlit as st

from numstab_core.charts.stability_charts import layer_chart, outcome_grid
from numstab_core.ui import shell
from numstab_core.ui.forms import form
from numstab_core.ui.forms.stability_form import stability_form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import badges, headings, widgets

shell.begin("Stability", draws_view=False)
answer = this_tab().answer(Slot.STABILITY)
if answer is None:
    st.header("Stability", anchor=False)
    st.write("Six tests of a model in fp32: its parameters, outputs, activations, precision, loss and gradients.")
with form.frame("Test another", "health_and_safety", answer):
    request = stability_form()
if answer is None or answer.stability is None:
    st.stop()

report = answer.stability
evidence = "In eval mode, on CPU. The score is the mean of the six tests' scores."
headings.heading(answer, report.headline, evidence, request)
with st.grid(3, min_column_width=220):
    for name, test in report.tests.items():
        with badges.card():
            with badges.card_header():
                st.markdown(f"**{name.capitalize()}** {test.score:.2f}", width="content")
                badges.badge("pass" if test.passed else "fail")
            st.caption(plain(test.message))

if report.grid["input"].nunique() > 1:  # else the cards have said it all
    widgets.chart(outcome_grid(report.grid), "Each test on each input")
if report.grid["input"].str.startswith("all ").any():
    st.caption("On the inputs that are all one value, the bounds on size scale with that value.")
if len(report.layers):
    left, right = st.columns(2)
    with left:
        widgets.chart(layer_chart(report.layers, "activation", "Peak activation"), "Peak activation of each layer")
    with right:
        widgets.chart(layer_chart(report.layers, "gradient", "Gradient norm"), "Gradient norm of each layer")

if report.findings:
    st.subheader("What to do", anchor=False)
    st.markdown("\n".join(f"- {plain(advice)}" for advice in report.advice))
    columns = ["severity", "kind", "module", "value", "message"]
    widgets.table(pd.DataFrame(map(vars, report.findings))[columns], "stability_findings")
widgets.download("JSON", report.to_json, "stability.json", "application/json")
