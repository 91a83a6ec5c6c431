"""Finds the pictures that a row of data names, and their places in its conversation. Nothing is ever fetched."""

import base64
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.phrases import counted
from numstab_core.files.sources.loader_files import stays_inside
from numstab_core.models.inputs.prompt import Example, Picture
from numstab_core.models.inputs.prompts.conversations import Message, as_list, picture_location
from numstab_core.models.inputs.vision.picture_files import PICTURE_SUFFIXES, read_picture

_COLUMNS = ("images", "image", "image_path", "image_paths", "image_url")
_FILE_COLUMN = "file_name"  # of an image folder's metadata. Other data sets name any file there.
_MARKER = "<image>"  # where LLaVA's and LLaMA-Factory's data sets want a picture
_DATA_URL = re.compile(r"data:[\w/+.=;-]*;base64,", re.IGNORECASE)
_ADDRESS = re.compile(r"[a-z][\w+.-]+://|//|\\\\", re.IGNORECASE)


def without_picture_column(values: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Split a row into its other columns, and the entries of the one that lists its pictures."""
    others = {}
    entries: list[Any] = []
    for name, value in values.items():
        column = name.strip().lower()
        if column in _COLUMNS or (column == _FILE_COLUMN and str(value).lower().endswith(PICTURE_SUFFIXES)):
            entries = entries or as_list(value)
        else:
            others[name] = value
    return others, entries


def with_named_pictures(example: Example, column: Sequence[Any], folder: Path) -> Example:
    """The example with the pictures that its parts and its `column` name. Paths start at the data file's `folder`."""
    locations = [part["location"] for part in _picture_parts(example.messages)]
    unused = [picture_location(entry) for entry in column]
    unnamed = locations.count(None)
    if unnamed and unnamed != len(unused):
        raise NumstabError(
            f"{example.origin} has {counted(unnamed, 'image part')} without a path, and {len(unused):,} in its images "
            "column. Give one picture for each."
        )
    locations = [location or unused.pop(0) for location in locations] or unused
    return with_pictures(example, [_picture_at(location, folder, example.origin) for location in locations])


def with_pictures(example: Example, pictures: Sequence[Picture]) -> Example:
    """Put pictures into an example: at its image parts, or at its <image> markers, or else before the user's text."""
    if not pictures:
        return example
    messages = list(example.as_messages)
    if not _picture_parts(messages):
        markers = sum(message["content"].count(_MARKER) for message in messages)
        if not markers:
            first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
            messages[first] = messages[first] | {"content": _MARKER * len(pictures) + messages[first]["content"]}
        elif markers != len(pictures):
            counts = f"{counted(markers, f'{_MARKER} marker')} and {counted(len(pictures), 'picture')}"
            raise NumstabError(f"{example.origin} has {counts}. Give one picture for each.")
        messages = [_split_at_markers(message) for message in messages]
    return replace(example, messages=tuple(messages), pictures=tuple(pictures))


def check_has_no_picture(example: Example) -> None:
    """Raise NumstabError if a turn holds a picture, for a model that takes only text."""
    if _picture_parts(example.messages):
        raise NumstabError(f"{example.origin} has a message with a part of type image, and this model takes only text.")


def _picture_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    return [part for message in messages for part in message.get("parts", ()) if part["type"] == "image"]


def _split_at_markers(message: Message) -> Message:
    if _MARKER not in message["content"]:
        return message
    pieces = filter(None, (piece.strip() for piece in re.split(f"({_MARKER})", message["content"])))
    parts = [{"type": "image"} if piece == _MARKER else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": "\n".join(part["text"] for part in parts if "text" in part), "parts": parts}


def _picture_at(location: str | None, folder: Path, origin: str) -> Picture:
    if not location:
        raise NumstabError(f"{origin} has a picture that is neither a path nor a data: URL in base64.")
    header = _DATA_URL.match(location)
    if header:
        try:
            content = base64.b64decode(location[header.end() :])
        except ValueError as error:
            raise NumstabError(f"{origin} has a data: URL that is cut off, or is not in base64.") from error
        return Picture("", partial(read_picture, content, f"The data: URL in {origin}"))
    shown = repr(location[:80])
    if _ADDRESS.match(location):
        raise NumstabError(
            f"{origin} has the address {shown}, and numstab fetches nothing that data names. Save the picture beside "
            "the data file, and give its path from there."
        )
    path = folder / location.replace("\\", "/")
    try:
        is_inside = stays_inside(path, folder)
        exists = is_inside and path.is_file()
    except (OSError, ValueError, RuntimeError):  # it is too long for a path, has a NUL, or is a loop of links
        is_inside, exists = True, False
    if not is_inside:
        raise NumstabError(
            f"{origin} names {shown}, which is outside the data file's folder, so it is not read. Copy the picture "
            "there, and give its path from there."
        )
    if not exists:
        raise MissingFileError(f"{origin} names {shown}, and the data file's folder has no such file.")
    return picture_in(path)


def picture_in(file: Path) -> Picture:
    return Picture(file.name, partial(read_picture, file), file)
