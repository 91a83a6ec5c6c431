"""Has Arrow parse a long table whose form is known, and checks that every row keeps to that form."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from numstab_core.files.readers.text.spellings import NUMBER, is_malformed_number, normalised
from numstab_core.files.readers.text.text_cells import COMMENT
from numstab_core.files.text import split_lines

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)")
_FEWEST_LINES, _START_CHARACTERS = 8, 1 << 14
_BLOCK_BYTES = 1 << 22


@dataclass(frozen=True)
class TableLayout:
    """The form that a table's first lines show, and that all its other rows must keep to."""

    lines_before: int  # the first row of data
    separator: str
    decimal_mark: str
    width: int  # with the index
    index_columns: list[list[str]]  # the first cells of each column that is no data
    has_header: bool
    has_fractions: bool  # without any, a later one could show that the first column is an index


def start_of(text: str) -> str | None:
    """The first whole lines, enough to show a table's form. None if the text has little else."""
    end = lines = 0
    while lines < _FEWEST_LINES or end < _START_CHARACTERS:
        line = _LINE.match(text, end)
        if not line:
            break
        end = line.end()
        lines += 1
    return text[:end] if 0 < 2 * end <= len(text) else None


def _has_more_than_whole_numbers(body: str, layout: TableLayout) -> bool:
    return bool(re.search(r"[^-+\d\s,;]|" + re.escape(layout.decimal_mark), body))


def parse(text: str, layout: TableLayout) -> NDArray[np.float64] | None:
    """Parse the table's data as a matrix. Returns None if any row needs a closer look."""
    body = _body(text, layout)
    if not layout.has_fractions and layout.width > 1 and _has_more_than_whole_numbers(body, layout):
        return None
    names = [str(column) for column in range(layout.width)]
    index_width = len(layout.index_columns)
    try:
        table = csv.read_csv(
            pa.py_buffer(body.encode(errors="replace")),
            csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            csv.ParseOptions(delimiter=layout.separator),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names[:index_width], pa.string())
                | dict.fromkeys(names[index_width:], pa.float64()),
                null_values=[""] if layout.has_header else [],
                decimal_point=layout.decimal_mark,
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = table.columns[index_width:]
    if layout.width > 1 and all(column.null_count for column in columns) and _has_an_empty_row(table):
        return None
    if not all(map(_is_index_throughout, layout.index_columns, table.columns)):
        return None
    return np.stack([column.to_numpy() for column in columns], 1)


def _body(text: str, layout: TableLayout) -> str:
    """The rows of data alone, without comments, and with single spaces where those separate the cells."""
    start = 0
    for _ in range(layout.lines_before):
        line = _LINE.match(text, start)
        assert line
        start = line.end()
    body = text[start:]
    if "#" in body or "`" in body:
        body = "\n".join(line for line in split_lines(body) if not COMMENT.match(line))
    if layout.separator == " " and (
        body.startswith(" ") or any(padding in body for padding in ("  ", " \n", " \r", "\n "))
    ):
        body = "\n".join(" ".join(filter(None, line.split(" "))) for line in split_lines(body))
    return body


def _has_an_empty_row(table: pa.Table) -> bool:
    cells = (pc.equal(column, "") if column.type == pa.string() else column.is_null() for column in table.columns)
    return bool(np.logical_and.reduce([empty.to_numpy() for empty in cells]).any())


def _is_index_throughout(start: list[str], column: pa.ChunkedArray) -> bool:
    """Whether an index column goes on as it starts: with labels, with whole numbers, or by counting."""
    if not all(cell.isdecimal() for cell in start):
        labels = (normalised(label).strip() for label in column.unique().to_pylist())
        return all(
            label and "\n" not in label and not NUMBER.fullmatch(label) and not is_malformed_number(label)
            for label in labels
        )
    if not pc.all(pc.and_(pc.ascii_is_decimal(column), pc.less(pc.binary_length(column), 19))).as_py():
        return False
    numbers = column.cast(pa.int64()).to_numpy()
    counts = np.diff(numbers) == 1
    return bool(counts.all() or not counts[: len(start) - 1].all())
