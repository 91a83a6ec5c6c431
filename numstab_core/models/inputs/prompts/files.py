"""Reads a .txt, .jsonl, .json, .csv or .tsv file of prompts. See docs/data.md."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.files import text as text_files
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.text import Row, read_rows, separator_in, split_lines
from numstab_core.models.inputs.prompt import MOST_EXAMPLES, Example, check_example_count
from numstab_core.models.inputs.prompts.columns import DataRow, examples_from, is_known_column
from numstab_core.models.inputs.prompts.picture_parts import (
    check_has_no_picture,
    with_named_pictures,
    without_picture_column,
)

MOST_TEXT_BYTES = 100_000_000
_MOST_TITLE_LINES = 10  # above a table's header
# What Cyrillic, Chinese, damaged UTF-8 or a binary file looks like when it is read as Windows-1252.
_GIBBERISH = re.compile(r"[\0\x80-\x9f]|[^\0-\x7f]{6}|[ÂÃ][\xa0-\xbf]|â€")


def read_prompts(file: Path, with_pictures: bool = False) -> tuple[list[Example], str]:
    """Read a file's examples. With them comes a sentence on anything that had to be assumed, or an empty string.

    `with_pictures` is for a model that takes those too. For any other, a turn that holds one is refused.
    """
    with reading_file(file.name):
        text, encoding = text_files.decode(FileRegion.whole(file).whole_content(MOST_TEXT_BYTES))
    is_unicode = encoding.startswith("utf")
    if "\0" in text or (not is_unicode and _GIBBERISH.search(text)):
        raise NumstabError(
            f"{file.name} is not text in UTF-8, UTF-16 or Windows-1252, or is damaged. Save it as UTF-8."
        )
    remark = "" if is_unicode else f"{file.name} is not Unicode, and was read as Windows-1252."

    suffix = file.suffix.lower()
    if suffix == ".txt":
        examples = (Example(line.strip(), origin=origin) for origin, line in _lines(text, file.name))
        return list(islice(examples, MOST_EXAMPLES + 1)), remark
    found = _table_records(text, file.name) if suffix in (".csv", ".tsv") else _json_records(text, file.name)
    records = list(islice(found, MOST_EXAMPLES + 1))
    check_example_count(len(records), file.name)
    if with_pictures:
        return _examples_with_pictures(records, file.parent), remark
    text_examples = examples_from(records)
    for example in text_examples:
        check_has_no_picture(example)
    return text_examples, remark


def _examples_with_pictures(records: list[DataRow], folder: Path) -> list[Example]:
    rows, picture_columns = [], []
    for values, origin in records:
        others, pictures = without_picture_column(values)
        rows.append(DataRow(others, origin))
        picture_columns.append(pictures)
    pairs = zip(examples_from(rows), picture_columns, strict=True)
    return [with_named_pictures(example, column, folder) for example, column in pairs]


def _lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the words that say where it is."""
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield f"Line {number:,} of {name}", line


def _json_records(text: str, name: str) -> Iterator[DataRow]:
    """A .json file is a list of examples, or has one on each line as a .jsonl file does."""
    if name.lower().endswith(".json"):
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError):
            pass
        else:
            items = whole if isinstance(whole, list) else [whole]
            yield from (_record(item, f"Item {number:,} of {name}") for number, item in enumerate(items, 1))
            return
    for origin, line in _lines(text, name):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise NumstabError(f"{origin} is not JSON. Give one whole object on each line.") from error
        yield _record(value, origin)


def _record(value: Any, origin: str) -> DataRow:
    if isinstance(value, dict):
        return DataRow(value, origin)
    return DataRow({"messages" if isinstance(value, list) else "text": value}, origin)


def _table_records(text: str, name: str) -> Iterator[DataRow]:
    lines = split_lines(text)
    start = _header_index(lines)
    # With one column, a comma or a semicolon in a cell need not be quoted.
    separator = separator_in(lines[start]) or "\t"
    body = "\n".join(lines[start:])
    try:
        header, *rows = _rows(body, separator, start + 1, is_csv=name.lower().endswith(".csv")) or [Row(1, [])]
    except NumstabError as error:
        raise NumstabError(f"{name}: {error}") from error
    width = len(header.cells)
    names = [cell.lower() for cell in header.cells]
    repeated = next((cell for cell in names if names.count(cell) > 1 and is_known_column(cell)), None)
    if repeated:
        raise NumstabError(f"{name} has two columns called {repeated!r}. Keep the one that holds the prompts.")
    for row in rows:
        origin = f"Line {row.line:,} of {name}"
        cells = ["\t".join(row.cells)] if width == 1 else row.cells + [""] * (width - len(row.cells))
        if any(cells[width:]):
            raise NumstabError(f"{origin} has more cells than the header. Put quotes around text with {separator!r}.")
        yield DataRow(dict(zip(header.cells, cells, strict=False)), origin)


def _header_index(lines: list[str]) -> int:
    """Find the header: the first line that is not blank, or a later one with known names, if it is wider than that."""
    filled = list(islice((index for index, line in enumerate(lines) if line.strip(" \t,;")), _MOST_TITLE_LINES))
    widest_title = 0
    for index in filled:
        cells = [cell.strip(' "') for cell in lines[index].split(separator_in(lines[index]) or "\t")]
        width = sum(map(bool, cells))
        if any(map(is_known_column, cells)) and (width > widest_title or widest_title == 1):
            return index
        separator = separator_in(lines[filled[-1]]) or "\t"  # of the data, since a title may hold any punctuation
        widest_title = max(widest_title, sum(bool(cell.strip()) for cell in lines[index].split(separator)))
    return filled[0] if filled else 0


def _rows(text: str, separator: str, first_line: int, is_csv: bool) -> list[Row]:
    """The rows that are not empty, the header first.

    CSV has rules for quotes. TSV has none: pandas and spreadsheets quote as in CSV, and other programs write each text
    as it is, quotation marks and all. So quotes join the lines of a TSV only if those lines are no rows by themselves.
    """

    def rows(quoted: bool) -> list[Row]:
        filled = (row for row in read_rows(text, separator, first_line, quoted) if any(row.cells))
        return list(islice(filled, MOST_EXAMPLES + 2))

    if is_csv:
        return rows(quoted=True)
    try:
        with_quotes = rows(quoted=True)
    except NumstabError:
        return rows(quoted=False)
    as_written = rows(quoted=False)
    joined = next((row for row in with_quotes if any("\n" in cell for cell in row.cells)), None)
    if joined is None:
        return with_quotes
    width = len(as_written[0].cells)
    if width > 1 and all(len(row.cells) == width for row in as_written):
        return as_written
    if width == 1 or any("\n" in cell and "\t" in cell for row in with_quotes for cell in row.cells):
        raise NumstabError(
            f"Line {joined.line:,} opens a quote that a later line closes, so they could be one text or several. "
            "Save the prompts as .jsonl or .csv, which leave no doubt."
        )
    return with_quotes
