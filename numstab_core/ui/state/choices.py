"""Where a widget's value lives: in the address for a page's choices, and in the session for a form's fields."""

from collections.abc import Hashable
from typing import Any, Literal

import streamlit as st

# Of one of Home's questions, in the address of the page that it leads to.
Topic = Literal["fp16", "port", "onnx", "gguf", "pictures", "stalled"]
TOPIC_KEY = "about"


def linked(key: str, default: Any, owner: Hashable = None) -> dict[str, Any]:
    """The options for a widget whose value lives in the address, and whose default changes with what is open.

    A widget that was left at its default follows the default. A choice belongs to its `owner`, such as an answer:
    another owner starts from its own default, and the choice returns with the first.
    """
    state = st.session_state
    earlier_owner, earlier_default = state.get(f"{key}:belongs", (owner, default))
    choice_by_owner = state.setdefault(f"{key}:aside", {})
    if key in state:
        choice_by_owner[earlier_owner] = state[key]
    if earlier_owner != owner:
        state[key] = choice_by_owner.get(owner, default)
    elif earlier_default != default and key in state and state[key] == earlier_default:
        state[key] = default
    state[f"{key}:belongs"] = owner, default
    return {"key": key, "bind": "query-params"}


def kept(key: str, default: Any) -> dict[str, Any]:
    """The options for a form's field, which keeps its value while it is hidden or its page is away."""
    st.session_state.setdefault(key, default)
    return {"key": key, "persist_state": "session"}


def is_about(topic: Topic) -> bool:
    """Whether the user came to this page by Home's question on that topic."""
    return st.query_params.get(TOPIC_KEY) == topic


def prepare_for(topic: Topic, fields: dict[str, str]) -> None:
    """Set a form's fields as the user arrives with this topic, and leave them alone from then on.

    Call it before the form is filled from a request, which after a reload must have the last word.
    """
    if is_about(topic) and st.session_state.get("topic") != topic:
        st.session_state.update(fields, topic=topic)


def forget_topic() -> None:
    st.session_state.pop("topic", None)


def carry_to(page: str) -> None:
    """Bring the last page's linked choices to this one, and keep them in the address.

    Streamlit strips them from the first run of a new page. A second run gets the address whole, and sends it back.
    """
    state = st.session_state
    earlier_page = state.get("page", page)
    state["page"] = page
    if earlier_page != page:
        state["page:turned"] = True
        st.rerun()
    if state.pop("page:turned", False):
        st.query_params.update()
