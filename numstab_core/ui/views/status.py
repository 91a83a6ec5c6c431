"""What stands above every page: notices, each job's progress, and offers of further work."""

import streamlit as st

from numstab_core.questions.answers import Answer
from numstab_core.questions.requests import FollowUp
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.text import plain

_ALERTS = {"info": st.info, "warning": st.warning, "error": st.error}


def show(page: str) -> None:
    tab = this_tab()
    for notice in tab.notices:
        notice.shown_on = page
        _ALERTS[notice.level](plain(notice.message), icon=f":material/{notice.level}:")
        if notice.pointer:
            st.code(notice.pointer, language=None)
    if tab.jobs:
        _progress()


@st.fragment(run_every=0.4)
def _progress() -> None:
    jobs = this_tab().jobs
    if not jobs or any(job.cancelled or job.ended.is_set() for job in jobs.values()):
        st.rerun()
    for slot, job in jobs.items():
        with st.container(horizontal=True, vertical_alignment="bottom", border=True, wrap=False):
            st.progress(min(max(job.share, 0.0), 1.0), f"**{plain(job.title)}** {plain(job.activity)}")
            st.button("Cancel", on_click=job.cancel, key=f"cancel:{slot}")


def offer(answer: Answer, step: FollowUp, label: str, unasked: bool = False, why: str = "") -> None:
    """Starts a follow-up, or else draws the button that does. There is none while another is running."""
    tab = this_tab()
    if unasked and tab.want(answer, step):
        st.rerun()
    if Slot.FOLLOW_UP not in tab.jobs:
        with st.container(horizontal=True, vertical_alignment="center", width="content"):
            if why:
                st.markdown(why, width="content")
            if st.button(label):
                tab.follow_up(answer, step)
                st.rerun()
