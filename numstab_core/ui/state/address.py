"""Keeps the page's address and its tab in step, so that a reload or a link gives the same answers and jobs."""

import streamlit as st

from numstab_core.questions.addresses import COMMAND_LINE, TOKEN_PREFIX, address_of, request_at
from numstab_core.questions.requests import Compare, Open, Trace
from numstab_core.ui.state.tab import Notice, Slot, Tab, slot_of

_BESIDE = (Slot.PLAN, Slot.STABILITY, Slot.GRADIENT)
_KEYS = ("source", Slot.SOURCE, *_BESIDE, "job")
_GONE = "This link is to a result that has since been closed or deleted. Ask for it again."


def of(tab: Tab) -> dict[str, str]:
    access, address = tab.service.access, {}
    if answer := tab.answer():
        address["source"] = address_of(answer.request, answer.token, access)
        if not address["source"].startswith(TOKEN_PREFIX):
            address[Slot.SOURCE.value] = answer.token
    elif (job := tab.jobs.get(Slot.SOURCE)) and isinstance(job.work, Open | Compare | Trace):
        address["source"] = address_of(job.work, job.token, access)
    address |= {slot.value: found.token for slot in _BESIDE if (found := tab.answer(slot))}
    return address | ({"job": "-".join(job.token for job in tab.jobs.values())} if tab.jobs else {})


def _in_the_browser() -> dict[str, str]:
    return {str(key): st.query_params[key] for key in _KEYS if st.query_params.get(key)}


def write(tab: Tab) -> None:
    address, shown = of(tab), _in_the_browser()
    st.session_state["addresses"].add(frozenset(address.items()))
    for key in map(str, _KEYS):
        if key not in address:
            st.query_params.pop(key, None)
        elif address[key] != shown.get(key):
            st.query_params[key] = address[key]


def follow(tab: Tab) -> None:
    """One that this tab wrote is never news, though a link that was drawn a moment ago can bring it back."""
    address = _in_the_browser()
    if "addresses" not in st.session_state and not address and tab.service.access.granted:
        address = {"source": COMMAND_LINE}
    known = st.session_state.setdefault("addresses", set())
    if frozenset(address.items()) in known:
        return
    known.add(frozenset(address.items()))
    tokens = list(filter(None, address.get("job", "").split("-")))
    jobs = [tab.service.jobs[token] for token in tokens if token in tab.service.jobs]
    ended = list(filter(None, (tab.service.store.get(token) for token in tokens if token not in tab.service.jobs)))
    awaited = {*(slot_of(job.work) for job in jobs), *(slot_of(answer.request) for answer in ended)}
    if source := address.get("source"):
        _open(tab, source, address.get(Slot.SOURCE, ""), is_awaited=Slot.SOURCE in awaited)
    for token in filter(None, map(address.get, _BESIDE)):
        if answer := tab.service.store.get(token):
            tab.show(answer)
        else:
            tab.notices.append(Notice("warning", _GONE))
    for answer in ended:
        tab.show(answer)
    for job in jobs:
        tab.watch(job)


def _open(tab: Tab, source: str, token: str, is_awaited: bool) -> None:
    access = tab.service.access
    answer = tab.service.store.get(source.removeprefix(TOKEN_PREFIX) if source.startswith(TOKEN_PREFIX) else token)
    if answer and source in (address_of(answer.request, answer.token, access), TOKEN_PREFIX + answer.token):
        tab.show(answer)
    elif not is_awaited and source.startswith(TOKEN_PREFIX):
        tab.notices.append(Notice("error", _GONE))
    elif not is_awaited:
        tab.ask(request_at(source, access))
