"""Reads the files and folders of `--data` as examples. See docs/data.md."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.phrases import counted, listed, size_text
from numstab_core.models.inputs.prompt import Example, Place

MOST_EXAMPLES = 10_000
MOST_TEXT_BYTES = 100_000_000


class Medium(StrEnum):
    TEXT = "text"
    PICTURES = "pictures"
    SOUND = "sound"
    ARRAYS = "arrays"


SUFFIXES = {
    Medium.TEXT: (".txt", ".jsonl", ".csv", ".tsv"),
    Medium.PICTURES: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    Medium.SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3"),
    Medium.ARRAYS: (".npz", ".safetensors", ".npy"),
}
# The names that public data sets give these columns, the likeliest first.
_COLUMNS = {
    "text": """query question sentence1 premise prompt instruction text sentence input content document article
        source""".split(),
    "second": "passage context document sentence2 hypothesis text_pair text input".split(),
    "target": "target completion response output summary".split(),
    "messages": ["messages"],
}


@dataclass(frozen=True)
class Data:
    medium: Medium
    examples: list[Example]
    note: str


def read_data(places: Place | Sequence[Place], wanted: Medium, label: str) -> Data:
    """`wanted` is what the model takes. Arrays suit any model, and are read if there is nothing else."""
    if not isinstance(given := [places] if isinstance(places, str | os.PathLike) else places, Sequence) or not all(
        isinstance(place, str | os.PathLike) for place in given
    ):
        raise NumstabError(f"data must be the path of a file or a folder, not {type(places).__name__}.")
    paths = [Path(place).expanduser() for place in given]
    files, name = [file for path in paths for file in _files(path)], paths[0].name if len(paths) == 1 else "the data"
    for medium in (wanted, Medium.ARRAYS):
        if usable := [file for file in files if file.suffix.lower() in SUFFIXES[medium]]:
            break
    else:
        kinds = ", ".join(dict.fromkeys((*SUFFIXES[wanted], *SUFFIXES[Medium.ARRAYS])))
        raise NumstabError(f"{label} takes {wanted}, and there is no such file in {name}. numstab reads {kinds}.")
    found = (
        (example for file in usable for example in _texts(file))
        if medium is Medium.TEXT
        else (Example(file=file, origin=file.name) for file in usable)
    )
    if not (examples := list(islice(found, MOST_EXAMPLES + 1))):
        raise NumstabError(f"There is no text in {name}.")
    if len(examples) > MOST_EXAMPLES:
        raise NumstabError(f"There are more than {MOST_EXAMPLES:,} examples in {name}, which is the limit.")
    others = sorted(set(files) - set(usable))
    unused = f" Left out as not {medium}: {counted(len(others), 'file')}, such as {others[0].name}." if others else ""
    count = counted(len(examples), "example" if medium is Medium.TEXT else "file")
    columns = f", with the text of {listed(list(map(repr, examples[0].columns)))}" if examples[0].columns else ""
    return Data(medium, examples, f"The inputs are {count} from {name}{columns}.{unused}")


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise MissingFileError(f"{path} does not exist.")
    shown = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    return sorted(filter(Path.is_file, shown))


def _texts(file: Path) -> Iterator[Example]:
    text, suffix = _text_of(file), file.suffix.lower()
    if suffix in (".csv", ".tsv"):
        yield from _rows(file, text, "\t" if suffix == ".tsv" else ",")
        return
    for number, line in enumerate(re.split("\r\n|[\r\n]", text), 1):
        origin = f"Line {number:,} of {file.name}"
        if line.strip():
            yield Example(line.strip(), origin=origin) if suffix == ".txt" else _from_json(line, origin)


def _text_of(file: Path) -> str:
    try:
        if file.stat().st_size > MOST_TEXT_BYTES:
            raise NumstabError(f"{file.name} is larger than {size_text(MOST_TEXT_BYTES)}, which is the limit for text.")
        if "\0" not in (text := file.read_text("utf-8-sig")):
            return text
    except OSError as error:
        raise NumstabError(f"{file.name} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        pass
    raise NumstabError(f"{file.name} is not text in the UTF-8 encoding. Save it as UTF-8.")


def _rows(file: Path, text: str, separator: str) -> Iterator[Example]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_TEXT_BYTES))
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and not re.search(r'(^|\t)"[^\t]*"(\t|$)', text, re.M) else 0
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        header = next(rows, [])
        if len(header) == 1 and (other := re.search("[,;\t|]", header[0])):
            raise NumstabError(f"The columns of {file.name} are separated by {other[0]!r}. Save it with {separator!r}.")
        for row in rows:
            origin = f"Line {reader.line_num:,} of {file.name}"
            if any(map(str.strip, row[len(header) :])):
                raise NumstabError(f"{origin} has more cells than the header. Put quotes around text with a comma.")
            yield _from_fields(dict(zip(header, [*row, *[""] * len(header)], strict=False)), origin)
    except csv.Error as error:
        raise NumstabError(f"Line {reader.line_num:,} of {file.name} has a quote out of place.") from error


def _from_json(line: str, origin: str) -> Example:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise NumstabError(f"{origin} is not JSON. A .jsonl file has one whole object on each line.") from error
    return _from_fields(value if isinstance(value, dict) else {"text": value}, origin)


def _from_fields(record: Mapping[str, Any], origin: str) -> Example:
    left, fields, columns = {name.strip().lower(): value for name, value in record.items()}, {}, []
    for field, names in _COLUMNS.items():
        if name := next((name for name in names if name in left), None):
            fields[field] = "" if (value := left.pop(name)) is None else value
            columns.append(name)
    if fields.get("messages", "") != "":
        return Example(messages=_messages(fields["messages"], origin), origin=origin)
    if "text" not in fields:
        named = listed([repr(name[:30]) for name in islice(record, 6)] or ["nothing"])
        raise NumstabError(
            f"{origin} has no column called text, prompt, query or question: it has {named}. "
            "A table names its columns in its first line."
        )
    if wrong := [field for field, value in fields.items() if not isinstance(value, str)]:
        raise NumstabError(f"{origin} has a {type(fields[wrong[0]]).__name__} where its {wrong[0]} should be a string.")
    if not fields["text"].strip():
        raise NumstabError(f"{origin} has an empty text.")
    text, second, target = (fields.get(field, "").strip() for field in ("text", "second", "target"))
    return Example(text, second, target, origin=origin, columns=tuple(columns))


def _messages(value: Any, origin: str) -> tuple[dict[str, str], ...]:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    if not (isinstance(value, list) and value and all(map(is_message, value))):
        raise NumstabError(f"{origin} has messages that are not a list of objects with a role and a text as content.")
    return tuple({"role": item["role"], "content": item["content"]} for item in value)
