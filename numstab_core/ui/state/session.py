"""What a browser session has open."""

import secrets
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import streamlit as st

from numstab_core.files.sources.checkpoint import Source
from numstab_core.results.run import Run
from numstab_core.tensors.comparing.matching import Pair
from numstab_core.tensors.converting.tradeoffs import Sensitivity

TOKEN_PREFIX = "open:"


def new_token() -> str:
    return TOKEN_PREFIX + secrets.token_urlsafe(12)


@dataclass(eq=False)
class Opened:
    run: Run
    source: Source | None = None  # the tensors themselves, which saved results do not have
    pairs: dict[str, Pair] = field(default_factory=dict)  # the same, for a comparison
    variants: dict[str, Run] = field(default_factory=dict)  # a model's run under each recipe and format
    model: str | None = None  # the hub id or folder, if there is a model that can be run
    inputs: dict[str, Any] = field(default_factory=dict)  # the text, target and image that it was run on
    sensitivities: dict[str, Sensitivity] = field(default_factory=dict)  # of that model, by the text it was given
    follows: Callable[[], Run | None] | None = None  # gives a recording anew, if its file has grown
    address: str = field(default_factory=new_token)  # what `?source=` says to open it again
    scratch: TemporaryDirectory[str] | None = None  # an upload's temporary folder, which goes when nothing refers to it
    identity: str = field(default_factory=new_token)  # differs when the same address is opened again


# What cannot be opened again from its address stays reachable by it while any session holds it. Streamlit
# keeps a session for two minutes after its tab closes, which is what lets an upload survive a reload.
_BY_TOKEN: weakref.WeakValueDictionary[str, Opened] = weakref.WeakValueDictionary()


def everything() -> dict[str, Opened]:
    opened: dict[str, Opened] = st.session_state.setdefault("opened", {})
    return opened


def current() -> Opened | None:
    return everything().get(st.session_state.get("current", ""))


def find(address: str) -> Opened | None:
    return everything().get(address) or _BY_TOKEN.get(address)


def add(items: list[Opened]) -> None:
    """Open these, and show the first."""
    for item in items:
        everything()[item.address] = item
        if item.address.startswith(TOKEN_PREFIX):
            _BY_TOKEN[item.address] = item
    st.session_state["current"] = items[0].address


def close_current() -> None:
    everything().pop(st.session_state["current"], None)
    st.session_state.pop("view", None)
    st.session_state["current"] = next(reversed(everything()), "")
