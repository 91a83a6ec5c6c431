"""Compares what a GGUF file does to text with what its original does: its vocabulary, and its special tokens."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any

from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.inputs.built_in_texts import PROSE
from numstab_core.models.sources.gguf.tokenising import (
    BYTE_LEVEL,
    FOUND_FIRST,
    KEY,
    SENTENCEPIECE,
    SPACE,
    TokenType,
    pre_tokenizer_of,
)
from numstab_core.models.sources.gguf.vocabulary import (
    END_KEYS,
    ENDS_BY_TEXT,
    TELLING_TEXT,
    added_around,
    tokenizer_model,
)

Tokenise = Callable[[Sequence[str]], list[list[int]]]  # by the file, in llama.cpp or as it would
Difference = tuple[str, str]  # the part that differs, and a clause on how

PLAIN_TEXTS = (*(example.text for example in PROSE), TELLING_TEXT)
_MOST_WORDS, _WORDS_IN_A_TEXT = 32_000, 16  # of the vocabulary's own, which are tokenised on both sides


def plain_texts(tokenizer: Any) -> list[str]:
    """Texts without special tokens, which a faithful file splits as the original does."""
    return [*PLAIN_TEXTS, *vocabulary_texts(tokenizer)]


def vocabulary_texts(tokenizer: Any) -> list[str]:
    """Texts that list the vocabulary's own words."""
    added = tokenizer.get_added_vocab()
    spellings = (token.lstrip(f"Ġ{SPACE}") for token in tokenizer.get_vocab() if token not in added)
    words = sorted({word for word in spellings if word.isascii() and word.isalpha()})
    words = words[:: len(words) // _MOST_WORDS + 1]
    return [" ".join(words[start : start + _WORDS_IN_A_TEXT]) for start in range(0, len(words), _WORDS_IN_A_TEXT)]


def texts_with_added_tokens(tokenizer: Any) -> list[str]:
    """A text for each added token that takes the spaces beside it, or needs them. A GGUF file cannot say so."""
    added = tokenizer.added_tokens_decoder.values()
    return [
        f"a {token.content} b{token.content}c" for token in added if token.lstrip or token.rstrip or token.single_word
    ]


def token_difference(tokenizer: Any, tokenise: Tokenise, texts: Sequence[str]) -> str:
    """A clause on the texts that the file splits into other tokens than the original does. Empty if there are none."""
    if not texts:
        return ""
    expected = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
    differing = [pair for pair in zip(expected, tokenise(texts), strict=True) if pair[0] != pair[1]]
    if not differing:
        return ""
    original, given = differing[0]
    start = shared_length(original, given)

    def shown(ids: list[int]) -> str:
        return " ".join(repr(tokenizer.convert_ids_to_tokens(id) if id >= 0 else None) for id in ids[start : start + 3])

    return (
        f"it splits {len(differing):,} of {len(texts):,} texts differently, as into {shown(given)} where the original "
        f"has {shown(original)}"
    )


def stored_differences(metadata: GgufMetadata, tokenizer: Any, ends: list[int]) -> Iterator[Difference]:
    """Yield each way in which the file's vocabulary or special tokens are not the original's.

    `ends` are the tokens at which the original stops.
    """
    tokens = metadata.get(f"{KEY}tokens", [])
    differences = {
        "vocabulary": _vocabulary_difference(tokens, tokenizer),
        "list of merges": _difference_in_merges(metadata, tokenizer),
        "set of special tokens": _difference_in_types(metadata, tokens, tokenizer),
        "BOS or EOS around a prompt": _difference_around_a_prompt(metadata, tokens, tokenizer),
        "end of generation": _difference_in_ends(metadata, tokens, tokenizer, ends),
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


def _difference_in_merges(metadata: GgufMetadata, tokenizer: Any) -> str:
    expected = [" ".join(merge) for merge in tokenizer_model(tokenizer)["merges"]]
    given = metadata.get(f"{KEY}merges", [])
    if metadata.get(f"{KEY}model") != BYTE_LEVEL or not expected or given == expected:
        return ""
    same = shared_length(expected, given)
    return f"it has {len(given):,}, and the original {len(expected):,}, of which only the first {same:,} are the same"


def _difference_in_types(metadata: GgufMetadata, tokens: list[str], tokenizer: Any) -> str:
    """Both sides find some tokens in a text before they split it. Runs of spaces come out the same either way."""
    added, known = tokenizer.added_tokens_decoder, len(tokenizer)
    for index, (token, type) in enumerate(zip(tokens[:known], metadata.get(f"{KEY}token_type", ()), strict=False)):
        if not token.strip(f" {SPACE}"):
            continue
        if type in FOUND_FIRST and index not in added:
            return f"{token!r:.60} is a special token in the file, and an ordinary one in the original"
        if type == TokenType.NORMAL and index in added and len(token) > 1 and SPACE not in token:
            return f"{token!r:.60} is an ordinary token in the file, so llama.cpp would cut it into pieces"
    return ""


def _names(ids: Sequence[int], tokens: list[str]) -> str:
    return " and ".join(f"{tokens[id]:.40}" if 0 <= id < len(tokens) else f"token {id}" for id in ids) or "nothing"


def id_of(metadata: GgufMetadata, name: str) -> int:
    """The file's BOS or EOS, or else what llama.cpp assumes."""
    default = {"bos": 1, "eos": 2}[name] if metadata.get(f"{KEY}model") == SENTENCEPIECE else 11
    return int(metadata.get(f"{KEY}{name}_token_id", default))


def _difference_around_a_prompt(metadata: GgufMetadata, tokens: list[str], tokenizer: Any) -> str:
    pre_tokenizer = pre_tokenizer_of(metadata)
    usually_adds_bos = metadata.get(f"{KEY}model") == SENTENCEPIECE or bool(pre_tokenizer and pre_tokenizer.adds_bos)
    before = [id_of(metadata, "bos")] if metadata.get(f"{KEY}add_bos_token", usually_adds_bos) else []
    after = [id_of(metadata, "eos")] if metadata.get(f"{KEY}add_eos_token") else []
    for side, given, expected in zip(("before", "after"), (before, after), added_around(tokenizer), strict=True):
        if given != expected:
            return f"it puts {_names(given, tokens)} {side} a prompt, and the original puts {_names(expected, tokens)}"
    return ""


def _difference_in_ends(metadata: GgufMetadata, tokens: list[str], tokenizer: Any, ends: list[int]) -> str:
    named = {id_of(metadata, "eos"), *(int(metadata[key]) for key in END_KEYS if key in metadata)}
    by_text = {index for index, token in enumerate(tokens) if token in ENDS_BY_TEXT}
    missed = [end for end in ends if end not in named | by_text and 0 <= end < len(tokens)]
    if missed:
        return f"llama.cpp would write on past {_names(missed, tokens)}, where the original stops"
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    added_as_text = {index for index in by_text - special if index >= tokenizer.vocab_size}  # as by a fine-tune
    for_infill = {int(metadata[key]) for key in END_KEYS if key in metadata and "fim_" in key}
    markers = {index for index in for_infill if index in tokenizer.added_tokens_decoder}
    early = sorted(((named - by_text - markers) | added_as_text) - {*ends, tokenizer.eos_token_id})
    return f"llama.cpp would stop at {_names(early, tokens)}, where the original writes on" if early and ends else ""


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items the two have in common at their start."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))
