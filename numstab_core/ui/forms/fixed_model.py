"""Hands over a fix as a model in fp16, which is an ONNX file or a diffusers folder: to download, or as a command."""

import streamlit as st

from numstab_core.analyses.plan.saved_plan import Fix, is_for_a_graph
from numstab_core.service.answers import Answer
from numstab_core.service.requests import PlanRequest, WriteFix
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import badges, widgets
from numstab_core.ui.views.written_files import MOST_BYTES, download


def _write(answer: Answer, fix_index: int) -> None:
    tab = this_tab()
    tab.follow_up(answer, WriteFix(fix_index, tab.new_destination()))


def export_buttons(answer: Answer, fix: Fix) -> None:
    """Draw the button that writes the fixed model, or else downloads it, and the command that does the same."""
    assert answer.plan
    tab = this_tab()
    fix_index = answer.plan.fixes.index(fix)
    written = answer.written_fix
    if written and (written.fix_index != fix_index or not tab.service.access.has(written.file)):
        written = None
    can_be_written = isinstance(answer.request, PlanRequest) and fix.format == "fp16" and fix.bytes <= MOST_BYTES
    st.subheader("The model", anchor=False)
    with st.container(horizontal=True):
        if written:
            download(written.file)
        elif can_be_written:
            busy = Slot.FOLLOW_UP in tab.jobs
            st.button("Write the fp16 model", type="primary", disabled=busy, on_click=_write, args=(answer, fix_index))
        if is_for_a_graph(fix):
            nodes = "".join(f"{node}\n" for node in fix.modules)
            widgets.download("Nodes in fp32", lambda: nodes, "fp32_nodes.txt", "text/plain")
    if written:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            badges.badge(written.verdict)
            st.caption(plain(" ".join(written.notes)))
    if fix.format == "fp16":
        st.caption("With the saved plan, this writes its first fix at any size:")
        names = "model.onnx model_fp16.onnx" if is_for_a_graph(fix) else "model model_fp16"
        st.code(f"numstab convert {names} --plan plan.json", language="sh")
