"""Turns texts, pairs and conversations into batches of tokens, with the model's own tokenizer and chat template."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.models.inputs.built_in_texts import PROSE, long_text
from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import Example, InputOptions, PreparedInputs, blank_note
from numstab_core.models.inputs.prompts import chat_template
from numstab_core.models.inputs.prompts.chat_template import Conversation

_MOST_CHARACTERS = 1_000_000  # of one example. Tokenising takes about 250 bytes of memory for each.
_RANDOM_TOKENS = 32
_LAST_EXACT_IN_FP16 = 2048  # of the positions. The long built-in text goes far enough past it to show their collisions.
LONG_TEXT_TOKENS = 2200
_CHARACTERS_IN_A_TOKEN = 6  # at most, in the built-in texts
_BUILT_IN_NOTE = "The inputs are built in; your own would say more."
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


class _ModelText(NamedTuple):
    """An example as the tokenizer gets it."""

    example: Example
    first: str
    second: str = ""  # of a pair


def context_length(processors: Processors) -> int:
    """The most tokens that the model takes. It is `sys.maxsize` if the config sets no limit."""
    positions = getattr(processors.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    # RoBERTa's config counts two positions that no token gets, and its tokenizer does not.
    if getattr(processors.tokenizer, "model_max_length", None) == positions - 2:
        return int(positions - 2)
    return int(positions) if positions > 0 else sys.maxsize


def token_limit(processors: Processors, style: TextStyle) -> int | None:
    """The most tokens that the model is meant for, if its files say. A model with relative positions takes more."""
    if processors.config is None:
        return None
    limit = min(context_length(processors), style.cut_at or sys.maxsize)
    if limit == sys.maxsize:
        limit = getattr(processors.tokenizer, "model_max_length", limit)
    return limit if limit < sys.maxsize else None


def text_inputs(
    processors: Processors, style: TextStyle, options: InputOptions, data: DataExamples | None
) -> PreparedInputs:
    """Tokenise the user's texts or data, and the built-in texts if there are none or those are asked for too."""
    if options.image or (options.target and not style.answers):
        raise NumstabError(f"{processors.label} takes no {'image' if options.image else 'target'}, only text.")
    if processors.tokenizer is None:
        return _random_ids(processors, style, bool(options.texts or options.target or data), options.input_size)
    given = given_examples(options, data)
    built_in = _built_in_examples(style, options, has_given=bool(given))
    texts, template_note = _model_texts(processors, style, given + built_in)
    given_texts, built_in_texts = texts[: len(given)], texts[len(given) :]

    batches, labels, blank = [], [], []
    is_one_batch = given and not data and not options.apart
    groups = [given_texts] if is_one_batch else [[text] for text in given_texts]
    for group in groups:
        batch = _batch(processors, style, group, cut=False)
        if all(is_blank(processors.tokenizer, text.example) for text in group):
            blank.append(group[0].example.origin)
        else:
            batches.append(batch)
            labels.append(group[0].example.label)
    left_out = blank_note(blank, len(batches), "only characters that the model's tokenizer does not know")
    long_size = _size_of_long_text(processors, style, options) if built_in else None
    for text in built_in_texts:
        batch = _batch(processors, replace(style, cut_at=long_size or style.cut_at), [text], cut=True)
        if batch["input_ids"].numel():  # else the tokenizer does not know its script
            batches.append(batch)
            labels.append(text.example.label)

    if long_size:
        batches.append(_long_batch(processors, style, long_size))
        labels.append(f"the built-in texts in one, with {counted(long_size, 'token')}")

    notes = [data.note] if data else []
    if built_in:
        notes = ["The inputs are your text, then built-in ones." if given else _BUILT_IN_NOTE]
    notes += filter(None, (left_out.strip(), template_note))
    if style.answers and any("labels" not in batch for batch in batches):
        notes.append("The target is the model's own greedy answer.")
    if style.cut_at and any(batch["input_ids"].shape[1] == style.cut_at for batch in batches):
        notes.append(f"Texts are cut at {style.cut_at:,} tokens, as sentence-transformers does for this model.")
    return PreparedInputs(batches, labels, " ".join(notes))


def given_examples(options: InputOptions, data: DataExamples | None) -> list[Example]:
    """The user's examples, from files or as typed. Those without a target get that of `options`."""
    if options.texts is not None and not (options.texts and all("".join(text).strip() for text in options.texts)):
        raise NumstabError("The text is empty.")
    typed = [Example(text) if isinstance(text, str) else Example(*text) for text in options.texts or ()]
    examples = data.examples if data else typed
    return [replace(example, target=example.target or options.target or "") for example in examples]


def _built_in_examples(style: TextStyle, options: InputOptions, has_given: bool) -> list[Example]:
    """The built-in examples to run. The target in `options` goes to them only if the user gave no text for it."""
    if has_given and not options.with_built_in:
        return []
    target = None if has_given else options.target
    return [replace(example, target=target or example.target) for example in style.built_in[: options.most_built_in]]


def _size_of_long_text(processors: Processors, style: TextStyle, options: InputOptions) -> int | None:
    """How many tokens the last built-in input has. None if there is to be no long one."""
    if options.input_size:
        return _checked_size(processors, style, options.input_size)
    limit = token_limit(processors, style) or LONG_TEXT_TOKENS
    is_wanted = options.with_long_text and options.most_built_in is None
    return min(LONG_TEXT_TOKENS, limit) if is_wanted and limit > _LAST_EXACT_IN_FP16 else None


def _checked_size(processors: Processors, style: TextStyle, tokens: int) -> int:
    limit = min(context_length(processors), style.cut_at or sys.maxsize, _MOST_CHARACTERS // _CHARACTERS_IN_A_TOKEN)
    if tokens > limit:
        raise NumstabError(f"input_size is {tokens:,} tokens, and the limit for this model is {limit:,}.")
    return tokens


def _long_batch(processors: Processors, style: TextStyle, tokens: int) -> dict[str, Any]:
    """The built-in texts one after another, cut to this many tokens. It takes the place of a question's passage."""
    text = long_text(tokens * _CHARACTERS_IN_A_TOKEN)
    first = style.built_in[0]
    example = replace(first, second=text) if first.second else replace(first, text=text)
    model_texts, _ = _model_texts(processors, style, [example])
    return _batch(processors, replace(style, cut_at=tokens), model_texts, cut=True)


def _random_ids(processors: Processors, style: TextStyle, has_text: bool, size: int | None) -> PreparedInputs:
    """The input of a model that has no tokenizer."""
    if has_text:
        raise NumstabError(f"{processors.label} has no tokenizer files, so it cannot take text. Add tokenizer.json.")
    shape = (1, _checked_size(processors, style, size) if size else min(_RANDOM_TOKENS, context_length(processors)))
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(processors.config.get_text_config().vocab_size, shape, generator=generator)
    note = "There was no tokenizer, so the input is random token ids, which may hide what real text would show."
    batch = {"input_ids": ids}
    if style.answers:
        batch["labels"] = ids
    return PreparedInputs([batch], labels=["random token ids"], note=note, is_made_up=True)


def _batch(processors: Processors, style: TextStyle, texts: list[_ModelText], cut: bool) -> dict[str, Any]:
    """Tokenise the texts as one padded batch. With `cut`, what is past the model's limit is dropped, not refused."""
    tokenizer = processors.tokenizer
    limit = context_length(processors)
    max_length = style.cut_at
    if not max_length:
        max_length = limit if cut and limit < sys.maxsize else None

    def tokenised(subject: str, **arguments: Any) -> dict[str, Any]:
        encoding = tokenizer(
            **arguments, return_tensors="pt", padding=len(texts) > 1, truncation=bool(max_length), max_length=max_length
        )
        length = encoding["input_ids"].shape[1]
        if length > limit:
            raise NumstabError(f"{subject} has {length:,} tokens, and the limit for this model is {limit:,}.")
        return dict(encoding)

    examples, firsts, seconds = zip(*texts, strict=True)
    template_adds_special_tokens = style.continues and tokenizer.chat_template
    if processors.picture_token_id is not None and not firsts[0].startswith(tokenizer.bos_token or ""):
        template_adds_special_tokens = False  # a processor leaves the first token to its tokenizer, as LLaVA's does
    batch = tokenised(
        examples[0].origin,
        text=list(firsts),
        text_pair=list(seconds) if any(seconds) else None,
        add_special_tokens=not template_adds_special_tokens,
    )
    if style.answers and all(example.target for example in examples):
        labels = tokenised("The target", text_target=[example.target for example in examples])
        batch["labels"] = labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)
    return batch


def is_blank(tokenizer: Any, example: Example) -> bool:
    """Whether the tokenizer turns all of an example's own text into nothing, spaces or its unknown token."""
    text = " ".join([example.text, example.second, *(message["content"] for message in example.messages)])
    if not text.strip():  # a conversation of tool calls alone
        return False
    ids = tokenizer(text[:_MOST_CHARACTERS], add_special_tokens=False)["input_ids"]
    return not tokenizer.decode([token for token in ids if token != tokenizer.unk_token_id]).strip()


def _model_texts(processors: Processors, style: TextStyle, examples: list[Example]) -> tuple[list[_ModelText], str]:
    """Lay each example out as its model takes it. With them come sentences on what a chat template did, if any."""
    tokenizer = processors.tokenizer
    has_template = style.continues and bool(tokenizer.chat_template)
    texts = [_plain_text(style, example, has_template) for example in examples]
    if not has_template:
        return texts, ""
    untemplated = [index for index, text in enumerate(texts) if not _is_templated(tokenizer, text.first)]
    chats, note = rendered_chats(processors, [examples[index] for index in untemplated])
    for index, chat in zip(untemplated, chats, strict=True):
        texts[index] = _ModelText(examples[index], chat)
    return texts, note


def rendered_chats(
    processors: Processors, examples: Sequence[Example], template: str | None = None, picture_token: str = ""
) -> tuple[list[str], str]:
    """Each example as the tokenizer's chat template, or this one, lays it out. With them come sentences on that."""
    conversations = [Conversation(example.as_messages, example.tools) for example in examples]
    try:
        rendered = chat_template.render(processors.tokenizer, conversations, _MOST_CHARACTERS, template, picture_token)
    except chat_template.TemplateError as error:
        where = "" if error.index is None else f" on {examples[error.index].origin}"
        raise NumstabError(f"The chat template of {processors.label} fails{where}: {error}") from error
    for example, chat in zip(examples, rendered, strict=True):
        if chat.drops_text:
            raise NumstabError(
                f"{example.origin} comes out of the chat template of {processors.label} without any of its text. "
                "Check the roles of its turns, and the template."
            )
    note = "Each prompt went through the model's chat template."
    without_tools = sum(chat.drops_tools for chat in rendered)
    if without_tools:
        note += f" It leaves out the tools or tool calls of {counted(without_tools, 'conversation')}."
    return [chat.text for chat in rendered], note


def _plain_text(style: TextStyle, example: Example, has_template: bool) -> _ModelText:
    """An example before any chat template. Raises NumstabError if it is of the wrong kind, or far too long."""
    first, second = example.text, example.second
    if style.cut_at:
        first, second = first[: _MOST_CHARACTERS // 2], second[: _MOST_CHARACTERS // 2]
    in_messages = sum(len(message["content"]) for message in example.messages)
    length = max(len(first) + len(second) + len(example.target), in_messages)
    if length > _MOST_CHARACTERS:
        raise NumstabError(f"{example.origin} has {length:,} characters, and the limit is {_MOST_CHARACTERS:,}.")
    if not first and not has_template:
        raise NumstabError(f"{example.origin} holds a conversation, and this model has no chat template. Give text.")
    if style.takes_pairs and not second:
        first, _, second = first.partition("\t")
    if style.needs_pairs and not second.strip():
        raise NumstabError(f"{example.origin} is one text, and this model takes a pair. {_PAIR_FORM}")
    if not (style.continues or style.answers):
        return _ModelText(example, first, second)
    prompt = "\n\n".join(filter(None, (first, second)))
    if style.answers:
        return _ModelText(example, prompt)
    return _ModelText(example, " ".join(filter(None, (prompt, example.target))))


def _is_templated(tokenizer: Any, text: str) -> bool:
    """Whether the user has put the text through a chat template already, so that it starts with a special token."""
    return text.startswith(tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special))
