"""Reads numbers in nested brackets, as Python, NumPy and torch print them."""

import json
import re

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.text.spellings import NUMBER

# What stands around the brackets in tensor([1.5], device='cuda:0') or array([1.5], shape=(1,), dtype=float32).
_CALL = re.compile(r"\b(?:\w{1,9}\.)?(?:tensor|array|matrix)\(\s*(?=\[)", re.IGNORECASE)
_OPTIONS = re.compile(r"(?<=\])(?:,\s*\w+=(?:\([\d, ]*\)|[^()\[\]]){0,200})?\)")
_TITLE = re.compile(r"(?:[ \t]*(?:[^\W\d]|#)(?:(?!\d\.\d)[^\[\]\n])*+(?:\n\s*+|(?<=[\s=:])))*+")
_OPENING = re.compile(rf"(?!\[\d+,?\] +[^\s\[])\[[\s\[]*+(?:\]|{NUMBER.pattern}(?:[\s,;\]]|$))", re.IGNORECASE)


def brackets_in(text: str) -> tuple[str, str] | None:
    """The title and the brackets of normalised text, or None if it is not a printed array."""
    if "[" not in text:
        return None
    bare = _OPTIONS.sub("", _CALL.sub("", text)).strip()
    match = _TITLE.match(bare)
    title = match[0] if match else ""
    if not _OPENING.match(bare, len(title)) or (title and not bare.endswith("]")):
        return None
    return title.strip(), "\n" * title.count("\n") + bare[len(title) :]


def parse_brackets(text: str) -> NDArray[np.float64]:
    """Parse numbers in nested brackets as an array. Several arrays of one shape, as a loop prints them, are stacked."""
    for line_number, line in enumerate(text.splitlines(), 1):
        word = next((token for token in re.split(r"[\s,\[\]]+", line) if token and not NUMBER.fullmatch(token)), None)
        if word == "...":
            raise NumstabError(
                f"The ... on line {line_number:,} stands for values that were not printed. Save the array with "
                "`np.save` or `torch.save`."
            )
        if word:
            raise NumstabError(f"{word[:40]!r} on line {line_number:,} is not a number.")
    # The brackets alone give the shape.
    outline = re.sub(r"(?<=[0\]])(?=[0\[])", ",", re.sub(r"[\s,]", "", NUMBER.sub("0", text)))
    try:
        count, *shape = np.array(json.loads(f"[{outline}]")).shape
    except (ValueError, RecursionError):
        raise NumstabError("The rows are not all of one length, or a bracket is not closed.") from None
    return np.array([float(number) for number in NUMBER.findall(text)]).reshape([count, *shape] if count > 1 else shape)
