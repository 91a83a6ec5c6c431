"""Reads the files and folders of `--data` as examples. See docs/data.md."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.models.inputs.prompt import Example, Place, check_count
from numstab_core.models.inputs.prompts.files import read_prompts

_MOST_COLUMNS_NAMED = 8


class Medium(StrEnum):
    TEXT = "text"
    PICTURES = "pictures"
    SOUND = "sound"
    ARRAYS = "arrays"


SUFFIXES = {
    Medium.TEXT: (".txt", ".jsonl", ".json", ".csv", ".tsv"),
    Medium.PICTURES: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    Medium.SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3"),
    Medium.ARRAYS: (".npz", ".safetensors", ".npy"),
}

_ABOUT_THE_DATA = re.compile(
    r"(licen[cs]e|readme|notice)\b.*|(dataset_\w+|state|metadata|\w*config)\.json", re.IGNORECASE
)


@dataclass(frozen=True)
class Data:
    medium: Medium
    examples: list[Example]
    note: str


def read_data(places: Place | Sequence[Place], wanted: Medium, label: str) -> Data:
    """Read files and folders as examples for the model called `label`, which takes the `wanted` medium.

    Arrays suit any model, and are read if there is nothing else.
    """
    given = [places] if isinstance(places, str | os.PathLike) else places
    if not isinstance(given, Sequence) or not all(isinstance(place, str | os.PathLike) for place in given):
        raise NumstabError(f"data must be the path of a file or a folder, not {type(places).__name__}.")
    paths = [Path(place).expanduser() for place in given]
    files = [file for path in paths for file in _files(path)]
    name = paths[0].name if len(paths) == 1 else "the data"
    medium, usable = _usable(files, wanted)
    if not usable:
        kinds = ", ".join(dict.fromkeys((*SUFFIXES[wanted], *SUFFIXES[Medium.ARRAYS])))
        raise NumstabError(f"{label} takes {wanted}, and there is no such file in {name}. numstab reads {kinds}.")

    examples: list[Example] = []
    remarks: list[str] = []
    for file in usable:
        if medium is Medium.TEXT:
            prompts, remark = read_prompts(file)
            examples += prompts
            remarks += [remark] if remark else []
        else:
            examples.append(Example(file=file, origin=file.name))
        check_count(len(examples), name)
    if not examples:
        raise NumstabError(f"There is no text in {name}.")

    count = counted(len(examples), "example" if medium is Medium.TEXT else "file")
    columns = list(dict.fromkeys(repr(column) for example in examples for column in example.columns))
    notes = [f"The inputs are {count} from {name}" + (f", with the text of {listed(columns)}." if columns else ".")]
    ignored = list(dict.fromkeys(repr(column[:30]) for example in examples for column in example.ignored_columns))
    if ignored:
        notes.append(f"Not read: {listed(ignored[:_MOST_COLUMNS_NAMED])}.")
    notes += remarks[:1]
    others = sorted(set(files) - set(usable))
    if others:
        notes.append(f"Left out as not {medium}: {counted(len(others), 'file')}, such as {others[0].name}.")
    return Data(medium, examples, " ".join(notes))


def _usable(files: list[Path], wanted: Medium) -> tuple[Medium, list[Path]]:
    """The files to read, and their medium. Among several files, a data set's licence and description are no data."""
    candidates = [file for file in files if len(files) == 1 or not _ABOUT_THE_DATA.fullmatch(file.name)]
    for medium in (wanted, Medium.ARRAYS):
        usable = [file for file in candidates if file.suffix.lower() in SUFFIXES[medium]]
        if usable:
            return medium, usable
    return wanted, []


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise MissingFileError(f"{path} does not exist.")
    shown = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    return sorted(filter(Path.is_file, shown))
