"""Does the model survive being run in 16 bits or quantised, and which op is to blame?"""

import streamlit as st

from numstab_core.charts.tensors.shares import share_chart
from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.details import TraceDetails
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import ranked_ops
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.service.requests import TraceRequest
from numstab_core.service.viewing import narrow_activations
from numstab_core.ui import shell
from numstab_core.ui.forms import fix_form, form, model_run_form, scheme_form
from numstab_core.ui.state import address
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import headings, trace_inputs, verdict_cards, widgets

view = shell.begin("Model run")
view = view if view and view.run.kind == RunKind.TRACE else None
if view is None:
    st.header("Model run", anchor=False)
    st.write(
        "Weights that fit a format can still overflow when they run. Run a torch model or an ONNX graph in fp16 and "
        "bf16 to see whether it survives, and which op or constant is to blame."
    )
with form.frame("Run another", "play_circle", view.answer if view else None):
    request = model_run_form.trace_form()
if view is None:
    st.stop()

run = view.run
details = TraceDetails.of(run)
headings.run_heading(view, request)
if isinstance(view.answer.request, TraceRequest):
    verdict_cards.grid(view.answer.runs, run)
    if not view.answer.is_graph:
        scheme_form.offer_usual(view.answer)
        scheme_form.custom_scheme_form(view.answer)
else:
    verdict_cards.cards(run)
if details.generated:
    st.text(f"At full precision it writes: {details.generated.reference!r}")
traces = [variant for variant in view.answer.runs.values() if variant.kind == RunKind.TRACE]
if any(TraceDetails.of(trace).output.kl is not None for trace in traces):
    st.caption(
        "KL is how far the predicted distribution moves, in nats. Top-1 is the share of tokens with the same first "
        "choice. ± is a standard error."
    )
trace_inputs.summary(run)

st.subheader("Findings", anchor=False)
verdict_cards.findings(run)
fix = None if details.scheme else fix_form.fix_of_open(next(iter(run.verdicts)))
if fix and run.verdict != Verdict.SAFE and st.button("Find a fix", icon=":material/build:", type="primary"):
    this_tab().ask(fix)
    address.go_to("pages/Fix.py", this_tab())
verdict_cards.checks(run.checks)

trace_inputs.inputs_and_tokens(run)
if run.table.empty:  # it raised in its first op
    st.stop()

narrow = narrow_activations(run)
if len(narrow):
    st.subheader("Peak along execution", anchor=False)
    st.caption(
        "The largest value that reaches the output, for each op that runs in this format. "
        "The dashed line is the format's limit, if that is anywhere near."
    )
    widgets.chart(timeline(narrow, MEASURES["peak"], run.thresholds), "Peak activations")

st.subheader("Ops by their share of the error", anchor=False)
basis = "rounding groups of nodes" if details.onnx else "gradients"
st.caption(f"Estimated shares come from {basis}. Measured ones come from a run in which only that op is rounded.")
ranked = ranked_ops(run.table)
with widgets.wide("wide_shares"):
    widgets.chart(share_chart(ranked), "The ops with the largest shares of the output's error")
widgets.table(ranked, "ops")
widgets.run_downloads(run)
