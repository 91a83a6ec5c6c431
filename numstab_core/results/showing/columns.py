"""What people call each column of a table."""

import pandas as pd

from numstab_core.results.showing.shown_measures import MEASURES, Measure
from numstab_core.results.showing.summaries import shown_verdicts

# The columns whose own name would not do, beside those of the measures.
_LABELS = {
    "abs_error": "Absolute error",
    "bits": "Correct bits",
    "bits_in": "Correct bits coming in",
    "count": "Values",
    "dtype": "Stored as",
    "executions": "Times run",
    "grad_norm": "Gradient norm",
    "in_trouble": "Risky or unsafe",
    "inf": "Infinite",
    "kl": "KL",
    "line": "Source line",
    "max": "Highest",
    "min": "Lowest",
    "nan": "NaN",
    "part_of_harm": "Part of the harm",
    "part_of_values": "Part of the values",
    "rel_error": "Relative error",
    "share_basis": "Share is",
    "std": "Standard deviation",
    "time_share": "Time, with fp32 as 1",
    "top1": "Same first choice",
    "underflow": "Values that become zero",
    "unread": "Values left unknown",
}
_WORDS = {
    "abs": "absolute",
    "rel": "relative",
    "max": "highest",
    "min": "lowest",
    "std": "deviation of",
    "grad": "gradient",
}

_NAMING_COLUMNS = ["step", "name", "format", "verdict"]
_FIGURE_COLUMNS = [
    "op_type", "role", "harm", "share", "sqnr_db", "excess_bits", "bits_lost", "bits_dropped", "cosine",
    "headroom_bits", "overflow", "underflow", "nan", "inf", "max_abs_error", "max_rel_error", "max_ulp_error", "min",
    "max", "mean", "std", "dtype", "shape", "bytes_before", "bytes_after",
]  # fmt: skip
_OPTIONAL_COLUMNS = ("step", "harm", "share", "bits_dropped", "cosine", "max_ulp_error")


def label_of(column: str) -> str:
    if column in MEASURES:
        return MEASURES[column].title
    return _LABELS.get(column) or " ".join(_WORDS.get(word, word) for word in column.split("_")).capitalize()


def labelled(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.rename(columns=lambda column: label_of(str(column)))


def main_columns(rows: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """The columns of a Run's rows that people look at, starting with the measure that a chart draws."""
    unused = {column for column in _OPTIONAL_COLUMNS if rows[column].isna().all()}
    if not rows["bytes_before"].any():
        unused |= {"bytes_before", "bytes_after"}
    columns = dict.fromkeys([*_NAMING_COLUMNS, measure.key, *_FIGURE_COLUMNS])
    shown = rows.assign(verdict=shown_verdicts(rows), **{measure.key: measure.of(rows)})
    return shown[[column for column in columns if column not in unused]]
