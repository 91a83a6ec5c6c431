"""Turns a conversation in OpenAI's or ShareGPT's layout into messages for a chat template."""

import ast
import json
from contextlib import suppress
from typing import Any

from numstab_core.base.errors import NumstabError

Message = dict[str, Any]

_ROLE_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "text")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose whole text is a call, as JSON
_PICTURE_TYPES = ("image", "image_url", "input_image")
_LOCATION_KEYS = ("image_url", "image", "url", "path")
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")


def turns_in(value: Any) -> list[Any]:
    """The turns in a column's value, or an empty list if it holds none. A table's cell has them as JSON."""
    if isinstance(value, str):
        value = _parsed(value) if value.startswith("[") else None
        is_conversation = isinstance(value, list) and all(_role_of(turn) for turn in value)
        return value if is_conversation else []
    return value if isinstance(value, list) else []


def messages_from(turns: list[Any], origin: str) -> list[Message]:
    """Give each turn a `role`, a string as `content`, and its `tool_calls`. Nothing is dropped in silence.

    A turn with pictures also gets its `parts` in order: texts, and images with the `location` that the data gives.
    """
    messages = [_message(turn, origin) for turn in turns]
    if not any(message["content"].strip() or message.keys() & {"tool_calls", "parts"} for message in messages):
        raise NumstabError(f"{origin} has an empty conversation.")
    return messages


def history_from(value: Any, origin: str) -> list[Message]:
    """The earlier turns of Alpaca's layout, which are pairs of a question and its answer."""
    history = _parsed(value)
    if not isinstance(history, list) or not history:
        return []
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": said} for pair in history for role, said in zip(roles, pair, strict=True)]
    return messages_from(history, origin)


def tools_from(value: Any, origin: str) -> tuple[dict[str, Any], ...]:
    """The tools that a conversation offers, as JSON schemas of functions."""
    tools = _parsed(value) or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise NumstabError(f"{origin} has tools that are not a list of objects.")
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def _role_of(turn: Any) -> str | None:
    roles = (turn.get(key) for key in _ROLE_KEYS) if isinstance(turn, dict) else ()
    return next((role.lower() for role in roles if isinstance(role, str)), None)


def _message(turn: Any, origin: str) -> Message:
    role = _role_of(turn)
    if role is None or turn.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls", "function_call")):
        raise NumstabError(f"{origin} has messages that are not a list of objects with a role and a text as content.")
    content = next((turn[key] for key in _CONTENT_KEYS if turn.get(key) is not None), "")
    calls = as_list(turn.get("tool_calls") or turn.get("function_call"))
    if role in _CALLING_ROLES:
        role, content, calls = "assistant", "", as_list(content)
    parts = [_part(part, origin) for part in (content if isinstance(content, list) else [content])]
    texts = [part["text"] for part in parts if part["type"] == "text"]
    message: Message = {"role": _ROLES.get(role, role), "content": "\n".join(texts)}
    if len(texts) < len(parts):
        message["parts"] = parts
    if calls:
        message["tool_calls"] = [_tool_call(call, origin) for call in calls]
    return message | {key: turn[key] for key in _KEPT_KEYS if turn.get(key) is not None}


def _part(part: Any, origin: str) -> dict[str, Any]:
    """One part of a message's content: a text or an image."""
    if isinstance(part, dict) and (part.get("type") in _PICTURE_TYPES or ("type" not in part and part.get("image"))):
        return {"type": "image", "location": picture_location(part)}
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type", "object") if isinstance(part, dict) else type(part).__name__
        if kind == "text":
            raise NumstabError(
                f"{origin} has a message with a text part that holds no text. Give it one, or remove it."
            )
        raise NumstabError(f"{origin} has a message with a part of type {kind}, which numstab cannot run.")
    return {"type": "text", "text": text}


def picture_location(value: Any) -> str | None:
    """The path or the URL in an image part, or in an entry of a column of pictures. None if it has none."""
    if not isinstance(value, dict):
        return value.strip() or None if isinstance(value, str) else None
    if isinstance(value.get("base64"), str):
        return f"data:;base64,{value['base64'].rpartition(',')[2]}"
    return picture_location(next((value[key] for key in _LOCATION_KEYS if value.get(key)), None))


def _tool_call(call: Any, origin: str) -> dict[str, Any]:
    """A call as chat templates take it, with its arguments as an object and not as a string of JSON."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise NumstabError(f"{origin} has a tool call that is not an object with a name and arguments.")
    own_id = {"id": call["id"]} if "id" in call else {}
    arguments = _parsed(function.get("arguments", {}))
    return own_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def as_list(value: Any) -> list[Any]:
    """The items of a list, which a table's cell spells as JSON. Any other value is one item, or none if it is empty."""
    value = _parsed(value)
    return value if isinstance(value, list) else [value] if value else []


def _parsed(value: Any) -> Any:
    """The value that a string spells, as JSON or as the Python literal that pandas writes. All else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, str) and value.startswith(("[{'", "[['")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value)))
    return value
