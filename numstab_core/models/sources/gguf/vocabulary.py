"""Turns a Hugging Face tokenizer into the metadata of a GGUF file."""

import json
import re
from typing import Any

import numpy as np

from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.sources.gguf.tokenising import (
    BYTE_LEVEL,
    KEY,
    PRE_TOKENIZERS,
    SENTENCEPIECE,
    SPACE,
    TokenType,
    splitter,
)

CHAT_TEMPLATE = "tokenizer.chat_template"
END_KEYS = tuple(f"{KEY}{name}_token_id" for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
# llama.cpp also stops at tokens with these texts, whatever the file says.
ENDS_BY_TEXT = frozenset(
    """<|im_end|> <|eot_id|> <|eom_id|> <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> <end_of_utterance> </s>
    <eos> <|return|> <|call|> <|calls|> <|flush|> <EOT> _<EOT> [EOT] [EOS] <turn|> <|tool_response>""".split()
)
TEMPLATE_TOKENS = ("bos_token", "eos_token")  # the only special tokens that llama.cpp gives a template by name
# A text that each pre-tokenizer splits in its own way.
TELLING_TEXT = (
    "He said I'LL pay 1234567 or 3.50, and they're (camelCase) at http://a.b/c/\n/d.\n\n"
    "\tx  = 12,   345;\r\n  नमस्ते ที่นี่ 你好 naïve 🙂  \n end"
)
_NEVER_MERGED = -1e9  # the score of a token that no merge makes


def end_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """The tokens at which transformers stops generating."""
    ends = getattr(generation_config, "eos_token_id", None)
    ends = tokenizer.eos_token_id if ends is None else ends
    return [] if ends is None else list(dict.fromkeys(np.ravel(ends).tolist()))


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after it."""
    plain, whole = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (False, True))
    start = whole.index(plain[0]) if plain else len(whole)
    return whole[:start], whole[start + len(plain) :]


def _chat_templates(tokenizer: Any) -> GgufMetadata:
    """The tokenizer's chat template, with any others that it has by name."""
    templates = tokenizer.chat_template or {}
    by_name = dict(templates) if isinstance(templates, dict) else {"default": templates}
    for variable, token in tokenizer.special_tokens_map.items():
        definition = f"{{%- set {variable} = {json.dumps(token, ensure_ascii=False)} %}}"
        for name, template in by_name.items():
            if variable not in TEMPLATE_TOKENS and variable in template:
                by_name[name] = definition + "{{ '' }}" + template  # so that a line break at its start is not trimmed
    metadata: GgufMetadata = {CHAT_TEMPLATE: by_name.pop("default")} if "default" in by_name else {}
    if by_name:
        metadata[f"{CHAT_TEMPLATE}s"] = list(by_name)
    return metadata | {f"{CHAT_TEMPLATE}.{name}": template for name, template in by_name.items()}


def tokenizer_model(tokenizer: Any) -> dict[str, Any]:
    """The "model" of its tokenizer.json, with each merge as a pair. Empty for a tokenizer that has no such file."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model: dict[str, Any] = json.loads(backend.to_str())["model"] if backend else {}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]
    return model | {"merges": merges}


def vocabulary_for(tokenizer: Any, size: int) -> GgufMetadata:
    """The metadata for a tokenizer, in a model with `size` rows of embeddings. `own_tokens` completes it.

    Raises NumstabError, with a clause, if it is of a kind that numstab cannot write.
    """
    model = tokenizer_model(tokenizer)
    if model.get("type") != "BPE":
        raise NumstabError("its tokenizer is not of the BPE kind")
    merges = model["merges"]
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types = np.array([TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)], np.int32)
    for index, added in tokenizer.added_tokens_decoder.items():
        if index < size and (added.special or SPACE not in added.content):  # runs of spaces come from merges
            types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED

    vocabulary: GgufMetadata = {"tokens": tokens, "token_type": types}
    if model.get("byte_fallback"):
        types[[bool(re.fullmatch(r"<0x[0-9A-F]{2}>", token)) for token in tokens]] = TokenType.BYTE
        ranks = {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}
        vocabulary |= {
            "model": SENTENCEPIECE,
            "scores": np.array([ranks.get(token, _NEVER_MERGED) for token in tokens], np.float32),
            "add_space_prefix": np.bool_(tokenizer.tokenize("a")[0].startswith(SPACE)),
        }
    else:
        vocabulary |= {
            "model": BYTE_LEVEL,
            "pre": _pre_tokenizer_name(tokenizer.backend_tokenizer),
            "merges": list(map(" ".join, merges)),
        }
    return {f"{KEY}{key}": value for key, value in vocabulary.items()}


def _pre_tokenizer_name(backend: Any) -> str:
    """llama.cpp's name for the way in which a tokenizer splits text. It is found by trying, as spellings vary."""

    def words(pre_tokenizer: Any) -> list[str]:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(TELLING_TEXT)]

    for name, known in PRE_TOKENIZERS.items():
        if backend.pre_tokenizer and words(splitter(known)) == words(backend.pre_tokenizer):
            return name
    raise NumstabError("its tokenizer splits text in a way for which numstab knows no name in llama.cpp")


def own_tokens(tokenizer: Any, tokens: list[str], ends: list[int]) -> GgufMetadata:
    """What a fine-tune may change without changing the vocabulary: its special tokens and its chat templates.

    `ends` are the tokens at which the model stops.
    """
    before, after = added_around(tokenizer)
    ends = [end for end in ends if 0 <= end < len(tokens)]
    eos = next(iter(ends), None) if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    other_ends = sorted((end for end in ends if end != eos), key=lambda end: tokens[end] in ENDS_BY_TEXT)
    bos = before[0] if before else tokenizer.bos_token_id
    ids = {
        "bos": eos if bos is None else bos,  # llama.cpp would otherwise pick an ordinary token
        "eos": eos,
        **dict(zip(("eot", "eom"), other_ends, strict=False)),
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
    }
    known: GgufMetadata = {
        f"{name}_token_id": np.uint32(id) for name, id in ids.items() if id is not None and id < len(tokens)
    }
    known |= {"add_bos_token": np.bool_(bool(before)), "add_eos_token": np.bool_(bool(after))}
    return {f"{KEY}{key}": value for key, value in known.items()} | _chat_templates(tokenizer)
