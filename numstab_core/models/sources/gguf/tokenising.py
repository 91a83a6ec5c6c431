"""Tokenises text by a GGUF file's vocabulary, as llama.cpp does. `make test-runtimes` holds it to the real thing."""

import math
import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.gguf_model import GgufMetadata

KEY = "tokenizer.ggml."  # the start of each key of a vocabulary
BYTE_LEVEL, SENTENCEPIECE = "gpt2", "llama"  # its two kinds
SPACE = "▁"  # as SentencePiece writes it


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


FOUND_FIRST = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)  # in a text, before it is split


class PreTokenizer(NamedTuple):
    """How llama.cpp splits a text into words, before it merges their bytes."""

    patterns: tuple[str, ...]  # each splits what the one before has left
    takes_whole_words: bool = False  # a word that is a token needs no merges
    adds_bos: bool = False  # unless the file says otherwise


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_A_WORD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = (_ENDINGS, _BEFORE_A_WORD + r"\p{L}+", r"\p{N}{1,3}", _MARKS + r"[\r\n]*", _SPACES)
_QWEN2 = (_ENDINGS, _BEFORE_A_WORD + r"\p{L}+", r"\p{N}", _MARKS + r"[\r\n]*", _SPACES)
_QWEN35 = (_ENDINGS, _BEFORE_A_WORD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_TEKKEN = (
    *(f"{_BEFORE_A_WORD}{_UPPER}*{_LOWER}+", f"{_BEFORE_A_WORD}{_UPPER}+{_LOWER}*"),
    *(r"\p{N}", _MARKS + r"[\r\n/]*", _SPACES),
)
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe": PreTokenizer(("|".join(_LLAMA3),), takes_whole_words=True, adds_bos=True),
    "qwen2": PreTokenizer(("|".join(_QWEN2),)),
    "qwen35": PreTokenizer(("|".join(_QWEN35),)),
    "tekken": PreTokenizer(("|".join(_TEKKEN),), takes_whole_words=True, adds_bos=True),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),  # for a file that names none
}
_OTHER_NAMES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2", "starcoder": "smollm"}


def pre_tokenizer_of(metadata: GgufMetadata) -> PreTokenizer | None:
    """None if the file names one that numstab does not know."""
    name = str(metadata.get(f"{KEY}pre", "default"))
    return PRE_TOKENIZERS.get(_OTHER_NAMES.get(name, name))


def splitter(pre_tokenizer: PreTokenizer) -> Any:
    """The same as a pre-tokenizer of the tokenizers library."""
    from tokenizers import Regex, pre_tokenizers

    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def tokenise(metadata: GgufMetadata, texts: Sequence[str]) -> list[list[int]]:
    """The tokens of each text, with special tokens recognised and none added.

    Raises NumstabError, with a clause, for a kind of tokenizer that numstab does not know.
    """
    kind = metadata.get(f"{KEY}model")
    if kind not in (BYTE_LEVEL, SENTENCEPIECE):
        raise NumstabError(f"its kind, {kind!s:.40}, is not known")
    tokens = metadata[f"{KEY}tokens"]
    ids = {token: index for index, token in enumerate(tokens)}
    plain_tokens = _byte_level(metadata, ids) if kind == BYTE_LEVEL else _sentencepiece(metadata, ids)
    types = metadata.get(f"{KEY}token_type", ())
    special = sorted(
        (token for token, type in zip(tokens, types, strict=False) if token and type in FOUND_FIRST), key=len
    )
    pattern = re.compile(f"({'|'.join(map(re.escape, reversed(special))) or '(?!)'})")

    def tokens_of(text: str) -> list[int]:
        result = []
        for index, piece in enumerate(pattern.split(text)):
            if piece:
                result += [ids[piece]] if index % 2 else plain_tokens(piece)
        return result

    return [tokens_of(text) for text in texts]


def _byte_level(metadata: GgufMetadata, ids: dict[str, int]) -> Callable[[str], list[int]]:
    from tokenizers import Tokenizer, models

    pre_tokenizer = pre_tokenizer_of(metadata)
    if pre_tokenizer is None:
        raise NumstabError(f"its pre-tokenizer, {metadata[f'{KEY}pre']!s:.40}, is not known")
    pairs = (merge.partition(" ")[::2] for merge in metadata.get(f"{KEY}merges", ()))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.takes_whole_words))
    tokenizer.pre_tokenizer = splitter(pre_tokenizer)
    return lambda text: list(tokenizer.encode(text).ids)


def _sentencepiece(metadata: GgufMetadata, ids: dict[str, int]) -> Callable[[str], list[int]]:
    """It joins the two neighbours that make the token with the highest score, again and again."""
    scores = dict(zip(metadata[f"{KEY}tokens"], map(float, metadata.get(f"{KEY}scores", ())), strict=False))
    prefix = SPACE if metadata.get(f"{KEY}add_space_prefix", True) else ""

    def tokens_of(text: str) -> list[int]:
        pieces = list(prefix + text.replace(" ", SPACE))

        def score_at(index: int) -> float:
            """The score for joining a piece with the next."""
            joined = pieces[index] + pieces[index + 1] if index + 1 < len(pieces) else None
            return scores.get(joined, 0.0) if joined in ids else -math.inf

        gains = [score_at(index) for index in range(len(pieces))]
        while max(gains) > -math.inf:
            best = gains.index(max(gains))
            pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
            del gains[best + 1]
            for index in range(max(best - 1, 0), best + 1):
                gains[index] = score_at(index)
        spelled = ([piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
        return [ids.get(token, -1) for tokens in spelled for token in tokens]

    return tokens_of
