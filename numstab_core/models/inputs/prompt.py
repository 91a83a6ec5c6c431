"""The inputs as a user gives them, as single examples, and as batches."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import first_of

DataPath = str | os.PathLike[str]
MOST_EXAMPLES = 10_000
_LABEL_LETTERS = 80


class Picture(NamedTuple):
    """A picture that goes with a text. It is read only when it is needed, since thousands would fill the memory."""

    name: str  # empty for one that a data file holds itself
    read: Callable[[], Any]  # gives a PIL image
    file: Path | None = None


@dataclass(frozen=True)
class Example:
    """One prompt, pair, picture, sound or set of arrays."""

    text: str = ""
    second: str = ""  # of a pair: the passage for a query, or the context for a question
    target: str = ""
    messages: tuple[dict[str, Any], ...] = ()  # of a conversation, as transformers' chat templates take them
    tools: tuple[dict[str, Any], ...] = ()  # that its assistant may call
    pictures: tuple[Picture, ...] = ()  # one for each image among its messages' `parts`
    file: Path | None = None
    origin: str = "The text"  # as the subject of a message, such as "Line 3 of prompts.txt"
    columns: tuple[str, ...] = ()  # from which its texts were taken
    ignored_columns: tuple[str, ...] = ()  # that hold text too

    @property
    def as_messages(self) -> tuple[dict[str, Any], ...]:
        """Its conversation, or else its text as the user's turn and its target as the answer."""
        turns = {"user": "\n\n".join(filter(None, (self.text, self.second))), "assistant": self.target}
        return self.messages or tuple({"role": role, "content": said} for role, said in turns.items() if said)

    @property
    def label(self) -> str:
        """A short name for tables: its file's name, or its picture's and the start of its last text."""
        if self.file:
            return self.file.name
        texts = [message["content"] for message in self.messages if message["content"]]
        text = " ".join((texts[-1] if texts else f"{self.text} {self.second}").split())
        if self.pictures:
            text = ": ".join(filter(None, (self.pictures[0].name, text)))
        return text if len(text) <= _LABEL_LETTERS else f"{text[: _LABEL_LETTERS - 1]}…"


@dataclass(frozen=True)
class InputOptions:
    """The inputs as a user gave them."""

    text: Any = None  # a string, or a list of them or of pairs for one padded batch; or ready-made inputs
    target: str | None = None
    image: DataPath | None = None
    with_loss: bool = False
    apart: bool = False  # each text is a batch of its own
    with_built_in: bool = False  # the built-in inputs are run too, after the texts
    data: DataPath | Sequence[DataPath] | None = None  # files or folders
    most_built_in: int | None = None  # for an analysis that runs each batch many times
    axes: tuple[tuple[str, int], ...] = ()  # sizes for a graph's free axes, where its inputs are made up
    made_up_batches: int = 4  # for a graph, if nothing supplies its inputs
    input_size: int | None = None  # of the largest built-in input: tokens, pixels on a side, or seconds
    with_long_text: bool = True  # whether the built-in texts end with a long one, if no `input_size` asks for it
    with_built_in_pictures: bool = True  # whether a vision-language model gets those, beside the built-in texts
    with_small_pictures: bool = False  # for a diffusers model, in an analysis that runs each picture dozens of times
    ignores_other_variants: bool = False  # of a diffusers model's weights, where the answer is only for the widest

    def __post_init__(self) -> None:
        if self.input_size is not None:
            if type(self.input_size) is not int or self.input_size < 1:
                raise NumstabError(f"input_size must be a whole number above 0, not {self.input_size!r}.")
            if self.data is not None or self.image or (self.text is not None and not self.with_built_in):
                raise NumstabError("input_size is for the built-in inputs. With your own, give one of that size.")
        if self.data is not None and self.image:
            raise NumstabError("Give either data or an image, not both.")
        if self.is_ready_made:
            self.check_data_is_alone()

    def check_data_is_alone(self) -> None:
        """Raise NumstabError if there is text beside the data. Only pictures, for a model that takes both, allow it."""
        if self.data is not None and self.text is not None:
            raise NumstabError("Give either data or other inputs, not both.")

    @property
    def texts(self) -> list[Any] | None:
        texts: list[Any] | None = [self.text] if isinstance(self.text, str) else self.text
        return texts

    @property
    def is_ready_made(self) -> bool:
        """Whether `text` holds the model's own arguments, such as tensors, and no texts or pairs."""
        texts = self.texts
        return texts is not None and not (isinstance(texts, list) and all(map(_is_text, texts)))


def _is_text(item: Any) -> bool:
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return all(isinstance(part, str) for part in (item if is_pair else [item]))


@dataclass(frozen=True)
class PreparedInputs:
    """The batches that a model is run on, with what a report says of them."""

    batches: list[Any]  # each a tensor, a tuple of arguments or a dict of keyword arguments
    labels: list[str]  # one for each batch
    note: str = ""  # where they come from, for the evidence
    is_made_up: bool = False  # some or all of them: from a graph's declared shapes, or as random token ids


def check_example_count(examples: int, name: str) -> None:
    """Raise NumstabError if the file or folder `name` has too many examples."""
    if examples > MOST_EXAMPLES:
        raise NumstabError(f"There are more than {MOST_EXAMPLES:,} examples in {name}, which is the limit.")


def blank_note(blank: Sequence[str], others: int, meaning: str) -> str:
    """A sentence on the inputs that were left out as `blank`. Raises NumstabError if there are no `others`.

    `meaning` is what blank means for their kind, such as "silent". Any format survives such an input.
    """
    if not blank:
        return ""
    if not others:
        subject = f"{blank[0]} is" if len(blank) == 1 else f"All {len(blank):,} inputs, such as {blank[0]}, are"
        raise NumstabError(f"{subject} {meaning}, which says nothing about a model. Give real inputs.")
    return f" Left out as {meaning}: {first_of(blank)}."
