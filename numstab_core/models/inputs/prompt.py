"""The inputs as a user gives them, as single examples, and as batches."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError

Place = str | os.PathLike[str]
_LABEL_LETTERS = 80


@dataclass(frozen=True)
class Example:
    """One prompt, pair, picture, sound or set of arrays."""

    text: str = ""
    second: str = ""  # of a pair: the passage for a query, or the context for a question
    target: str = ""
    messages: tuple[dict[str, str], ...] = ()
    file: Path | None = None
    origin: str = "The text"  # as the subject of a message, such as "Line 3 of prompts.txt"
    columns: tuple[str, ...] = ()  # from which its texts were taken

    @property
    def label(self) -> str:
        if self.file:
            return self.file.name
        text = " ".join((self.messages[-1]["content"] if self.messages else f"{self.text} {self.second}").split())
        return text if len(text) <= _LABEL_LETTERS else f"{text[: _LABEL_LETTERS - 1]}…"


@dataclass(frozen=True)
class Prompt:
    """The inputs as a user gave them."""

    text: Any = None  # a string, or a list of them or of pairs for one padded batch; or ready-made inputs
    target: str | None = None
    image: Place | None = None
    with_loss: bool = False
    apart: bool = False  # each text is a batch of its own
    with_built_in: bool = False  # those follow the texts
    data: Place | Sequence[Place] | None = None  # files or folders
    most_built_in: int | None = None  # for an analysis that runs each batch many times
    axes: tuple[tuple[str, int], ...] = ()  # sizes for a graph's free axes, where its inputs are made up

    def __post_init__(self) -> None:
        if self.data is not None and (self.text is not None or self.image):
            raise NumstabError(f"Give either data or {'an image' if self.image else 'other inputs'}, not both.")

    @property
    def texts(self) -> list[Any] | None:
        texts: list[Any] | None = [self.text] if isinstance(self.text, str) else self.text
        return texts

    @property
    def is_ready_made(self) -> bool:
        texts = self.texts
        return texts is not None and not (isinstance(texts, list) and all(map(_is_text, texts)))


def _is_text(item: Any) -> bool:
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    return all(isinstance(part, str) for part in (item if is_pair else [item]))


@dataclass(frozen=True)
class Inputs:
    batches: list[Any]  # as `subject_of` takes them
    labels: list[str]  # one for each batch
    note: str = ""  # where they come from, for the evidence
    is_made_up: bool = False  # some or all of them, from a graph's declared shapes
