"""Reads a table of numbers from text, without its titles, header and index. The rules are in docs/files.md."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.files import limits
from numstab_core.files.readers.text.text_cells import NUMBER, Row, rows_of
from numstab_core.files.storage.mapped import Region, stored_tensor
from numstab_core.files.tensor import Entry, Tensor

SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_WHOLE = re.compile(r"\d{1,18}")
# A number with a stray character or with digits in groups, or a mark for a missing one: never a heading or a label.
_SLIP = re.compile(r"[-+]?[.,]?\d[\d.,' ]*+\D?[\d.,]*|#[A-Z/0]+[!?]?|N/?A|null|none", re.IGNORECASE)
_INDEX_NAME = re.compile(r"|unnamed: \d+|level_\d|index|idx|id|row|step|epoch|#|n[or]\.?", re.IGNORECASE)


def looks_numeric(path: Path) -> bool:
    """Tells a dump from the notes and vocabularies that also end in .txt."""
    with path.open("rb") as file:
        head = file.read(1 << 14).replace(b"\0", b"")
    body = re.sub(rb"(?im)^#.*|nan|inf|\s", b"", head)
    return 0 < len(body) < 2 * len(re.findall(rb"[-+\d.,;]", body))


def read(file: Region) -> Iterator[Entry]:
    content = file.whole_content(limits.TEXT_BYTES)
    try:
        values, left_out = parse_table(content.decode(json.detect_encoding(content), "replace"))
    except NumstabError as error:
        raise NumstabError(f"{file.path.name}: {error}") from error
    entry = stored_tensor("", values.astype("<f8").tobytes(), values.dtype, values.shape)
    assert isinstance(entry, Tensor)
    yield replace(entry, assumption=f"In {file.path.name}, not read as data: {listed(left_out)}." if left_out else "")


def parse_table(text: str) -> tuple[NDArray[np.float64], list[str]]:
    """The numbers, as a vector if they are one row or column, and what was left out."""
    rows, left_out = rows_of(text), []
    while rows and len(rows[-1].cells) > 1 and not any(rows[-1].cells):
        left_out = [f"the empty cells from line {rows.pop().line:,} on"]
    if not any(NUMBER.fullmatch(cell) for row in rows for cell in row.cells):
        if rows and any(rows[-1].cells):
            raise _not_a_number(rows[-1], max(rows[-1].cells))
        raise NumstabError("No numbers were given.")
    _drop_margins(rows)
    header, body = _split(rows)
    if len(body) < len(rows):
        left_out.append(f"what comes before line {body[0].line:,}")
    if odd := next((row for row in body if len(row.cells) != len(body[0].cells)), None):
        raise NumstabError(
            f"The rows are not all of one length: line {body[0].line:,} has {len(body[0].cells):,} cells, and line "
            f"{odd.line:,} has {len(odd.cells):,}."
        )
    if first := _index_columns(header, body):
        left_out.append("the index column" + "s" * (first > 1))
    values = np.array([_numbers(row, first, header is not None) for row in body])
    return values.ravel() if 1 in values.shape else values, left_out


def _not_a_number(row: Row, cell: str) -> NumstabError:
    return NumstabError(f"{cell[:40]!r} on line {row.line:,} is not a number.")


def _is_word(cell: str) -> bool:
    return bool(cell) and not NUMBER.fullmatch(cell)


def _counts_from(start: int, cells: list[str]) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells, start))


def _has_fractions(rows: list[Row], first: int = 0) -> bool:
    return any(
        NUMBER.fullmatch(cell) and not cell.lstrip("+-").isdecimal() for row in rows for cell in row.cells[first:]
    )


def _drop_margins(rows: list[Row]) -> None:
    """Columns at either side that are empty from top to bottom, but for a title on the left."""
    full = [row for row in rows if sum(map(bool, row.cells)) > 1 or any(map(NUMBER.fullmatch, row.cells))]
    left = min(next(index for index, cell in enumerate(row.cells) if cell) for row in full)
    right = max(index for row in rows for index, cell in enumerate(row.cells) if cell)
    for row in rows:
        row.cells = row.cells[left : right + 1] or [""]


def _split(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows of data."""
    width, labelled = len(rows[-1].cells), len(rows[-1].cells) > 1 and _is_word(rows[-1].cells[0])
    header = None
    for at, row in enumerate(rows):
        cells = row.cells[labelled:]
        numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
        if at + 1 < len(rows) and header is None and _numbers_the_columns(row, rows[at + 1 :]):
            header = row
        elif not any(map(_is_word, cells)) and (
            numbers or (header and len(row.cells) == width and (row.cells[0] or width == 1))
        ):
            return header, rows[at:]
        elif _is_flawed_data(row, cells, width):
            break
        elif sum(map(bool, row.cells)) >= width - 1 and any(cells) and len(row.cells) <= width:
            header = row if width < 3 or sum(map(bool, row.cells)) > 1 else header
    raise _not_a_number(row, next(filter(_is_word, row.cells[labelled:] + row.cells), ""))


def _is_flawed_data(row: Row, cells: list[str], width: int) -> bool:
    """Whether a row with words among its `cells` was meant as numbers, and so must not pass for a title."""
    if all(_SLIP.fullmatch(cell) for cell in cells if _is_word(cell)):
        return any(map(_is_word, cells))
    full = len(row.cells) == width and all(row.cells) and any(map(NUMBER.fullmatch, cells))
    return full and (_has_fractions([row]) or not _is_word(row.cells[0]))


def _numbers_the_columns(row: Row, below: list[Row]) -> bool:
    """pandas heads the columns of an array with 0, 1, 2 and so on."""
    cells, corner = row.cells, not NUMBER.fullmatch(row.cells[0])
    if not cells[0] and all(cells[1:]) and len(below) > 1 and _counts_from(0, [other.cells[0] for other in below]):
        return True  # whatever they are called, above its index
    if corner and _counts_from(0, cells[1:]):
        return not cells[0] or not _is_word(below[0].cells[0]) or len(cells) > 3
    if not _counts_from(0, cells) or len(cells) != len(below[0].cells) or not _has_fractions(below):
        return False
    if len(cells) > 2:
        return True
    if any(_WHOLE.fullmatch(cell.lstrip("-")) for other in below for cell in other.cells):
        return False  # pandas would have written 1.0
    raise NumstabError(
        f"Line {row.line:,} could be data, or the column numbers that pandas writes. Delete it if it is a header, "
        "and otherwise write its 0 as 0.0."
    )


def _index_columns(header: Row | None, body: list[Row]) -> int:
    width = len(body[0].cells)
    names = [""] * (width - len(header.cells)) + header.cells if header else None  # R leaves out the corner
    for first in range(width - 1):
        cells = [row.cells[first] for row in body]
        whole = all(map(_WHOLE.fullmatch, cells))
        named = names is not None and _INDEX_NAME.fullmatch(names[first]) and (whole or not names[first])
        if named or all(_is_word(cell) and not _SLIP.fullmatch(cell) for cell in cells):
            continue
        if not whole or not _has_fractions(body, first + 1):
            return first
        counting = _counts_from(0, cells) or _counts_from(1, cells)
        if names and counting and len(cells) > 1:
            continue
        rising = len(cells) > 2 and all(int(a) < int(b) for a, b in pairwise(cells))
        if rising or (len(cells) > 1 and _counts_from(0, cells)):
            raise NumstabError(
                f"Column {first + 1} counts up from {cells[0]}, so it could be an index. If it is, delete it or "
                f"head it with the word index. If it is data, write {cells[0]} as {cells[0]}.0."
            )
        return first
    return width - 1


def _numbers(row: Row, first: int, has_header: bool) -> list[float]:
    """pandas writes NaN as nothing. Without a header, an empty cell is more likely a slip."""
    cells = row.cells[first:]
    if not all(map(NUMBER.fullmatch, cells)):
        if word := next(filter(_is_word, cells), None):
            raise _not_a_number(row, word)
        if not has_header or (len(row.cells) > 1 and not any(row.cells)):
            raise NumstabError(f"Line {row.line:,} has an empty cell. Write nan if that is meant, or else delete it.")
    return [float(cell or "nan") for cell in cells]
