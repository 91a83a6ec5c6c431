"""The frame around every page. It brings the tab up to date, and draws the sidebar and what stands above the page."""

import streamlit as st

from numstab_core.base.phrases import listed
from numstab_core.results.showing.kinds import headline
from numstab_core.service.viewing import View, is_weighed_unasked, unscanned, unweighed
from numstab_core.ui import launch, sidebar
from numstab_core.ui.forms import open_form, uploading
from numstab_core.ui.markdown import plain
from numstab_core.ui.state import address, choices
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import headings, status

_SIDEBAR_PIXELS = 330  # for two columns of links


def begin(title: str, weighs: bool = False) -> View | None:
    """The first call of every page. With `weighs`, the page shows a checkpoint's verdicts, so its model is run."""
    launch.forbid_address_lookups()  # for a server that was started with `streamlit run`
    st.set_page_config(
        page_title=f"{title} · numstab", page_icon="📏", layout="wide", initial_sidebar_state=_SIDEBAR_PIXELS
    )
    choices.carry_to(title)
    tab = this_tab()
    tab.turn_to(title)
    address.follow(tab)
    uploading.take_arrivals()
    address.write(tab)  # before any wait, so that a reload finds a job that has only just begun
    tab.collect()
    open_form.let_go()
    tab.hold()
    address.write(tab)
    with st.sidebar:
        with st.container(gap="xxsmall"):
            st.markdown("### numstab")
            sidebar.links(address.of(tab))
        view, formats = sidebar.choose_view(answer) if (answer := tab.answer()) else (None, [])
    follows = bool(answer and answer.files.recording and title == "Training" and st.session_state.get("follow", True))
    status.watch(follows)
    with st.container():  # always there, so that what follows keeps its place and its state
        status.notices(title)
        if view:
            _caveats(view, follows)
            _further_work(view, formats, weighs)
    return view


def require(title: str, purpose: str, weighs: bool = True) -> View:
    """`begin`, for a page that has nothing to show until something is open."""
    view = begin(title, weighs)
    st.header(f"{title} of {plain(view.run.source)}" if view else title, anchor=False)
    if view is None:
        st.write(f"{purpose} Open a checkpoint, or the example.")
        open_form.open_form()
        st.stop()
    if view.run.table.empty:
        st.write("These results hold no rows to draw. Their findings are on the home page.")
        st.stop()
    return view


def _caveats(view: View, is_followed: bool) -> None:
    if not is_followed:
        headings.changed_files(view.answer)
    if not view.has_tensors and view.run.thresholds != view.whole.thresholds:
        st.info(plain(f"Judged again by the sidebar's thresholds. As it was saved: {headline(view.whole)}"))


def _further_work(view: View, formats: list[str], weighs: bool) -> None:
    if Slot.SOURCE in this_tab().jobs:  # something else is about to be open
        return
    if step := unscanned(view, formats):
        why = plain(f"It has not been scanned in {listed(name for name in formats if name not in view.run.verdicts)}.")
        status.offer(view.answer, step, "Scan it", unasked=True, why=why)
    elif weighs and (step := unweighed(view)):
        why = "Run the model for verdicts that rest on its output, and not only on its weights."
        status.offer(view.answer, step, "Run the model", is_weighed_unasked(view), why)
