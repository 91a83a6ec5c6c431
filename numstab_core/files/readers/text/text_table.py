"""Reads numbers from text, without their titles, header and index.

The first column is taken for an index if it holds labels, if its heading is blank or a word such as `step`, or if it
counts up from 0 or 1 in a table that has a header and fractions. Text that could be read in two ways is refused.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.files import limits
from numstab_core.files.readers.text import long_table
from numstab_core.files.readers.text.printed_array import brackets_in, parse_brackets
from numstab_core.files.readers.text.spellings import NUMBER, is_malformed_number, normalised
from numstab_core.files.readers.text.text_cells import check_cell_count, cut_into_cells
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.tensor import Entry, Tensor
from numstab_core.files.text import Row, decode
from numstab_core.results.skipped import Skipped

SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_WHOLE = re.compile(r"\d{1,18}")
_ASSIGNMENT = re.compile(rf".*[=:]{NUMBER.pattern}", re.IGNORECASE)  # x=1.5 is a value, and no label
_INDEX_NAME = re.compile(r"|unnamed: \d+|level_\d|index|idx|id|row|step|epoch|#|n[or]\.?", re.IGNORECASE)


class Numbers(NamedTuple):
    """The values that a text holds, and what else was in it."""

    values: NDArray[np.float64]
    left_out: list[str]  # what was not read as data, in words
    blanks: int = 0  # empty cells around the table, which may stand for NaN


def read(file: FileRegion) -> Iterator[Entry]:
    text = decode(file.whole_content(limits.TEXT_BYTES)).text
    try:
        values, left_out, blanks = parse_table(text)
    except NumstabError as error:
        raise NumstabError(f"{file.path.name}: {error}") from error
    line = _first_gap(text) if values.ndim == 1 else None
    if line:
        left_out = [*left_out, f"blank lines between the values, such as line {line:,}"]
    entry = stored_tensor("", values.astype("<f8", copy=False).tobytes(), values.dtype, values.shape)
    note = f"In {file.path.name}, not read as data: {listed(left_out)}." if left_out else ""
    yield replace(entry, assumption=note) if isinstance(entry, Tensor) else entry
    if blanks:
        reason = "its cells are empty, which is how pandas writes NaN. Write nan if that is meant, or else delete them"
        yield Skipped(f"the edge of {file.path.name}", reason, unread=blanks)


def _first_gap(text: str) -> int | None:
    """The first blank line between two numbers. In one column, that is also how a spreadsheet writes an empty cell."""
    blank = "\r\n\r\n" if "\r" in text else "\n\n"
    gap = re.search(rf"{blank}(?<=\d{blank})(?=[-+.\d])", text)
    return text.count("\n", 0, gap.end()) if gap else None


def parse_table(text: str) -> Numbers:
    """Parse the numbers in a text. A printed array keeps its shape, and a table of one row or column is a vector."""
    check_cell_count(text)
    numbers = _parse_long_table(text)
    if numbers:
        return numbers
    text = normalised(text)
    printed = brackets_in(text)
    if printed:
        title, brackets = printed
        return Numbers(parse_brackets(brackets), ["the title"] if title else [])
    return _parse_cells(cut_into_cells(text).rows).numbers


def _parse_long_table(text: str) -> Numbers | None:
    """Have Arrow parse a long table, in the form that its first lines show. None if the rest departs from it."""
    start = long_table.start_of(text)
    if start is None or brackets_in(normalised(start)):
        return None
    try:
        rows, separator, decimal_mark = cut_into_cells(normalised(start))
        width = len(rows[-1].cells) if rows else 0
        numbers, header, body, index_width = _parse_cells(rows)
    except NumstabError:
        return None  # the whole may settle what its start left open
    if numbers.blanks or len(body) < 3 or len(body[0].cells) != width or not any(body[-1].cells):
        return None
    layout = long_table.TableLayout(
        lines_before=body[0].line - 1,
        separator=separator,
        decimal_mark=decimal_mark,
        width=width,
        index_columns=[[row.cells[column] for row in body] for column in range(index_width)],
        has_header=header is not None,
        has_fractions=_has_fractions(body, min(index_width + 1, width - 1)),
    )
    values = long_table.parse(text, layout)
    return None if values is None else numbers._replace(values=_as_vector_or_matrix(values))


def _as_vector_or_matrix(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values.ravel() if 1 in values.shape else values


class _ParsedTable(NamedTuple):
    numbers: Numbers
    header: Row | None
    body: list[Row]  # the rows of data
    index_width: int  # how many columns are an index


def _parse_cells(rows: list[Row]) -> _ParsedTable:
    """Parse a table cell by cell."""
    left_out = []
    blanks = _blanks_around(rows)
    while rows and len(rows[-1].cells) > 1 and not any(rows[-1].cells):
        left_out = [f"the empty cells from line {rows.pop().line:,} on"]
    if not any(NUMBER.fullmatch(cell) for row in rows for cell in row.cells):
        if rows and any(rows[-1].cells):
            raise _not_a_number(rows[-1], max(rows[-1].cells))
        raise NumstabError("No numbers were given.")
    _drop_margins(rows)
    header, body = _split_header(rows)
    titles = [row for row in rows[: len(rows) - len(body)] if row is not header and any(row.cells)]
    if len(body) < len(rows):
        left_out.append("the header" if header and not titles else f"the text above line {body[0].line:,}")
    odd = next((row for row in body if len(row.cells) != len(body[0].cells)), None)
    if odd:
        raise NumstabError(
            f"The rows are not all of one length: line {body[0].line:,} has {len(body[0].cells):,} cells, and line "
            f"{odd.line:,} has {len(odd.cells):,}."
        )
    index_width = _index_columns(header, body)
    if index_width:
        left_out.append("the index columns" if index_width > 1 else "the index column")
    values = np.array([_numbers(row, index_width, header is not None) for row in body])
    # pandas writes no titles, and under a header it would have named a column of NaN.
    doubtful = 0
    if not titles:
        doubtful = blanks.in_rows if header else blanks.in_rows + blanks.in_columns
    return _ParsedTable(Numbers(_as_vector_or_matrix(values), left_out, doubtful), header, body, index_width)


class _Blanks(NamedTuple):
    in_rows: int
    in_columns: int


def _blanks_around(rows: list[Row]) -> _Blanks:
    """Empty cells in the rows above and below the table, and in the others."""
    above = len(list(takewhile(lambda row: not any(row.cells), rows)))
    below = len(list(takewhile(lambda row: len(row.cells) > 1 and not any(row.cells), reversed(rows[above:]))))
    in_rows = sum(len(row.cells) for row in rows[:above] + rows[len(rows) - below :])
    return _Blanks(in_rows, sum(row.cells.count("") for row in rows) - in_rows)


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
    """Drop the columns at either side that are empty from top to bottom, but for a title on the left."""
    full = [row for row in rows if sum(map(bool, row.cells)) > 1 or any(map(NUMBER.fullmatch, row.cells))]
    left = min(next(index for index, cell in enumerate(row.cells) if cell) for row in full)
    right = max(index for row in rows for index, cell in enumerate(row.cells) if cell)
    for row in rows:
        row.cells = row.cells[left : right + 1] or [""]


def _split_header(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows of data."""
    width = len(rows[-1].cells)
    label_columns = 1 if width > 1 and _is_word(rows[-1].cells[0]) else 0
    header = None
    for position, row in enumerate(rows):
        cells = row.cells[label_columns:]
        numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
        if position + 1 < len(rows) and header is None and _numbers_the_columns(row, rows[position + 1 :]):
            header = row
        elif not any(map(_is_word, cells)) and (
            numbers or (header and len(row.cells) == width and (row.cells[0] or width == 1))
        ):
            return header, rows[position:]
        elif _is_flawed_data(row, cells, width):
            break
        elif sum(map(bool, row.cells)) >= width - 1 and any(cells) and len(row.cells) <= width:
            header = row if width < 3 or sum(map(bool, row.cells)) > 1 else header
    raise _not_a_number(row, next(filter(_is_word, row.cells[label_columns:] + row.cells), ""))


def _is_flawed_data(row: Row, cells: list[str], width: int) -> bool:
    """Whether a row with words among its `cells` was meant as numbers, and so must not pass for a title."""
    if all(is_malformed_number(cell) for cell in cells if _is_word(cell)):
        return any(map(_is_word, cells))
    if len(row.cells) == width + 1 and all(map(NUMBER.fullmatch, row.cells[1:])) and _has_fractions([row]):
        return True  # a row of data behind a label
    full = len(row.cells) == width and all(row.cells) and any(map(NUMBER.fullmatch, cells))
    return full and (_has_fractions([row]) or not _is_word(row.cells[0]))


def _numbers_the_columns(row: Row, below: list[Row]) -> bool:
    """Whether a row is the header 0, 1, 2 and so on, with which pandas heads the columns of an array."""
    cells = row.cells
    has_corner = not NUMBER.fullmatch(row.cells[0])
    if not cells[0] and all(cells[1:]) and len(below) > 1 and _counts_from(0, [other.cells[0] for other in below]):
        return True  # whatever they are called, above its index
    if has_corner and _counts_from(0, cells[1:]):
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
    """Count the columns on the left that are an index, and not data. Raises NumstabError if that is in doubt."""
    width = len(body[0].cells)
    names = [""] * (width - len(header.cells)) + header.cells if header else None  # R leaves out the corner
    for column in range(width - 1):
        cells = [row.cells[column] for row in body]
        whole = all(map(_WHOLE.fullmatch, cells))
        # A heading that is left out, and not blank, may as well be a title's: then only counting shows an index.
        headed = header is not None and column >= width - len(header.cells)
        named = headed and names and _INDEX_NAME.fullmatch(names[column]) and (whole or not names[column])
        counting = _counts_from(0, cells) or _counts_from(1, cells)
        if not header and any(_ASSIGNMENT.fullmatch(cell) for cell in cells):
            return column
        if (
            named
            or (header and not headed and counting)
            or all(_is_word(cell) and not is_malformed_number(cell) for cell in cells)
        ):
            continue
        if not whole or not _has_fractions(body, column + 1):
            return column
        if names and counting and len(cells) > 1:
            continue
        rising = len(cells) > 2 and all(int(a) < int(b) for a, b in pairwise(cells))
        if rising or (len(cells) > 1 and _counts_from(0, cells)):
            raise NumstabError(
                f"Column {column + 1} counts up from {cells[0]}, so it could be an index. If it is, delete it or "
                f"head it with the word index. If it is data, write {cells[0]} as {cells[0]}.0."
            )
        return column
    return width - 1


def _numbers(row: Row, index_width: int, has_header: bool) -> list[float]:
    """Parse a row's data. pandas writes NaN as nothing, but without a header an empty cell is more likely a slip."""
    cells = row.cells[index_width:]
    if not all(map(NUMBER.fullmatch, cells)):
        word = next(filter(_is_word, cells), None)
        if word:
            raise _not_a_number(row, word)
        if not has_header or (len(row.cells) > 1 and not any(row.cells)):
            raise NumstabError(f"Line {row.line:,} has an empty cell. Write nan if that is meant, or else delete it.")
    return [float(cell or "nan") for cell in cells]
