"""Decides which columns of a data set hold its text, and refuses to guess where that is in doubt."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.models.inputs.prompt import Example
from numstab_core.models.inputs.prompts import conversations

# The names that public data sets give their columns, the likeliest first.
_TEXT = """query question problem sentence1 premise prompt instruction text sentence input inputs content document
    article caption source""".split()
_SECOND = "passage context document article sentence2 hypothesis text_pair input text".split()
_TARGET = "target targets completion response output summary".split()
_CONVERSATION = "messages conversations conversation chat dialogue dialog prompt chosen".split()
_REPLY = ("completion", "chosen")  # what follows a conversation that ends with the user's turn
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_IDENTIFIER = re.compile(r"(.*[_ ])?(id|uuid|hash|url|path)")  # columns that are long without being text
_MOST_WORDS_IN_A_LABEL = 3  # such as "Report 3.pdf"
_OFTEN_A_LABEL = "source"  # of where a row came from. Only in translation is it the text.
_MOST_NAMED = 12


class DataRow(NamedTuple):
    """One row of a table, or one JSON object."""

    values: dict[str, Any]  # by column
    origin: str  # such as "Line 3 of prompts.csv"


@dataclass(frozen=True)
class _TextColumns:
    text: str
    second: str | None
    target: str | None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.text, self.second, self.target)))


def is_known_column(name: str) -> bool:
    return name.strip().lower() in (*_TEXT, *_CONVERSATION)


def examples_from(records: Sequence[DataRow]) -> list[Example]:
    """Make an example of each record. Records with the same columns are read in the same way."""
    records = [DataRow({name.strip().lower(): value for name, value in row.items()}, origin) for row, origin in records]
    examples = [_conversation(record) for record in records]
    alike: dict[frozenset[str], list[DataRow]] = defaultdict(list)
    for record, conversation in zip(records, examples, strict=True):
        if conversation is None:
            alike[frozenset(record.values)].append(record)
    columns = {names: _text_columns(group) for names, group in alike.items()}
    return [
        conversation or _text_example(record, columns[frozenset(record.values)])
        for record, conversation in zip(records, examples, strict=True)
    ]


def _conversation(record: DataRow) -> Example | None:
    """The record as a conversation, or None if it holds none."""
    values, origin = record
    turns_by_column = {name: conversations.turns_in(values.get(name)) for name in (*_CONVERSATION, *_REPLY)}
    column = next((name for name in _CONVERSATION if turns_by_column[name]), None)
    if column is None:
        return None
    columns = [column]
    messages = conversations.messages_from(turns_by_column[column], origin)
    reply = next((name for name in _REPLY if name != column and values.get(name)), None)
    if reply and messages[-1]["role"] != "assistant":
        columns.append(reply)
        messages += conversations.messages_from(turns_by_column[reply] or [_as_turn(values[reply])], origin)
    if column == "chosen" and messages[0]["role"] == "assistant" and isinstance(values.get("prompt"), str):
        columns.insert(0, "prompt")
        messages.insert(0, {"role": "user", "content": values["prompt"]})
    return _with_context(Example(messages=tuple(messages), origin=origin, columns=tuple(columns)), record)


def _as_turn(reply: Any) -> Any:
    return {"role": "assistant", "content": reply} if isinstance(reply, str) else reply


def _with_context(example: Example, record: DataRow) -> Example:
    """Add the system prompt, the earlier turns and the tools that a record keeps in columns of their own."""
    values = record.values
    columns, earlier = list(example.columns), []
    system = next((name for name in _SYSTEM if values.get(name) and isinstance(values[name], str)), None)
    if system and not any(message["role"] == "system" for message in example.messages):
        columns.append(system)
        earlier.append({"role": "system", "content": values[system]})
    history = conversations.history_from(values.get("history"), record.origin)
    if history:
        columns.append("history")
        earlier += history
    tools_column = next((name for name in _TOOLS if values.get(name)), None)
    tools = conversations.tools_from(values[tools_column], record.origin) if tools_column else ()
    columns += filter(None, [tools_column])
    ignored = [name for name, value in values.items() if name not in columns and _has_words(_joined(value))]
    example = replace(example, tools=tools, columns=tuple(columns), ignored_columns=tuple(ignored))
    if not earlier and not tools:
        return example
    # A model without a chat template gets the earlier turns in front of the text.
    text = "\n\n".join([*(message["content"] for message in earlier), example.text]) if example.text else ""
    return replace(example, text=text, messages=(*earlier, *example.as_messages))


def _text_columns(records: Sequence[DataRow]) -> _TextColumns:
    """The likeliest columns that hold the real text of these records, which all have the same columns."""
    names = list(records[0].values)
    candidates = [name for name in _TEXT if name in names]
    if candidates[1:] and _OFTEN_A_LABEL in candidates:
        candidates.remove(_OFTEN_A_LABEL)
    for text in candidates:
        others = [name for name in names if name != text]
        second = next((name for name in _SECOND if name in others), None)
        target = next((name for name in _TARGET if name in others), None)
        columns = _TextColumns(text, second, target)
        if _holds_the_text(columns, records):
            return columns
    named = listed([repr(name[:30]) for name in names[:_MOST_NAMED]] or ["nothing"])
    if candidates:
        raise NumstabError(
            f"{records[0].origin} has {named}, and {candidates[0]!r} seems to be a label and not the text. "
            "Which column holds the prompts? Keep only that one, and call it text."
        )
    raise NumstabError(
        f"{records[0].origin} has no column called text, prompt, query or question: it has {named}. "
        "Which one holds the prompts? Call it text. A table names its columns in its first line."
    )


def _holds_the_text(columns: _TextColumns, records: Sequence[DataRow]) -> bool:
    """False if the prompts look like labels or ids, while a column that would be ignored has more to say."""
    prompts = [_joined([values[columns.text], values.get(columns.second or "")]) for values, _ in records]
    is_repeated = 2 * len(set(prompts)) <= len(prompts)
    is_label = is_repeated or sum(map(_word_count, prompts)) <= _MOST_WORDS_IN_A_LABEL * len(prompts)
    if columns.text == _OFTEN_A_LABEL and is_label and not columns.target:
        return False
    if columns.text != _OFTEN_A_LABEL and not is_label:
        return True
    no_rivals = (*columns.names, *_SYSTEM, *_TOOLS, "history", _OFTEN_A_LABEL)
    ignored = (name for name in records[0].values if name not in no_rivals and not _IDENTIFIER.fullmatch(name))
    rival_lengths = (sum(len(_joined(values[name])) for values, _ in records) for name in ignored)
    return max(rival_lengths, default=0) <= 2 * sum(map(len, prompts))


def _word_count(text: str) -> int:
    """Count words roughly. In scripts that have no spaces, two characters count as a word."""
    return max(len(text.split(maxsplit=100)), len(re.findall(r"[\u0e00-\uffff]", text[:200])) // 2)


def _has_words(text: str) -> bool:
    return _word_count(text) > _MOST_WORDS_IN_A_LABEL


def _joined(value: Any) -> str:
    return " ".join(_strings_in(value))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _text_example(record: DataRow, columns: _TextColumns) -> Example:
    def cell(column: str | None) -> str:
        value = record.values[column] if column else None
        if not isinstance(value, str | None):
            raise NumstabError(f"{record.origin} has a {type(value).__name__} where its {column} should be a string.")
        return (value or "").strip()

    text, second = cell(columns.text), cell(columns.second)
    is_class_number = isinstance(record.values.get(columns.target or ""), int | float)
    target = "" if is_class_number else cell(columns.target)
    if not text:
        raise NumstabError(f"{record.origin} has an empty text.")
    return _with_context(Example(text, second, target, origin=record.origin, columns=columns.names), record)
