"""The one way from a file's bytes to text, and from text to the rows of a table."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits

WESTERN = "windows-1252"  # in which Windows saves Western languages


class DecodedText(NamedTuple):
    text: str
    encoding: str


@dataclass(slots=True)
class Row:
    line: int  # on which it starts, counted from 1
    cells: list[str]


def decode(content: bytes) -> DecodedText:
    """Read bytes as UTF-8, UTF-16 or UTF-32 if they are that, and otherwise as Windows-1252."""
    from bs4.dammit import UnicodeDammit  # imported here, as it takes longer than a small scan

    decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), WESTERN, "latin-1"])
    return DecodedText(decoded.unicode_markup or "", decoded.original_encoding or "utf-8")


def split_lines(text: str) -> list[str]:
    """Split at line ends of any system. Unlike `str.splitlines`, this leaves form feeds and U+2028 in their line."""
    return re.split(r"\r\n?|\n", text)


def separator_in(line: str) -> str | None:
    """The character that parts the cells of this line, or None if it has only one."""
    outside_quotes = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in ("\t", ";", ",") if mark in outside_quotes), None)


def read_rows(text: str, separator: str, first_line: int = 1, quoted: bool = True) -> Iterator[Row]:
    """Cut text into rows of stripped cells. Unless it is `quoted`, a quotation mark is a character like any other.

    Raises NumstabError for a quotation mark that is out of place.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_BYTES))
    reader = csv.reader(
        io.StringIO(text, newline=None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = first_line
    try:
        for cells in reader:
            yield Row(line, [cell.strip() for cell in cells])
            line = first_line + reader.line_num
    except csv.Error as error:
        raise NumstabError(f"Line {line:,} has a quote out of place.") from error
