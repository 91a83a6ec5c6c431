"""What happened to one tensor, operation by operation?"""

import pandas as pd
import streamlit as st

from numstab_core.charts.training.range_chart import range_chart
from numstab_core.examples import catalogue
from numstab_core.results.details import HistoryDetails
from numstab_core.results.vocabulary import RunKind
from numstab_core.ui import shell
from numstab_core.ui.forms import form, open_form
from numstab_core.ui.views import findings, headings, widgets

view = shell.begin("Tensor history")
if view is None or view.run.kind != RunKind.HISTORY:
    st.header("Tensor history", anchor=False)
    st.write("Follow one tensor through your own NumPy or torch code, then open what was saved.")
    open_form.unsuitable(
        view, "is not a tensor history. This page takes a file that a `TensorTracker` saved, as below."
    )
    open_form.open_form(catalogue.HISTORY)
    st.code(
        """tracker = ns.TensorTracker()
hidden = tracker.track(x, "hidden")
y = tracker.apply(hidden, torch.matmul, w)
tracker.snapshot(hidden, "projected")
tracker.to_run().save("history.numstab")"""
    )
    st.stop()

run = view.run
with form.frame("Open another", "folder_open", view.answer):
    open_form.open_form(catalogue.HISTORY)
headings.run_heading(view)
histories = {history.name: history for history in HistoryDetails.of(run).histories}
name = st.selectbox("Tensor", list(histories), key="tracked", bind="query-params", width=320)
history = histories[name]
operations = pd.DataFrame(history.operations)
widgets.chart(
    range_chart(operations),
    "The tensor's range after each operation",
    "The range and the mean of the finite values, after each operation.",
)
findings.checks_of(run)
findings.findings(run)
st.subheader("Operations", anchor=False)
widgets.table(operations.rename(columns={"duration": "seconds"}), "operations")
for key, title, rows in (
    ("snapshots", "Snapshots", history.snapshots),
    ("differences", "Differences between snapshots", history.differences),
):
    if rows:
        st.subheader(title, anchor=False)
        widgets.table(pd.DataFrame(rows), key)
widgets.run_downloads(view)
