"""The frame around every page. It brings the tab up to date, and draws the sidebar and what stands above the page."""

from pathlib import Path

import streamlit as st

from numstab_core.base.phrases import listed
from numstab_core.results.showing.kinds import headline
from numstab_core.service.viewing import View, missing_blame, missing_scan, missing_sensitivity, runs_model_unasked
from numstab_core.ui import launch, sidebar
from numstab_core.ui.forms import open_form, uploading
from numstab_core.ui.markdown import plain
from numstab_core.ui.state import address, choices
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot, Tab
from numstab_core.ui.views import headings, status

_SIDEBAR_PIXELS = 330  # for two columns of links


def begin(
    title: str, runs_model: bool = False, follows_recording: bool = False, draws_view: bool = True
) -> View | None:
    """Draw the frame of a page, and return the view of what is open, if anything is. Every page calls this first.

    With `runs_model`, the page shows a checkpoint's verdicts, so its model is run to judge it by its output.
    With `follows_recording`, the page is redrawn as an open recording grows, unless the user has turned that off.
    Without `draws_view`, the page has an answer of its own, and gets no warnings about what is open.
    """
    launch.forbid_address_lookups()  # for a server that was started with `streamlit run`
    st.set_page_config(
        page_title=f"{title} · numstab", page_icon="📏", layout="wide", initial_sidebar_state=_SIDEBAR_PIXELS
    )
    st.html(Path(__file__).with_name("style.css"))
    choices.carry_to(title)
    tab = this_tab()
    address.turn_if_asked(tab)
    _bring_up_to_date(tab, title)
    with st.sidebar:
        with st.container(gap="xxsmall"):
            st.markdown("### numstab")
            sidebar.links(address.of(tab))
        answer = tab.answer()
        view, formats = sidebar.choose_view(answer) if answer else (None, [])
    may_grow = bool(answer and answer.files.recording)
    is_following = follows_recording and may_grow and bool(st.session_state.get("follow", True))
    status.watch(is_following)
    with st.container(key="notices"):  # always there, so that what follows keeps its place and its state
        status.notices(title)
        if view and draws_view:
            _caveats(view, is_following)
            _offer_follow_ups(view, formats, runs_model)
    return view


def require(title: str, purpose: str, runs_model: bool = True) -> View:
    """Like `begin`, for a page that needs something open. Without that, it draws the form that opens, and stops."""
    view = begin(title, runs_model)
    st.header(f"{title} of {plain(view.run.source)}" if view else title, anchor=False)
    if view is None:
        st.write(f"{purpose} Open a checkpoint, or the example.")
        open_form.open_form()
        st.stop()
    if view.run.table.empty:
        if not missing_blame(view):
            st.write("These results hold no rows to draw. Their findings are on the home page.")
        st.stop()
    return view


def _bring_up_to_date(tab: Tab, title: str) -> None:
    """Take in the browser's address, the files that have arrived, and the jobs that have ended."""
    tab.turn_to(title)
    address.follow(tab)
    uploading.take_arrivals()
    address.write(tab)  # before any wait, so that a reload finds a job that has only just begun
    tab.collect_jobs()
    open_form.clear_used_files()
    tab.hold()
    address.write(tab)


def _caveats(view: View, is_following: bool) -> None:
    if not is_following:
        headings.changed_files(view.answer)
    if not view.has_tensors and view.run.thresholds != view.full_run.thresholds:
        st.info(plain(f"Judged again by the sidebar's thresholds. As it was saved: {headline(view.full_run)}"))


def _offer_follow_ups(view: View, formats: list[str], runs_model: bool) -> None:
    """Start or offer the work that the view lacks: first a scan in the chosen formats, then a run of its model."""
    if Slot.SOURCE in this_tab().jobs:  # something else is about to be open
        return
    scan = missing_scan(view, formats)
    if scan:
        why = plain(f"It has not been scanned in {listed(name for name in formats if name not in view.run.verdicts)}.")
        status.offer(view.answer, scan, "Scan it", unasked=True, why=why)
        return
    blame = missing_blame(view)
    if blame:
        why = plain(f"{view.variant} has its verdict, but its ops have not been traced.")
        status.offer(view.answer, blame, "Trace them", unasked=True, why=why)
    model_run = missing_sensitivity(view) if runs_model else None
    if model_run:
        why = "Run the model for verdicts that rest on its output, and not only on its weights."
        status.offer(view.answer, model_run, "Run the model", unasked=runs_model_unasked(view), why=why)
