"""Cuts text from a spreadsheet, pandas or `np.savetxt` into cells, and settles what its commas mean."""

import re
from itertools import islice
from typing import NamedTuple

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers.text.spellings import NUMBER
from numstab_core.files.text import Row, read_rows, separator_in, split_lines

_WITH_COMMA = re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:[. ]\d{3})+),\d+(?:[eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Digits in groups, by the decimal mark that goes with them.
_GROUPED = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:[. ]\d{3})+(,\d+)?"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:[,' ]\d{3})+(\.\d+)?"),
}
COMMENT = re.compile(r"\s*```|\s*#(?!N/A|[A-Z/0]+[!?]|[,;\t])")  # but no spreadsheet error, and no column called #
_SAMPLE_LINES = 50


class Cut(NamedTuple):
    """A text cut into rows of cells, with the marks that it turned out to use."""

    rows: list[Row]
    separator: str
    decimal_mark: str  # as it was written


def ambiguous_comma(cell: str) -> NumstabError:
    return NumstabError(
        f"The comma in {cell[:40]} could be a separator, a decimal comma or a thousands mark. Write numbers with a "
        "point, and put a space after a comma that separates them."
    )


def check_cell_count(text: str) -> None:
    """Raise NumstabError if the text has more cells than the limit.

    The first two tests are quick, and settle it unless spaces or old line ends part the cells.
    """
    certain = sum(text.count(mark) for mark in ",;\t\n" if mark in text)
    if certain + sum(text.count(mark) for mark in " \r" if mark in text) <= limits.TEXT_CELLS:
        return
    ends = re.finditer(r"[,;\t\n]|(?<![,;\s]) |\r(?!\n)", text)
    if certain > limits.TEXT_CELLS or next(islice(ends, limits.TEXT_CELLS, None), None):
        raise NumstabError(f"There are more cells than the limit of {limits.TEXT_CELLS:,}. Save them as .npy.")


def cut_into_cells(text: str) -> Cut:
    """Cut normalised text into cells, without blank lines and comments, and with decimal points."""
    numbered = enumerate(split_lines(text), 1)
    lines = {number: line for number, line in numbered if line.strip(" \x1a") and not COMMENT.match(line)}
    sample = _line_with_separator(list(lines.values()))
    separator = separator_in(sample) or (" " if " " in sample.strip() else ",")
    if separator == "," and _is_one_column(list(lines.values())):
        separator = ";"
    elif separator == ",":
        before_a_space = re.search(r"[-+\d.]*\d,\d+(?= +[-+\d])", sample)
        if before_a_space:
            raise ambiguous_comma(before_a_space[0])
    rows = [next(read_rows(line.strip(" "), separator, number)) for number, line in lines.items()]
    _ungroup(rows)
    return Cut(rows, separator, _use_points(rows, separator))


def _line_with_separator(lines: list[str]) -> str:
    """The line that shows the separator: the last, since titles come first, unless that is a lone number."""
    lines = [re.sub(r'"[^"]*"', '""', line) for line in lines[-_SAMPLE_LINES:]]
    *earlier, last = [line for line in lines if re.search(r'\d|"|nan|inf', line, re.IGNORECASE)] or [""]
    if not NUMBER.fullmatch(last.strip()):
        return last
    for line in earlier:
        cells = re.split(r"[\t;, ]+", line.strip())
        if len(cells) > 1 and all(map(NUMBER.fullmatch, cells)):
            return line
    return last


def _is_one_column(lines: list[str]) -> bool:
    """Whether lines such as 1,5 are one decimal each, rather than two whole numbers.

    A header, or a line without a comma, tells which.
    """
    lines = ["nan" if line.strip() == '""' else line.strip() for line in lines]  # which is how pandas writes NaN
    start = next(
        (i for i, line in enumerate(lines) if _WITH_COMMA.fullmatch(line) or NUMBER.fullmatch(line)), len(lines)
    )
    body = lines[start:]
    commas = [line for line in body if "," in line]
    if len(lines) < 2 or not commas or not all(_WITH_COMMA.fullmatch(line) or NUMBER.fullmatch(line) for line in body):
        return False
    if start and "," in re.sub(r'"[^"]*"', "", lines[start - 1]) and len(commas) == len(body):
        return False
    if not start and len(commas) == len(body) and all(re.search("[. ]", line) for line in commas):
        return False  # such as 1.234,5: a fraction and a whole number
    if start or len(commas) < len(body) or any(re.search(r",0\d|-0,", line) for line in commas):
        if all(map(_MAYBE_THOUSANDS.fullmatch, commas)):
            raise ambiguous_comma(commas[0])
        return True
    raise ambiguous_comma(commas[0])


def _ungroup(rows: list[Row]) -> None:
    """Remove the thousands marks, in place.

    One cell such as 1.234,5 shows which mark is which. Without it, 1.234 is a fraction.
    """
    cells = [cell for row in rows for cell in row.cells if not NUMBER.fullmatch(cell)]
    for decimal, grouped in _GROUPED.items():
        if any(match and match[1] for match in map(grouped.fullmatch, cells)):
            for row in rows:
                row.cells = [
                    re.sub(rf"[^-+\d{decimal}]", "", cell) if grouped.fullmatch(cell) else cell for cell in row.cells
                ]
            return


def _use_points(rows: list[Row], separator: str) -> str:
    """Turn decimal commas into points, in place. Returns the mark that was written."""
    commas = [cell for row in rows for cell in row.cells if "," in cell and _WITH_COMMA.fullmatch(cell)]
    if not commas:
        return "."
    points = ((cell, row.line) for row in rows for cell in row.cells if "." in cell and NUMBER.fullmatch(cell))
    point = next(points, None)
    if point:
        line = next(row.line for row in rows if commas[0] in row.cells)
        raise NumstabError(
            f"{commas[0][:40]} on line {line:,} has a comma, but {point[0][:40]} on line {point[1]:,} has a point. "
            "Write all numbers with the same decimal mark, and none with a thousands mark."
        )
    if separator != ";" and all(map(_MAYBE_THOUSANDS.fullmatch, commas)):
        raise ambiguous_comma(commas[0])
    for row in rows:
        row.cells = [cell.replace(",", ".") if _WITH_COMMA.fullmatch(cell) else cell for cell in row.cells]
    return ","
