"""The results that this machine has kept, to open again or delete."""

import streamlit as st

from numstab_core.base.phrases import counted, size_text
from numstab_core.service import answer_sentences, requests
from numstab_core.service.serving.store import MOST_ANSWERS, MOST_BYTES, Card
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.state import address
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Notice

_AT_FIRST = 6  # rows that show before "Show all"
_MOST_CHARACTERS = 40  # of an input
_PAGES = {
    requests.OpenRequest: "app.py",
    requests.CompareRequest: "pages/Compare.py",
    requests.DiffRequest: "pages/Compare.py",
    requests.TraceRequest: "pages/Model_run.py",
    requests.PlanRequest: "pages/Fix.py",
    requests.OpenPlanRequest: "pages/Fix.py",
    requests.StabilityRequest: "pages/Stability.py",
    requests.GradcheckRequest: "pages/Gradient_check.py",
}


def recent_results() -> None:
    """List the kept results. Where other machines can reach the server they are other people's, so it lists none."""
    service = this_tab().service
    cards = service.store.cards() if service.access.loopback else []
    if not cards:
        return
    st.subheader("Recent results", anchor=False)
    shown = cards if st.session_state.get("recent:all") else cards[:_AT_FIRST]
    for card in shown:
        _row(card)
    with st.container(horizontal=True, vertical_alignment="center"):
        st.caption(
            f"{counted(len(cards), 'result')} in {size_text(sum(card.bytes for card in cards))}. Beyond "
            f"{MOST_ANSWERS} or {size_text(MOST_BYTES)}, the oldest are deleted.",
            width="content",
        )
        if len(cards) > _AT_FIRST:
            st.toggle("Show all", key="recent:all")
        with st.popover("Delete all", type="tertiary"):
            st.button(f"Delete {counted(len(cards), 'result')}", on_click=_delete, args=tuple(cards))


def _row(card: Card) -> None:
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.button("Show", key=f"recent:{card.token}", size="small", on_click=_show, args=(card,))
        st.markdown(
            f"**{plain(card.subject)}:** {plain(card.sentence)}{_first_input(card)} :gray[{card.saved_at:%d %b, %H.%M}]"
        )
        st.button(
            "",
            icon=":material/delete:",
            help="Delete this result",
            type="tertiary",
            key=f"delete:{card.token}",
            on_click=_delete,
            args=(card,),
        )


def _show(card: Card) -> None:
    tab = this_tab()
    answer = tab.service.store.get(card.token)
    if answer:
        tab.show(answer)
    else:
        tab.notices.append(Notice("error", f"The kept result for {card.subject} is damaged. Ask for it again."))
    address.go_to(_PAGES[type(card.request)] if answer else "app.py")


def _first_input(card: Card) -> str:
    inputs = answer_sentences.describe_inputs(card.request)
    if not inputs:
        return ""
    label, value = next(iter(inputs.items()))
    return f" {plain(label)}: {code(value[:_MOST_CHARACTERS])}"


def _delete(*cards: Card) -> None:
    tab = this_tab()
    for card in cards:
        tab.close(card.token)
        tab.service.store.delete(card.token)
