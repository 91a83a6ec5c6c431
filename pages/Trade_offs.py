"""How small can the checkpoint get, and at what error?"""

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.charts.tensors.tradeoffs import tradeoff_chart
from numstab_core.results.vocabulary import RunKind
from numstab_core.tensors.converting.format_patterns import parse_patterns
from numstab_core.tensors.converting.mix_search import formats_needed, search_mixes
from numstab_core.tensors.converting.tradeoffs import choice_table
from numstab_core.ui import shell
from numstab_core.ui.forms import converting, mixing, opening, running
from numstab_core.ui.state import jobs, session
from numstab_core.ui.text import plain
from numstab_core.ui.views import widgets

view, opened = shell.require("Trade-offs").run, session.current()
if opened is None or view.kind != RunKind.SCAN:
    st.write("Trade-offs are between the formats of stored tensors, so they need a checkpoint.")
    if opened and opened.model and not opened.model.startswith((running.GALLERY, opening.UPLOADED)):
        st.button("Open this model's checkpoint", type="primary", on_click=opening.open_address, args=(opened.model,))
    opening.open_form()
    st.stop()

answer, budget_row = st.container(), st.container(horizontal=True, vertical_alignment="bottom")
picture = st.container()
st.subheader("Which tensor gets which format", anchor=False)
left, right = st.columns(2, gap="large")
with left:
    mix_from = mixing.choose_formats(opened)
    runnable = opened.source and opened.model
    by_output = runnable and widgets.choose_one("Weigh the error at the", "basis", ["output", "weights"]) == "output"
    if by_output:
        with st.popover("Inputs", type="tertiary"):
            st.text_area(running.PROMPTS, placeholder="Six built-in sentences", key="prompts", persist_state="session")
pin_lines = right.text_area(
    "Pins: a name or a pattern, and its format",
    placeholder="lm_head.weight = keep\n*.mlp.* = fp8_e4m3:channel",
    key="pins",
    bind="query-params",
    height=140,
)

try:
    pins = parse_patterns(pin_lines.splitlines())
    wanted = formats_needed([*view.verdicts, *mix_from], pins)
    if opening.scan_more(opened, wanted, "Trying scaled formats"):
        st.rerun()
    formats = [name for name in wanted if name in opened.run.verdicts]
    sensitivity = mixing.sensitivity_of(opened, formats) if by_output else None
    search = search_mixes(opened.run.table, formats, mix_from, pins, sensitivity)
except NumstabError as error:
    if not jobs.running():
        st.error(plain(error))
    st.stop()

for problem in search.pin_problems:
    right.error(plain(problem))
with budget_row:
    mix, subject = mixing.choose_mix(search)
    found = mixing.measured(opened, mix.formats) if runnable else None
answer.markdown(mixing.mix_sentence(search.costs, mix, subject))
if found:
    top1 = "" if found.top1 is None else f", top-1 {found.top1:.1%}"
    answer.markdown(f"**Measured by running the model: {found}{top1}.**")
with picture:
    point = {"kl": found.kl, "output": found.sqnr_db, "weights": None}[search.costs.basis] if found else None
    widgets.chart(tradeoff_chart(search.costs, search.frontier, mix.choice, point), "Size against error")
    st.caption(plain(sensitivity.evidence) if sensitivity else mixing.WEIGHTS_ONLY)
table = choice_table(search.costs, mix.choice)
mixing.editable_table(table.sort_values("share", ascending=False, kind="stable"), search.costs.formats)
st.subheader("Take it away", anchor=False)
converting.take_away(opened, mix.formats, mix.bytes)
