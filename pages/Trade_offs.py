"""How small can the checkpoint get for the place where it will run, and at what error?"""

import streamlit as st

from numstab_core.charts.tensors.frontier_chart import tradeoff_chart
from numstab_core.examples import catalogue
from numstab_core.results.vocabulary import RunKind
from numstab_core.service.requests import OpenRequest
from numstab_core.service.runtimes import runtimes_for, usual_runtime
from numstab_core.ui import shell
from numstab_core.ui.forms import open_form
from numstab_core.ui.forms.fields import model_fields
from numstab_core.ui.forms.trade_offs.budget import limit_of
from numstab_core.ui.forms.trade_offs.planner import Planner, inputs_form
from numstab_core.ui.forms.trade_offs.quantised import QuantisedPlanner
from numstab_core.ui.forms.trade_offs.stored import StoredPlanner
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import headings, widgets

view = shell.require(
    "Trade-offs", "Find the smallest mix of formats that stays within an error budget.", runs_model=False
)
runtimes = {runtime.name: runtime for runtime in runtimes_for(view)} if view.run.kind == RunKind.SCAN else {}
if not runtimes:
    st.write("Trade-offs are between the formats that stored tensors can be written in, so they need a checkpoint.")
    model = model_fields.open_model()
    if model and model.subject.location not in catalogue.WITHOUT_CHECKPOINT:
        request = OpenRequest(model.subject)
        st.button("Open this model's checkpoint", type="primary", on_click=this_tab().ask, args=(request,))
    open_form.open_form()
    st.stop()

answer = view.answer
with st.container(horizontal=True, vertical_alignment="bottom"):
    usual = usual_runtime(list(runtimes.values()), view).name
    runtime = runtimes[widgets.choose_one("Where will it run?", "runtime", list(runtimes), usual)]
    st.caption(runtime.description, width="stretch")
if answer.quantise_error:
    st.caption(plain(f"No quantised folder can be made for transformers or vLLM. {answer.quantise_error}"))
if answer.run_error:
    st.warning(plain(f"The model could not be run. {answer.run_error}"))
planner: Planner = QuantisedPlanner(view, runtime) if runtime.file_kind else StoredPlanner(view, runtime)

opening_sentence = st.container()
budget_row = st.container(horizontal=True, vertical_alignment="bottom")
picture = st.container()
planner.choose_settings()
asked = inputs_form(view) if answer.model else None
with opening_sentence:
    headings.out_of_date(answer, asked)
    search = planner.search()
if search is None:
    st.stop()

with budget_row:
    proposal = planner.propose(search, planner.choose_budget(search))
with opening_sentence:
    st.markdown(proposal.sentence)
    headings.inputs(answer)
with picture:
    figure = tradeoff_chart(search, proposal.point, proposal.measured, limit_of(search.costs, view.run.thresholds))
    widgets.chart(figure, "Size against error", plain(proposal.caption))
planner.show_mix(search, proposal)
