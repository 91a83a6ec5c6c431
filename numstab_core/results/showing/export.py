"""A Run as strict JSON, and any table as CSV that is safe to open in a spreadsheet."""

import json
import math
import re
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.results.run import Run, conclusions
from numstab_core.results.showing.kinds import presentation

# Wherever a cell can start: a spreadsheet that splits at semicolons or tabs takes no notice of our quotes.
_FORMULA = re.compile(r"""(?:^|(?<=[\r\n\t;]))(?=[ "]*[=+\-@])|^(?=\s+[=+\-@]|[\t\r])""")


def _strict(value: Any) -> Any:
    """Convert a nest of values to what strict JSON can hold."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _strict(value.tolist())
    return None if value is pd.NA else value


def strict_json(value: Any) -> str:
    """Write JSON that every parser takes: numbers that are not finite become strings."""
    return json.dumps(_strict(value), allow_nan=False, indent=1)


def to_json(run: Run) -> str:
    """Write a Run as the JSON that `--json` prints."""
    opening = {"verdict": run.verdict, "checks": [vars(check) for check in run.checks]}
    return strict_json(opening | conclusions(run) | run.details | presentation(run).json_rows(run))


def as_text_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with its lists, such as shapes, written out as text."""
    lists = [column for column in table if str(column).lower() in ("shape", "exponents")]
    return table.assign(**{str(column): [str(value) for value in table[column].tolist()] for column in lists})


def defuse(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    text = [column for column in table if table[column].dtype.kind == "O"]
    return table.assign(**{str(column): table[column].map(_defused) for column in text})


def _defused(cell: Any) -> Any:
    return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell


def to_csv(table: pd.DataFrame) -> str:
    """Write a table as CSV, with no cell that a spreadsheet would run."""
    cells = defuse(as_text_cells(table))
    reals = cells.select_dtypes("float").columns
    # A NaN is a result and is spelled out; a missing step or label is left blank.
    cells = cells.assign(**{column: cells[column].astype(object).fillna("NaN") for column in reals})
    return cells.to_csv(index=False, lineterminator="\r\n")  # only the characters that end a line get a cell quoted
