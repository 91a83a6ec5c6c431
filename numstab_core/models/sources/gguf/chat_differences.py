"""Compares a GGUF file's chat template with its original's. They are the same if they lay conversations out alike."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from numstab_core.backends.llama_cpp.llama_model import LlamaCppModel
from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.inputs.prompts import chat_template
from numstab_core.models.inputs.prompts.chat_template import Conversation
from numstab_core.models.sources.gguf.text_differences import id_of, shared_length
from numstab_core.models.sources.gguf.tokenising import KEY
from numstab_core.models.sources.gguf.vocabulary import CHAT_TEMPLATE

_LONGEST_CHAT = 100_000  # characters
_ASKING = {"role": "user", "content": "Name a colour."}
_TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}, "required": []}}
_CONVERSATIONS = (
    Conversation([_ASKING]),
    Conversation([_ASKING, {"role": "assistant", "content": "Blue."}, {"role": "user", "content": "Why?"}]),
    Conversation([{"role": "system", "content": "Be brief."}, _ASKING]),
    Conversation([_ASKING], tools=[{"type": "function", "function": _TOOL}]),
)
_WITHOUT_TOOLS = 3  # of those. llama.cpp's server has a way of its own to list tools.

Chats = Sequence[str | None]  # each conversation as text, or None where the template fails


class ChatComparison:
    """Lays a few conversations out with the original's template, and holds the file's to that."""

    def __init__(self, metadata: GgufMetadata, tokenizer: Any) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer

    @cached_property
    def expected(self) -> Chats:
        return _laid_out(self._tokenizer, _CONVERSATIONS) if self._tokenizer.chat_template else []

    def prompts(self) -> list[str]:
        """The original's conversations as llama.cpp tokenises them, which is without the BOS that it adds itself."""
        return [self._without_bos(chat) for chat in self.expected if chat]

    def by_jinja(self) -> str:
        """A clause on how the file's template differs, if it does, with the variables that llama.cpp gives it."""
        metadata = self._metadata
        template = metadata.get(CHAT_TEMPLATE)
        if not self._tokenizer.chat_template:
            return ""
        if not template:
            return "the file has none, so llama.cpp falls back on one of its own"
        tokens = metadata.get(f"{KEY}tokens", [])
        ids = {f"{name}_token": id_of(metadata, name) for name in ("bos", "eos")}
        variables = {name: tokens[id] for name, id in ids.items() if id < len(tokens)}
        own = self._tokenizer.special_tokens_map
        has_same_variables = all(variables.get(name) == own.get(name) for name in own | variables if name in template)
        if template == self._tokenizer.get_chat_template() and has_same_variables:
            return ""
        for_tools = metadata.get(f"{CHAT_TEMPLATE}.tool_use", template)
        as_tokenizer = SimpleNamespace(
            special_tokens_map=variables, get_chat_template=lambda tools=None: template if tools is None else for_tools
        )
        return self._difference(_laid_out(as_tokenizer, _CONVERSATIONS))

    def in_llama_cpp(self, model: LlamaCppModel) -> str:
        """The same for llama.cpp's own engine. Raises NumstabError, with a clause, if that cannot be run."""
        if not self._tokenizer.chat_template:
            return ""
        return self._difference(
            model.chats([conversation.messages for conversation in _CONVERSATIONS[:_WITHOUT_TOOLS]])
        )

    def _without_bos(self, chat: str) -> str:
        return chat.removeprefix(self._tokenizer.bos_token or "") if self._metadata.get(f"{KEY}add_bos_token") else chat

    def _difference(self, chats: Chats) -> str:
        for original, chat in zip(self.expected, chats, strict=False):
            if original is None:
                continue
            if chat is None:
                return "it fails on a conversation that the original's lays out"
            expected, given = self._without_bos(original), self._without_bos(chat)
            if given != expected:
                start = max(shared_length(expected, given) - 15, 0)
                return f"it writes {given[start:][:60]!r} where the original's writes {expected[start:][:60]!r}"
        return ""


def _laid_out(tokenizer: Any, conversations: Sequence[Conversation]) -> list[str | None]:
    """Many templates fail on a system prompt, which must not hide what they do with the others."""
    try:
        return [rendered.text for rendered in chat_template.render(tokenizer, conversations, _LONGEST_CHAT)]
    except chat_template.TemplateError as error:
        if error.index is None:
            return [None] * len(conversations)
        before, after = conversations[: error.index], conversations[error.index + 1 :]
        return [*_laid_out(tokenizer, before), None, *_laid_out(tokenizer, after)]
