"""The form that asks for a fix, its background job, and the card that shows one."""

from dataclasses import replace

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.models.fixing import plan as plans
from numstab_core.models.fixing.budget import check_budget
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.ui.forms import opening, running
from numstab_core.ui.state import jobs
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import taking
from numstab_core.ui.text import plain
from numstab_core.ui.views import verdicts


def _show(plan: plans.Plan, uploaded: bool = False) -> None:
    st.session_state.update(plan=plan, plan_was_uploaded=uploaded, chosen_fix=0)


def start(request: running.Request, format: str | None = None) -> None:
    state, access = st.session_state, Access()
    format = format or state.get("fix:format", MODEL_FORMATS[0])
    max_kl, min_sqnr_db = state.get("fix:max_kl", plans.MAX_KL), state.get("fix:min_sqnr_db")

    def work(progress: Progress) -> plans.Plan:
        progress(0, "Loading torch")
        from numstab_core.models.fixing.planning import plan_for

        check_budget(max_kl, min_sqnr_db)
        subject = running.build(replace(request, apart=True), access, progress)
        return plan_for(subject, format, request.device, max_kl, min_sqnr_db, progress)

    state.pop("plan", None)
    jobs.start("Starting", work, taking(request.uploads, _show))


def _budget() -> None:
    with st.container(horizontal=True):
        st.selectbox("Format", MODEL_FORMATS, key="fix:format", width=120)
        st.number_input(
            "KL at most, for logits", 0.0, value=plans.MAX_KL, step=1e-4, format="%g", key="fix:max_kl", width=200
        )
        st.number_input(
            "SQNR at least (dB)",
            0.0,
            value=None,
            step=5.0,
            format="%g",
            key="fix:min_sqnr_db",
            width=280,
            placeholder=f"{plans.MIN_SQNR_DB:g}, if there are no logits",
        )


def _load() -> None:
    if upload := st.session_state["plan_file"]:
        try:
            _show(plans.from_json(upload.getvalue(), upload.name), uploaded=True)
        except NumstabError as error:
            jobs.fail(error)


def plan_form(opened: Opened | None) -> None:
    if request := running.request_form("fix", "Find a fix", _budget, apart=True):
        start(request)
        st.rerun()
    with st.container(horizontal=True):
        st.button(
            "Fix the example", icon=":material/science:", on_click=start, args=(running.Request(opening.EXAMPLE),)
        )
        if opened and opened.model:
            st.button("Fix what is open", on_click=start, args=(running.request_for(opened),))
        with st.popover("Open a saved plan", type="tertiary"):
            st.file_uploader("Its JSON file", key="plan_file", on_change=_load)


def card(plan: plans.Plan, index: int) -> None:
    """Its button shows its code."""
    fix = plan.fixes[index]
    with st.container(border=True, gap="xsmall", height="stretch"):
        with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
            st.button(
                plain(f"{fix.kind} {fix.format}"),
                key=f"fix_{index}",
                type="primary" if index == st.session_state["chosen_fix"] else "secondary",
                on_click=st.session_state.update,
                args=({"chosen_fix": index},),
                size="small",
            )
            verdicts.badge("pass" if fix.met else "fail")
        st.text(fix.summary)
        lines = (
            f"Searched: {fix.searched}",
            f"Held out: {fix.held_out or 'nothing'}",
            plans.size_share(plan, fix),
            f"{fix.fp32_matmul_share:.1%} of matmul work in fp32",
            plans.headroom_text(fix),
        )
        st.caption("  \n".join(lines))
