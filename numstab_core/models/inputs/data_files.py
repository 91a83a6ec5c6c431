"""Reads the files and folders of `--data` as examples. See docs/data.md."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.models.inputs.prompt import DataPath, Example, check_example_count
from numstab_core.models.inputs.prompts.files import read_prompts
from numstab_core.models.inputs.vision.picture_files import PICTURE_SUFFIXES

_MOST_COLUMNS_NAMED = 8


class Medium(StrEnum):
    """The kind of input that a model takes, or that a file holds."""

    TEXT = "text"
    PICTURES = "pictures"
    PICTURES_WITH_TEXT = "pictures with text"
    SOUND = "sound"
    ARRAYS = "arrays"


SUFFIXES = {
    Medium.TEXT: (".txt", ".jsonl", ".json", ".csv", ".tsv"),
    Medium.PICTURES: PICTURE_SUFFIXES,
    Medium.SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3"),
    Medium.ARRAYS: (".npz", ".safetensors", ".npy"),
}
SUFFIXES[Medium.PICTURES_WITH_TEXT] = (*SUFFIXES[Medium.TEXT], *SUFFIXES[Medium.PICTURES])

_ABOUT_THE_DATA = re.compile(
    r"(licen[cs]e|readme|notice)\b.*|(dataset_\w+|state|metadata|\w*config)\.json", re.IGNORECASE
)


@dataclass(frozen=True)
class DataExamples:
    """The examples that were read from the user's files."""

    medium: Medium
    examples: list[Example]
    note: str  # what was read and what was left out, for the evidence

    @property
    def files(self) -> list[Path]:
        """The examples that are whole files: pictures, sounds or arrays."""
        return [example.file for example in self.examples if example.file]


def read_data(locations: DataPath | Sequence[DataPath], wanted: Medium, label: str) -> DataExamples:
    """Read files and folders as examples for the model called `label`, which takes the `wanted` medium.

    Arrays suit any model, and are read if there is nothing else.
    """
    given = [locations] if isinstance(locations, str | os.PathLike) else locations
    if not isinstance(given, Sequence) or not all(isinstance(path, str | os.PathLike) for path in given):
        raise NumstabError(f"data must be the path of a file or a folder, not {type(locations).__name__}.")
    paths = [Path(path).expanduser() for path in given]
    files = [file for path in paths for file in _files_at(path)]
    name = paths[0].name if len(paths) == 1 else "the data"
    medium, usable = _usable_files(files, wanted)
    if not usable:
        kinds = ", ".join(dict.fromkeys((*SUFFIXES[wanted], *SUFFIXES[Medium.ARRAYS])))
        raise NumstabError(f"{label} takes {wanted}, and there is no such file in {name}. numstab reads {kinds}.")

    examples: list[Example] = []
    remarks: list[str] = []
    text_files = [file for file in usable if file.suffix.lower() in SUFFIXES[Medium.TEXT]]
    for file in text_files:
        prompts, remark = read_prompts(file, with_pictures=medium is Medium.PICTURES_WITH_TEXT)
        examples += prompts
        remarks.append(remark)
        check_example_count(len(examples), name)
    whole_files = [file for file in usable if file.suffix.lower() not in SUFFIXES[Medium.TEXT]]
    named = {picture.file for example in examples for picture in example.pictures}
    if not named:
        examples += [Example(file=file, origin=file.name) for file in whole_files]
        check_example_count(len(examples), name)
    if not examples:
        raise NumstabError(f"There is no text in {name}.")

    notes = _notes_on_examples(examples, name)
    unnamed = [file for file in whole_files if file not in named] if named else []
    if unnamed:
        notes.append(f"Left out as named by no example: {counted(len(unnamed), 'picture')}, such as {unnamed[0].name}.")
    notes += [remark for remark in remarks if remark][:1]
    others = sorted(set(files) - set(usable))
    if others:
        notes.append(f"Left out as not {medium}: {counted(len(others), 'file')}, such as {others[0].name}.")
    return DataExamples(medium, examples, " ".join(notes))


def _notes_on_examples(examples: list[Example], name: str) -> list[str]:
    """Sentences on how many examples were read, and from which columns."""
    files = sum(example.file is not None for example in examples)
    counts = {"example": len(examples) - files, "file": files}
    count = " and ".join(counted(number, noun) for noun, number in counts.items() if number)
    columns = list(dict.fromkeys(repr(column) for example in examples for column in example.columns))
    from_columns = f", with the text of {listed(columns)}" if columns else ""
    notes = [f"The inputs are {count} from {name}{from_columns}."]
    ignored = list(dict.fromkeys(repr(column[:30]) for example in examples for column in example.ignored_columns))
    if ignored:
        notes.append(f"Not read: {listed(ignored[:_MOST_COLUMNS_NAMED])}.")
    return notes


def _usable_files(files: list[Path], wanted: Medium) -> tuple[Medium, list[Path]]:
    """The files to read, and their medium. Among several files, a data set's licence and description are no data."""
    candidates = [file for file in files if len(files) == 1 or not _ABOUT_THE_DATA.fullmatch(file.name)]
    for medium in (wanted, Medium.ARRAYS):
        usable = [file for file in candidates if file.suffix.lower() in SUFFIXES[medium]]
        if usable:
            return medium, usable
    return wanted, []


def _files_at(path: Path) -> list[Path]:
    """The file itself, or all files under a folder that are not hidden."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise MissingFileError(f"{path} does not exist.")
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    return sorted(filter(Path.is_file, visible))
