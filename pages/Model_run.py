"""Does the model survive being run in fp16 or bf16, and which op is to blame?"""

import streamlit as st

from numstab_core.charts.tensors.shares import share_chart
from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.details import TraceDetails
from numstab_core.results.measures import MEASURES
from numstab_core.results.summaries import ranked_ops
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.ui import shell
from numstab_core.ui.forms import planning, running
from numstab_core.ui.views import verdicts, widgets

opened = shell.begin("Model run")
if opened is None or opened.run.kind != RunKind.TRACE:
    st.header("Model run")
    st.write(
        "Weights that fit can still overflow when they run. Run a model to see each recipe's verdict, and the cause."
    )
    running.choose_model()
    st.stop()

run = opened.run
with st.expander("Run another", icon=":material/play_circle:"):
    running.choose_model()
verdicts.heading(run)
if opened.variants:
    verdicts.grid(opened.variants, run)
else:
    verdicts.cards(run)
if generated := TraceDetails.of(run).generated:
    st.text(f"At full precision it writes: {generated.reference!r}")
st.caption(
    "KL is how far the predicted distribution moves, in nats. Top-1 is the share of tokens with the same first choice."
)

st.subheader("Findings", anchor=False)
verdicts.findings(run)
if opened.model and run.verdict != Verdict.SAFE and st.button("Find a fix", icon=":material/build:", type="primary"):
    planning.start(running.request_for(opened), next(iter(run.verdicts)))
    st.switch_page("pages/Fix.py")
if run.table.empty:  # it raised in its first op
    st.stop()

narrow = run.table.query("role == 'activation' and dtype == format")
if len(narrow):
    st.subheader("Peak along execution", anchor=False)
    st.caption(
        "The largest value that reaches the output, for each op that runs in this format. "
        "The dashed line is the format's limit, if that is anywhere near."
    )
    widgets.chart(timeline(narrow, MEASURES["peak"], run.thresholds), "Peak activations")

st.subheader("Ops by their share of the error", anchor=False)
st.caption("Estimated shares come from gradients. Measured ones come from a run in which only that op is rounded.")
ranked = ranked_ops(run.table)
widgets.chart(share_chart(ranked), "The ops with the largest shares of the output's error")
widgets.table(ranked, "ops")
widgets.run_downloads(run)
