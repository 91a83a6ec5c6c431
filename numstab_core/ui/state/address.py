"""Keeps the page's address and its tab in step, so that a reload or a link gives the same answers and jobs."""

import math
import time

import streamlit as st

from numstab_core.service.addresses import COMMAND_LINE, TOKEN_PREFIX, address_of, request_at
from numstab_core.service.answers import Answer
from numstab_core.service.requests import CompareRequest, DiffRequest, OpenRequest, TraceRequest
from numstab_core.ui.state.tab import Notice, Slot, Tab, slot_of

Address = dict[str, str]  # query parameters

_SIDE_SLOTS = (Slot.PLAN, Slot.STABILITY, Slot.GRADIENT)
# "source" says what is open, and each slot's key has its answer's token. "also" has the tokens of the other sources
# that are open, and "job" those of the jobs that are running, joined by hyphens.
_KEYS = ("source", Slot.SOURCE, *_SIDE_SLOTS, "also", "job")
_NEXT_PAGE = "next_page"  # in the session
_STALE_SECONDS = 3  # for so long, an earlier address may come from a link or a message that was already on its way
_STOPPED = "The work that this link was waiting for is no longer running. If its result is not here, ask again."
_GONE = "This link is to a result that has since been closed or deleted. Ask for it again."


def of(tab: Tab) -> Address:
    """The address that names what the tab has open, and its jobs."""
    access = tab.service.access
    address = {}
    answer = tab.answer()
    source_job = tab.jobs.get(Slot.SOURCE)
    if answer:
        address["source"] = address_of(answer.request, answer.token, access)
        if not address["source"].startswith(TOKEN_PREFIX):
            address[Slot.SOURCE.value] = answer.token
    elif source_job and isinstance(source_job.work, OpenRequest | CompareRequest | DiffRequest | TraceRequest):
        address["source"] = address_of(source_job.work, source_job.token, access)
    for slot in _SIDE_SLOTS:
        side_answer = tab.answer(slot)
        if side_answer:
            address[slot.value] = side_answer.token
    if access.loopback:  # elsewhere a link is passed on, and must give away no more than it shows
        address["also"] = "-".join(token for token in tab.opened if not answer or token != answer.token)
    address["job"] = "-".join(job.token for job in tab.jobs.values())
    return {key: value for key, value in address.items() if value}


def go_to(page: str) -> None:
    """Have the run that follows this callback turn to another page, with the same answers and jobs."""
    st.session_state[_NEXT_PAGE] = page


def turn_if_asked(tab: Tab) -> None:
    """Do what `go_to` asked for. That comes before anything is drawn, so that the page being left sends no poll."""
    if _NEXT_PAGE in st.session_state:
        st.switch_page(st.session_state.pop(_NEXT_PAGE), query_params=of(tab))


def write(tab: Tab) -> None:
    """Make the browser's address name what the tab holds."""
    address = of(tab)
    shown = _address_in_browser()
    left_at = _times_left()
    for earlier, when in left_at.items():
        if when == math.inf:
            left_at[earlier] = time.monotonic()
    left_at[frozenset(address.items())] = math.inf
    changed = {key: value for key, value in address.items() if shown.get(key) != value}
    if changed:
        st.query_params.update(changed)  # all at once, as each change is an entry in the browser's history
    for key in shown.keys() - address.keys():
        del st.query_params[key]


def follow(tab: Tab) -> None:
    """Make the tab show what the browser's address names: a new one after a reload, or an earlier one after Back."""
    address = _address_in_browser()
    left_at = _times_left()
    if not left_at and not address and tab.service.access.granted:
        address = {"source": COMMAND_LINE}
    key = frozenset(address.items())
    is_new = key not in left_at
    if is_new or time.monotonic() >= left_at[key] + _STALE_SECONDS:
        left_at[key] = math.inf
        _restore(tab, address, is_new)


def _address_in_browser() -> Address:
    return {str(key): st.query_params[key] for key in _KEYS if st.query_params.get(key)}


def _times_left() -> dict[frozenset[tuple[str, str]], float]:
    """When this tab moved on from each address that it has had. For the present one, that is infinity."""
    times: dict[frozenset[tuple[str, str]], float] = st.session_state.setdefault("addresses", {})
    return times


def _restore(tab: Tab, address: Address, is_new: bool) -> None:
    """Show the answers and watch the jobs that an address names. Only a new address says what has gone."""
    service = tab.service
    job_tokens = _tokens(address, "job")
    jobs = [service.jobs[token] for token in job_tokens if token in service.jobs]
    finished = _kept_answers(tab, [token for token in job_tokens if token not in service.jobs])
    awaited_slots = {slot_of(job.work) for job in jobs} | {slot_of(answer.request) for answer in finished}
    for other in _kept_answers(tab, _tokens(address, "also")):
        tab.opened.setdefault(other.token, other)
    if "source" in address:
        _restore_source(tab, address, may_ask=is_new and Slot.SOURCE not in awaited_slots)
    for slot in _SIDE_SLOTS:
        if slot in address:
            side_answer = service.store.get(address[slot])
            if side_answer:
                tab.show(side_answer)
            elif is_new:
                tab.notices.append(Notice("warning", _GONE))
    if is_new and job_tokens and not jobs and not finished and not tab.jobs:
        tab.notices.append(Notice("info", _STOPPED))
    for answer in finished:
        tab.show(answer)
    for job in jobs:
        tab.watch(job)


def _restore_source(tab: Tab, address: Address, may_ask: bool) -> None:
    """Show the kept answer for `?source=`. If there is none, ask for it again where the address says how."""
    access = tab.service.access
    source = address["source"]
    is_token = source.startswith(TOKEN_PREFIX)
    token = source.removeprefix(TOKEN_PREFIX) if is_token else address.get(Slot.SOURCE, "")
    answer = tab.service.store.get(token)
    if answer and source in (address_of(answer.request, answer.token, access), TOKEN_PREFIX + answer.token):
        tab.show(answer)
    elif may_ask and is_token:
        tab.notices.append(Notice("error", _GONE))
    elif may_ask:
        tab.ask(request_at(source, access))


def _tokens(address: Address, key: str) -> list[str]:
    return [token for token in address.get(key, "").split("-") if token]


def _kept_answers(tab: Tab, tokens: list[str]) -> list[Answer]:
    answers = [tab.service.store.get(token) for token in tokens]
    return [answer for answer in answers if answer]
