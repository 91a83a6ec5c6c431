"""How small can the checkpoint get, and at what error?"""

import streamlit as st

from numstab_core.charts.tensors.frontier_chart import tradeoff_chart
from numstab_core.examples import catalogue
from numstab_core.results.vocabulary import RunKind
from numstab_core.service.requests import OpenRequest
from numstab_core.service.viewing import has_torch_model
from numstab_core.tensors.converting.mix_search import formats_needed, parse_pins, search_mixes
from numstab_core.tensors.converting.tradeoffs import choice_table
from numstab_core.ui import shell
from numstab_core.ui.forms import convert_form, mixing, model_fields, open_form, quantize_form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import headings, widgets

view = shell.require(
    "Trade-offs", "Find the smallest mix of formats that stays within an error budget.", runs_model=False
)
if view.run.kind != RunKind.SCAN:
    st.write("Trade-offs are between the formats of stored tensors, so they need a checkpoint.")
    model = model_fields.open_model()
    if model and model.subject.location not in catalogue.WITHOUT_CHECKPOINT:
        st.button(
            "Open this model's checkpoint", type="primary", on_click=this_tab().ask, args=(OpenRequest(model.subject),)
        )
    open_form.open_form()
    st.stop()

if quantize_form.is_chosen(view):
    quantize_form.page(view)
    st.stop()

opening_sentence = st.container()
budget_row = st.container(horizontal=True, vertical_alignment="bottom")
picture = st.container()
st.subheader("Which tensor gets which format", anchor=False)
left, right = st.columns(2, gap="large")
with left:
    mix_from = mixing.choose_formats(view)
    by_output = mixing.choose_error_at_output(view)
    request = mixing.inputs_form(view) if has_torch_model(view.answer) else None
with right:
    pins, problems = parse_pins(mixing.choose_pins(view))

wanted = formats_needed([*view.run.verdicts, *mix_from], pins)
with opening_sentence:
    headings.out_of_date(view.answer, request)
    if not mixing.prepare_search(view, wanted, by_output):
        st.stop()
sensitivity = view.answer.sensitivity.estimates if by_output and view.answer.sensitivity else None
formats = [name for name in wanted if name in view.full_run.verdicts]
search = search_mixes(view.full_run.table, formats, mix_from, pins, sensitivity)
for problem in (*problems, *search.pin_problems):
    right.error(plain(problem))

with budget_row:
    mix, opening = mixing.choose_mix(search)
    measured = mixing.measurement_of(view, mix.formats)
with opening_sentence:
    st.markdown(mixing.mix_sentence(search.costs, mix, opening))
    if measured:
        top1 = "" if measured.top1 is None else f", top-1 {measured.top1:.1%}"
        st.markdown(f"**Measured with these weights, and all arithmetic in fp32: {measured}{top1}.**")
    mixing.warn_of_running(view, mix.formats)
    if measured or sensitivity:
        headings.inputs(view.answer)
with picture:
    measured_points = []
    if measured and search.costs.basis == "output":
        measured_points.append((mix.bytes, measured.sqnr_db))
    elif measured and search.costs.basis == "kl" and measured.kl is not None:
        measured_points.append((mix.bytes, measured.kl))
    widgets.chart(
        tradeoff_chart(search, mix.choice, measured_points, st.session_state.get("only")), "Size against error"
    )
    st.caption(plain(sensitivity.evidence) if sensitivity else mixing.WEIGHTS_ONLY)
table = choice_table(search.costs, mix.choice)
mixing.editable_table(table.sort_values("share", ascending=False, kind="stable"), search.costs.formats)
st.subheader("Export", anchor=False)
convert_form.export_buttons(view, mix.formats, mix.bytes)
