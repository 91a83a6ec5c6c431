"""Does the model survive being run in 16 bits or quantised, and which op is to blame?"""

import streamlit as st

from numstab_core.results.details import TraceDetails
from numstab_core.results.showing.recommendation import recommend
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.service.requests import TraceRequest
from numstab_core.service.viewing import rows_of
from numstab_core.ui import shell
from numstab_core.ui.forms import fix_form, form, model_run_form, scheme_form
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import findings, overview, widgets
from numstab_core.ui.views.traces import diffusion, trace_inputs, trace_ops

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
rows = rows_of(view)
takes_schemes = isinstance(view.answer.request, TraceRequest)
overview.advice(view, recommend(rows, run), request)
diffusion.pictures(run, view.variant if len(rows) > 1 else rows[0].name)
overview.chart(view, rows, view.variant, key="variant")
if takes_schemes:
    scheme_form.offer_usual(view.answer)

with st.container(horizontal=True, vertical_alignment="center"):
    name = view.variant if len(rows) > 1 else rows[0].name
    st.subheader(plain(f"Checks of {name}"), anchor=False, width="content")
    if run.verdict != Verdict.SAFE and not TraceDetails.of(run).scheme:
        fix_form.fix_button(next(iter(run.verdicts)))
findings.checks_of(run)
trace_inputs.summary(run)
findings.findings(run)

if diffusion.details_of(run).steps:
    st.subheader("Denoising steps", anchor=False)
    diffusion.steps(run)
if len(run.table):  # else it raised in its first op, or its ops are still being traced
    trace_ops.where_it_loses(run)
trace_inputs.inputs_and_tokens(run)
overview.table(rows)
if takes_schemes:
    scheme_form.custom_scheme_form(view.answer)
widgets.run_downloads(view)
