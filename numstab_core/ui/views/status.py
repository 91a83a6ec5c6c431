"""What stands above every page: notices, each job's progress, and offers of further work."""

import streamlit as st

from numstab_core.service.answers import Answer
from numstab_core.service.requests import FollowUp
from numstab_core.ui.markdown import plain
from numstab_core.ui.state import browser, following
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot

_JOB_SECONDS = 0.4  # between polls while a job runs
_FOLLOW_SECONDS = 2.0  # between looks at a recording that is followed
_ALERTS = {"info": st.info, "warning": st.warning, "error": st.error}


def notices(page: str) -> None:
    for notice in this_tab().notices:
        notice.shown_on = page
        _ALERTS[notice.level](plain(notice.message), icon=f":material/{notice.level}:")
        if notice.pointer:
            st.code(notice.pointer, language=None)


def watch(follows: bool) -> None:
    """Show the jobs' progress, and redraw the page when one has ended or a followed recording has grown.

    It must be the page's first element. A tick that is under way when the user switches pages draws on an emptied page,
    and anywhere else that crashes Streamlit's front end.
    """
    has_jobs = bool(this_tab().jobs)
    seconds = None
    if has_jobs:
        seconds = _JOB_SECONDS
    elif follows:
        seconds = _FOLLOW_SECONDS
    browser.poll(lambda: _tick(has_jobs, follows), seconds)


def _tick(had_jobs: bool, follows: bool) -> None:
    tab = this_tab()
    jobs = tab.jobs
    ended = any(job.is_over for job in jobs.values())
    if ended or had_jobs != bool(jobs) or (follows and following.reread_if_grown(tab)):
        st.rerun()
    for slot, job in jobs.items():
        with st.container(horizontal=True, vertical_alignment="bottom", border=True, wrap=False):
            st.progress(min(max(job.share_done, 0.0), 1.0), f"**{plain(job.title)}** {plain(job.activity)}")
            st.button("Cancel", on_click=job.cancel, key=f"cancel:{slot}")


def offer(answer: Answer, step: FollowUp, label: str, unasked: bool = False, why: str = "") -> None:
    """Start a follow-up if it may run `unasked`, or else draw its button. There is none while another is running."""
    tab = this_tab()
    if unasked and tab.follow_up_unasked(answer, step):
        st.rerun()
    if Slot.FOLLOW_UP not in tab.jobs:
        with st.container(horizontal=True, vertical_alignment="center", width="content"):
            if why:
                st.markdown(why, width="content")
            if st.button(label):
                tab.follow_up(answer, step)
                st.rerun()
