"""Compares what a GGUF file does to text with what its original does: tokens, special tokens and chat template."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.inputs.built_in_texts import PROSE
from numstab_core.models.inputs.prompts import chat_template
from numstab_core.models.inputs.prompts.chat_template import Conversation
from numstab_core.models.sources.gguf.tokenising import KEY, SENTENCEPIECE, SPACE, pre_tokenizer_of
from numstab_core.models.sources.gguf.vocabulary import (
    CHAT_TEMPLATE,
    END_KEYS,
    ENDS_BY_TEXT,
    TELLING_TEXT,
    added_around,
)

Tokenise = Callable[[Sequence[str]], list[list[int]]]  # by the file, in llama.cpp or as it would
Difference = tuple[str, str]  # the part that differs, and a clause on how

PLAIN_TEXTS = (*(example.text for example in PROSE), TELLING_TEXT)
_LONGEST_CHAT = 100_000  # characters
_TURNS = [
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "Why?"},
]
_TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}, "required": []}}
_CONVERSATIONS = (
    Conversation(_TURNS[:1]),
    Conversation(_TURNS),
    Conversation([{"role": "system", "content": "Be brief."}, *_TURNS[:2]]),
    Conversation(_TURNS[:1], tools=[{"type": "function", "function": _TOOL}]),
)


def token_difference(tokenizer: Any, tokenise: Tokenise, texts: Sequence[str]) -> str:
    """A clause on the texts that the file splits into other tokens than the original does. Empty if there are none."""
    expected = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
    differing = [pair for pair in zip(expected, tokenise(texts), strict=True) if pair[0] != pair[1]]
    if not differing:
        return ""
    original, given = differing[0]
    start = _shared_length(original, given)

    def shown(ids: list[int]) -> str:
        return " ".join(repr(tokenizer.convert_ids_to_tokens(id) if id >= 0 else None) for id in ids[start : start + 3])

    return (
        f"it splits {len(differing):,} of {len(texts):,} texts differently, as into {shown(given)} where the original "
        f"has {shown(original)}"
    )


def stored_differences(metadata: GgufMetadata, tokenizer: Any, ends: list[int]) -> Iterator[Difference]:
    """Yield each way in which the file's vocabulary, special tokens or chat template is not the original's.

    `ends` are the tokens at which the original stops.
    """
    tokens = metadata.get(f"{KEY}tokens", [])
    differences = {
        "vocabulary": _vocabulary_difference(tokens, tokenizer),
        "BOS or EOS around a prompt": _difference_around_a_prompt(metadata, tokens, tokenizer),
        "end of generation": _difference_in_ends(metadata, tokens, tokenizer, ends),
        "chat template": _template_difference(metadata, tokens, tokenizer),
    }
    return ((part, how) for part, how in differences.items() if how)


def _vocabulary_difference(tokens: list[str], tokenizer: Any) -> str:
    """Converters write spaces in added tokens in their own way, and drop those for which the model has no row."""
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if index >= len(tokens):
            return f"it has only {len(tokens):,} tokens" if index < tokenizer.vocab_size else ""
        if tokens[index].replace(" ", SPACE) != token.replace(" ", SPACE):
            return f"its token {index:,} is {tokens[index]!r:.60}, and the original's is {token!r:.60}"
    return ""


def _names(ids: Sequence[int], tokens: list[str]) -> str:
    return " and ".join(f"{tokens[id]:.40}" if 0 <= id < len(tokens) else f"token {id}" for id in ids) or "nothing"


def _id_of(metadata: GgufMetadata, name: str) -> int:
    """The file's BOS or EOS, or else what llama.cpp assumes."""
    default = {"bos": 1, "eos": 2}[name] if metadata.get(f"{KEY}model") == SENTENCEPIECE else 11
    return int(metadata.get(f"{KEY}{name}_token_id", default))


def _difference_around_a_prompt(metadata: GgufMetadata, tokens: list[str], tokenizer: Any) -> str:
    pre_tokenizer = pre_tokenizer_of(metadata)
    usually_adds_bos = metadata.get(f"{KEY}model") == SENTENCEPIECE or bool(pre_tokenizer and pre_tokenizer.adds_bos)
    before = [_id_of(metadata, "bos")] if metadata.get(f"{KEY}add_bos_token", usually_adds_bos) else []
    after = [_id_of(metadata, "eos")] if metadata.get(f"{KEY}add_eos_token") else []
    for side, given, expected in zip(("before", "after"), (before, after), added_around(tokenizer), strict=True):
        if given != expected:
            return f"it puts {_names(given, tokens)} {side} a prompt, and the original puts {_names(expected, tokens)}"
    return ""


def _difference_in_ends(metadata: GgufMetadata, tokens: list[str], tokenizer: Any, ends: list[int]) -> str:
    named = {_id_of(metadata, "eos"), *(int(metadata[key]) for key in END_KEYS if key in metadata)}
    by_text = {index for index, token in enumerate(tokens) if token in ENDS_BY_TEXT}
    missed = [end for end in ends if end not in named | by_text and 0 <= end < len(tokens)]
    if missed:
        return f"llama.cpp would write on past {_names(missed, tokens)}, where the original stops"
    early = sorted(named - by_text - {*ends, tokenizer.eos_token_id})
    return f"llama.cpp would stop at {_names(early, tokens)}, where the original writes on" if early and ends else ""


def _template_difference(metadata: GgufMetadata, tokens: list[str], tokenizer: Any) -> str:
    """Two templates count as the same if they lay out a few conversations alike."""
    template = metadata.get(CHAT_TEMPLATE)
    if not tokenizer.chat_template:
        return ""
    if not template:
        return "the file has none, so llama.cpp falls back on one of its own"
    own = copy.deepcopy(tokenizer)
    own.chat_template = {"default": template, "tool_use": metadata.get(f"{CHAT_TEMPLATE}.tool_use", template)}
    for name in ("bos", "eos"):
        if f"{name}_token" in template and _id_of(metadata, name) < len(tokens):
            setattr(own, f"{name}_token", tokens[_id_of(metadata, name)])
    if template == tokenizer.get_chat_template() and own.special_tokens_map == tokenizer.special_tokens_map:
        return ""
    for expected, given in zip(_laid_out(tokenizer, _CONVERSATIONS), _laid_out(own, _CONVERSATIONS), strict=True):
        if expected is None or given == expected:
            continue
        if given is None:
            return "it fails on a conversation that the original's lays out"
        start = max(_shared_length(expected, given) - 15, 0)
        return f"it writes {given[start : start + 60]!r} where the original's writes {expected[start : start + 60]!r}"
    return ""


def _laid_out(tokenizer: Any, conversations: Sequence[Conversation]) -> list[str | None]:
    """Each conversation as text, or None where the template fails, as many do on a system prompt."""
    try:
        return [rendered.text for rendered in chat_template.render(tokenizer, conversations, _LONGEST_CHAT)]
    except chat_template.TemplateError as error:
        if error.index is None:
            return [None] * len(conversations)
        before, after = conversations[: error.index], conversations[error.index + 1 :]
        return [*_laid_out(tokenizer, before), None, *_laid_out(tokenizer, after)]


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two have in common at their start."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))
