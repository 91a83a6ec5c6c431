"""Renders a model's chat template in a process of its own, within limits of time and memory.

A template is a program that comes with the model. Jinja's sandbox keeps it from files, but not from looping for ever
or from building a string of gigabytes. Run as a script, this file is that process, and imports nothing of numstab's.
"""

import faulthandler
import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A real template renders a conversation in under a millisecond, and a megabyte in a few.
_SECONDS, _SECONDS_PER_CONVERSATION, _SECONDS_PER_MEGABYTE = 3, 0.01, 0.2
_MEMORY_BYTES = 1 << 30  # beyond what the conversations take
_TIMED_OUT = b"Timeout ("  # as faulthandler reports it
_PROBE = "numstabprobe{}x"  # stands for a message's text, to see whether a template writes that


class Conversation(NamedTuple):
    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()


class Rendered(NamedTuple):
    text: str
    drops_tools: bool  # the template has no place for the conversation's tools or tool calls
    drops_text: bool  # it writes the text of no message at all


class TemplateError(Exception):
    """The template failed on the conversation at `index`, or on all of them if that is None."""

    def __init__(self, cause: str, index: int | None = None) -> None:
        super().__init__(cause)
        self.index = index


def render(
    tokenizer: Any,
    conversations: Sequence[Conversation],
    most_characters: int,
    template: str | None = None,
    picture_token: str = "",
) -> list[Rendered]:
    """Do what `tokenizer.apply_chat_template` does to each. One that ends with the user's turn asks for an answer.

    A message's content goes to the template as a string or as a list of parts, whichever that can read. In a string,
    `picture_token` stands for a picture. `template` replaces the tokenizer's own.
    """
    if not conversations:
        return []
    request = {
        "template": template or tokenizer.get_chat_template(),
        "tool_template": template or tokenizer.get_chat_template(tools=[]),
        "picture_token": picture_token,
        "special_tokens": tokenizer.special_tokens_map,
        "conversations": conversations,
        "most_characters": most_characters,
    }
    # -P keeps this file's folder off the path, where its neighbours could hide other modules.
    done = subprocess.run([sys.executable, "-P", __file__], input=json.dumps(request).encode(), capture_output=True)
    if _TIMED_OUT in done.stderr:
        raise TemplateError("it takes seconds where a template takes milliseconds, and was stopped")
    if done.returncode:
        raise TemplateError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed")
    reply = json.loads(done.stdout)
    if "error" in reply:
        raise TemplateError(reply["error"], reply["index"])
    return [Rendered(*fields) for fields in reply["rendered"]]


def _serve() -> None:
    """Answer one request from standard input."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a fifth of the time
    from transformers.utils.chat_template_utils import render_jinja_template

    content = sys.stdin.buffer.read()
    request = json.loads(content)

    def text_of(messages: list[Any], tools: list[Any]) -> str:
        result: Any = render_jinja_template(
            conversations=[messages],
            tools=tools or None,
            chat_template=request["tool_template" if tools else "template"],
            add_generation_prompt=messages[-1]["role"] != "assistant",
            **request["special_tokens"],
        )
        text: str = result[0][0]  # the first of the texts, which come with their masks
        if len(text) > request["most_characters"]:
            raise ValueError(f"it makes {len(text):,} characters, and the limit is {request['most_characters']:,}")
        return text

    _limit_this_process(len(request["conversations"]), len(content))
    rendered: list[Rendered] = []
    try:
        for given, tools in request["conversations"]:
            messages, drops_text = _in_readable_form(given, tools, text_of, request["picture_token"])
            text = text_of(messages, tools)
            calls = (call for message in messages for call in message.get("tool_calls", ()))
            drops_calls = any(str(call["function"]["name"]) not in text for call in calls)
            drops_tools = drops_calls or (bool(tools) and text == text_of(messages, []))
            rendered.append(Rendered(text, drops_tools, drops_text))
    except Exception as error:  # a template can raise anything
        cause = "it ran out of memory" if isinstance(error, MemoryError) else str(error)[:300]
        json.dump({"error": cause, "index": len(rendered)}, sys.stdout)
    else:
        json.dump({"rendered": rendered}, sys.stdout)


def _in_readable_form(
    messages: list[Any], tools: list[Any], text_of: Callable[[list[Any], list[Any]], str], picture_token: str
) -> tuple[list[Any], bool]:
    """The messages in the form of which the template writes the most, and whether that is nothing.

    Templates want strings, or lists of parts, or those for all but the system's turn. Given another form, one raises,
    another writes a list as Python does, and a third silently writes no text.
    """
    probes = [_PROBE.format(index) for index in range(len(messages))]

    def probes_written(roles_with_parts: set[str]) -> int:
        marked = (
            message | {"content": probe, "parts": [{"type": "text", "text": probe}]}
            for message, probe in zip(messages, probes, strict=True)
        )
        try:
            text = text_of([_in_form(message, roles_with_parts, picture_token) for message in marked], tools)
        except Exception:  # if it does so for every form, the real messages will show why
            return 0
        is_printed_as_list = any(f"'text': {probe!r}" in text for probe in probes)
        return 0 if is_printed_as_list else sum(probe in text for probe in probes)

    roles = {message["role"] for message in messages}
    forms = [set(), roles, roles - {"system"}]
    if any("parts" in message for message in messages):  # only a list lets the template write a picture in its own way
        forms = [roles, roles - {"system"}, set()]
    best_form, most_written = forms[0], 0
    for form in forms:
        written = probes_written(form)
        if written > most_written:
            best_form, most_written = form, written
        if written == len(messages):
            break
    return [_in_form(message, best_form, picture_token) for message in messages], most_written == 0


def _in_form(message: dict[str, Any], roles_with_parts: set[str], picture_token: str) -> dict[str, Any]:
    parts = message.get("parts") or [{"type": "text", "text": message["content"]}]
    content: Any
    if message["role"] in roles_with_parts:
        content = [part if part["type"] == "text" else {"type": "image"} for part in parts]
    else:
        content = "\n".join(filter(None, (part.get("text", picture_token) for part in parts)))
    return {key: value for key, value in message.items() if key != "parts"} | {"content": content}


def _limit_this_process(conversations: int, size: int) -> None:
    """End the process when its time is up, even inside one long call. On Linux, limit its memory too."""
    seconds = _SECONDS + _SECONDS_PER_CONVERSATION * conversations + _SECONDS_PER_MEGABYTE * size / 1e6
    faulthandler.dump_traceback_later(seconds, exit=True)
    if sys.platform == "linux":
        import resource

        import psutil

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        wanted = psutil.Process().memory_info().vms + _MEMORY_BYTES + 4 * size
        if soft == resource.RLIM_INFINITY or wanted < soft:
            resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))


if __name__ == "__main__":
    _serve()
