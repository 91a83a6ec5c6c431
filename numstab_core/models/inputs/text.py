"""From text to tokens."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from numstab_core.base.errors import NumstabError, one_line
from numstab_core.models.inputs.companions import Companions
from numstab_core.models.inputs.data import Data
from numstab_core.models.inputs.prompt import Example, Inputs, Prompt
from numstab_core.models.inputs.sentences import PROSE

_RANDOM_TOKENS = 32
_PAIR_FORM = "Put a tab between the two, or give a table with the columns query and passage, or question and context."


@dataclass(frozen=True)
class TextStyle:
    """What a task needs of its text."""

    built_in: Sequence[Example] = PROSE
    takes_pairs: bool = False  # a tab then splits a text in two
    needs_pairs: bool = False
    continues: bool = False  # the model writes on, so a prompt goes through its chat template, and a target follows it
    answers: bool = False  # it writes with a decoder of its own, for which a target is the labels
    cut_at: int | None = None  # tokens, where the model's own library cuts longer texts short


def context_length(companions: Companions) -> int:
    """RoBERTa's config counts two positions that no token gets, and its tokenizer does not."""
    limit = getattr(companions.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    stated = getattr(companions.tokenizer, "model_max_length", None)
    return int(stated if stated == limit - 2 else limit if limit > 0 else sys.maxsize)


def text_inputs(companions: Companions, style: TextStyle, prompt: Prompt, data: Data | None) -> Inputs:
    if prompt.image or (prompt.target and not style.answers):
        raise NumstabError(f"{companions.label} takes no {'image' if prompt.image else 'target'}, only text.")
    if companions.tokenizer is None:
        return _random_ids(companions, style, bool(prompt.texts or prompt.target or data))
    if prompt.texts is not None and not (prompt.texts and all("".join(text).strip() for text in prompt.texts)):
        raise NumstabError("The text is empty.")
    typed = [Example(text) if isinstance(text, str) else Example(*text) for text in prompt.texts or ()]
    own = [replace(each, target=each.target or prompt.target or "") for each in (data.examples if data else typed)]
    groups = [[each] for each in own] if data or prompt.apart or not own else [own]
    batches, notes = [_batch(companions, style, group, cut=False) for group in groups], [data.note] if data else []
    if not own or prompt.with_built_in:
        target = None if own else prompt.target
        for example in style.built_in[: prompt.most_built_in]:
            group = [replace(example, target=target or example.target)]
            if (batch := _batch(companions, style, group, cut=True))["input_ids"].numel():  # else its script is unknown
                batches.append(batch)
                groups.append(group)
        notes = [
            "The inputs are your text, then built-in ones."
            if own
            else "The inputs are built in; your own would say more."
        ]
    if style.continues and companions.tokenizer.chat_template:
        notes.append("Each prompt went through the model's chat template.")
    if style.answers and any("labels" not in batch for batch in batches):
        notes.append("The target is the model's own greedy answer.")
    if style.cut_at and any(batch["input_ids"].shape[1] == style.cut_at for batch in batches):
        notes.append(f"Texts are cut at {style.cut_at:,} tokens, as sentence-transformers does for this model.")
    return Inputs(batches, [group[0].label for group in groups], " ".join(notes))


def _random_ids(companions: Companions, style: TextStyle, has_text: bool) -> Inputs:
    if has_text:
        raise NumstabError(f"{companions.label} has no tokenizer files, so it cannot take text. Add tokenizer.json.")
    shape, generator = (1, min(_RANDOM_TOKENS, context_length(companions))), torch.Generator().manual_seed(0)
    ids = torch.randint(companions.config.get_text_config().vocab_size, shape, generator=generator)
    note = "There was no tokenizer, so the input is random token ids, which may hide what real text would show."
    return Inputs([{"input_ids": ids} | ({"labels": ids} if style.answers else {})], ["random token ids"], note)


def _batch(companions: Companions, style: TextStyle, examples: list[Example], cut: bool) -> dict[str, Any]:
    """Padded, if there are several examples. With `cut`, what is past the model's limit is dropped and not refused."""
    tokenizer, limit = companions.tokenizer, context_length(companions)
    most = style.cut_at or (limit if cut and limit < sys.maxsize else None)

    def encoded(what: str, **text: Any) -> dict[str, Any]:
        options = {"return_tensors": "pt", "padding": len(examples) > 1, "truncation": bool(most), "max_length": most}
        found = dict(tokenizer(**text, **options))
        if not (length := found["input_ids"].shape[1]) and not cut:
            raise NumstabError(f"{what} has nothing that the model's tokenizer knows.")
        if length > limit:
            raise NumstabError(f"{what} has {length:,} tokens, and the limit for this model is {limit:,}.")
        return found

    firsts, seconds = zip(*(_strings(tokenizer, style, example) for example in examples), strict=True)
    has_its_own = style.continues and tokenizer.chat_template  # special tokens, that is
    pair = list(seconds) if any(seconds) else None
    batch = encoded(examples[0].origin, text=list(firsts), text_pair=pair, add_special_tokens=not has_its_own)
    if style.answers and all(example.target for example in examples):
        labels = encoded("The target", text_target=[example.target for example in examples])
        batch["labels"] = labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)
    return batch


def _strings(tokenizer: Any, style: TextStyle, example: Example) -> tuple[str, str]:
    """The text, and the second of a pair."""
    text, second = example.text, example.second
    if example.messages and not (style.continues and tokenizer.chat_template):
        raise NumstabError(f"{example.origin} holds a conversation, and this model has no chat template. Give text.")
    if style.takes_pairs and not second:
        text, _, second = text.partition("\t")
    if style.needs_pairs and not second.strip():
        raise NumstabError(f"{example.origin} is one text, and this model takes a pair. {_PAIR_FORM}")
    if not (style.continues or style.answers):
        return text, second
    text = "\n\n".join(filter(None, (text, second)))
    if style.answers:
        return text, ""
    if not tokenizer.chat_template or _is_templated(tokenizer, text):
        return " ".join(filter(None, (text, example.target))), ""
    turns = (("user", text), ("assistant", example.target))
    messages = list(example.messages) or [{"role": role, "content": content} for role, content in turns if content]
    asks = messages[-1]["role"] != "assistant"
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks), ""
    except Exception as error:
        raise NumstabError(f"{example.origin} does not suit the model's chat template: {one_line(error)}") from error


def _is_templated(tokenizer: Any, text: str) -> bool:
    return text.startswith(tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special))
