"""Keeps the page's address and its tab in step, so that a reload or a link gives the same answers and jobs."""

import math
import time
from typing import NoReturn

import streamlit as st

from numstab_core.service.addresses import COMMAND_LINE, TOKEN_PREFIX, address_of, request_at
from numstab_core.service.requests import CompareRequest, DiffRequest, OpenRequest, TraceRequest
from numstab_core.ui.state import polling
from numstab_core.ui.state.tab import Notice, Slot, Tab, slot_of

_BESIDE = (Slot.PLAN, Slot.STABILITY, Slot.GRADIENT)
_KEYS = ("source", Slot.SOURCE, *_BESIDE, "also", "job")
_STALE_SECONDS = 3  # for so long, an earlier address may come from a link or a message that was already on its way
_STOPPED = "The work that this link was waiting for is no longer running. If its result is not here, ask again."
_GONE = "This link is to a result that has since been closed or deleted. Ask for it again."


def of(tab: Tab) -> dict[str, str]:
    access, address = tab.service.access, {}
    if answer := tab.answer():
        address["source"] = address_of(answer.request, answer.token, access)
        if not address["source"].startswith(TOKEN_PREFIX):
            address[Slot.SOURCE.value] = answer.token
    elif (job := tab.jobs.get(Slot.SOURCE)) and isinstance(
        job.work, OpenRequest | CompareRequest | DiffRequest | TraceRequest
    ):
        address["source"] = address_of(job.work, job.token, access)
    address |= {slot.value: found.token for slot in _BESIDE if (found := tab.answer(slot))}
    if access.loopback:  # elsewhere a link is passed on, and must give away no more than it shows
        address["also"] = "-".join(token for token in tab.opened if not answer or token != answer.token)
    address["job"] = "-".join(job.token for job in tab.jobs.values())
    return {key: value for key, value in address.items() if value}


def go_to(page: str, tab: Tab) -> NoReturn:
    """Turns to another page, with the same answers and jobs."""
    polling.stop()
    st.switch_page(page, query_params=of(tab))


def _in_the_browser() -> dict[str, str]:
    return {str(key): st.query_params[key] for key in _KEYS if st.query_params.get(key)}


def _left_at() -> dict[frozenset[tuple[str, str]], float]:
    """When this tab moved on from each address that it has had. For the present one, that is never."""
    times: dict[frozenset[tuple[str, str]], float] = st.session_state.setdefault("addresses", {})
    return times


def write(tab: Tab) -> None:
    address, shown, left_at = of(tab), _in_the_browser(), _left_at()
    left_at.update({earlier: time.monotonic() for earlier, when in left_at.items() if when == math.inf})
    left_at[frozenset(address.items())] = math.inf
    if changed := {key: value for key, value in address.items() if shown.get(key) != value}:
        st.query_params.update(changed)  # all at once, as each change is an entry in the browser's history
    for key in shown.keys() - address.keys():
        del st.query_params[key]


def follow(tab: Tab) -> None:
    """Shows what the address names. It is a new one after a reload, and one of the tab's own after Back."""
    address, left_at = _in_the_browser(), _left_at()
    if not left_at and not address and tab.service.access.granted:
        address = {"source": COMMAND_LINE}
    is_new = (key := frozenset(address.items())) not in left_at
    if not is_new and time.monotonic() < left_at[key] + _STALE_SECONDS:
        return
    left_at[key] = math.inf
    store, tokens = tab.service.store, _tokens(address, "job")
    jobs = [tab.service.jobs[token] for token in tokens if token in tab.service.jobs]
    ended = list(filter(None, (store.get(token) for token in tokens if token not in tab.service.jobs)))
    awaited = {*(slot_of(job.work) for job in jobs), *(slot_of(answer.request) for answer in ended)}
    for other in filter(None, map(store.get, _tokens(address, "also"))):
        tab.opened.setdefault(other.token, other)
    if source := address.get("source"):
        _open(tab, source, address.get(Slot.SOURCE, ""), is_awaited=Slot.SOURCE in awaited or not is_new)
    for token in filter(None, map(address.get, _BESIDE)):
        if answer := store.get(token):
            tab.show(answer)
        elif is_new:
            tab.notices.append(Notice("warning", _GONE))
    if is_new and tokens and not jobs and not ended and not tab.jobs:
        tab.notices.append(Notice("info", _STOPPED))
    for answer in ended:
        tab.show(answer)
    for job in jobs:
        tab.watch(job)


def _tokens(address: dict[str, str], key: str) -> list[str]:
    return list(filter(None, address.get(key, "").split("-")))


def _open(tab: Tab, source: str, token: str, is_awaited: bool) -> None:
    access = tab.service.access
    answer = tab.service.store.get(source.removeprefix(TOKEN_PREFIX) if source.startswith(TOKEN_PREFIX) else token)
    if answer and source in (address_of(answer.request, answer.token, access), TOKEN_PREFIX + answer.token):
        tab.show(answer)
    elif not is_awaited and source.startswith(TOKEN_PREFIX):
        tab.notices.append(Notice("error", _GONE))
    elif not is_awaited:
        tab.ask(request_at(source, access))
