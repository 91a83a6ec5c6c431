"""Statistics of a measure for each op type or role, and each one's part of the harm."""

import numpy as np
import pandas as pd

from numstab_core.results.showing.shown_measures import MEASURES, Measure
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Verdict

ALL = "all"  # in place of a group's name
_STANDS_OUT = 2  # times its fair part of the harm, or of the tensors in trouble
_LEAST_PART = 0.2  # of the harm, for a group to be worth naming


def harms_of(rows: pd.DataFrame) -> "pd.Series[float]":
    """What each row adds to the error: at the output where that is known, and else in the stored values themselves."""
    for column in ("harm", "share"):
        if rows[column].notna().any():
            return rows[column].fillna(0)
    relative_noise = (10 ** (-rows["sqnr_db"] / 10)).fillna(1).mask(rows["overflow"] > 0, 1)
    return relative_noise * rows["count"]


def harm_words(rows: pd.DataFrame) -> str:
    """What `harms_of` adds up for these rows."""
    return "the output's error" if rows[["harm", "share"]].notna().any(axis=None) else "the rounding error"


def group_statistics(rows: pd.DataFrame, measure: Measure, by: str) -> pd.DataFrame:
    """Summarise a measure for each format and each value of the column `by`, with the most harmful group first.

    The figures are of the finite values, and `in_trouble` counts the rows that are risky or unsafe.
    """
    values = measure.of(rows)
    frame = pd.DataFrame(
        {
            "format": rows["format"],
            by: rows[by],
            "value": values.where(np.isfinite(values) & ((values > 0) | (not measure.logarithmic))),
            "is_in_trouble": rows["verdict"] != Verdict.SAFE,
            "harm": harms_of(rows),
            "count": rows["count"],
        }
    )
    groups = frame.groupby(["format", by], sort=False)
    parts = groups[["harm", "count"]].sum()
    parts = (parts / parts.groupby("format").transform("sum")).fillna(0)
    statistics = pd.DataFrame(
        {
            "tensors": groups.size(),
            "in_trouble": groups["is_in_trouble"].sum(),
            "part_of_harm": parts["harm"],
            "part_of_values": parts["count"],
            "min": groups["value"].min(),
            "lower_quartile": groups["value"].quantile(0.25),
            "median": groups["value"].median(),
            "upper_quartile": groups["value"].quantile(0.75),
            "max": groups["value"].max(),
            "mean": groups["value"].mean(),
            "std": groups["value"].std(ddof=0),
        }
    )
    return statistics.reset_index().sort_values("part_of_harm", ascending=False, kind="stable")


def standing_out(statistics: pd.DataFrame) -> pd.DataFrame:
    """The groups of one format with far more than their fair part of the trouble, or without any, of the harm."""
    if statistics["in_trouble"].any():
        part = statistics["in_trouble"] / statistics["in_trouble"].sum()
        fair_part = statistics["tensors"] / statistics["tensors"].sum()
        holds_all = (part == 1) & (len(statistics) > 1)
    else:
        part = statistics["part_of_harm"]
        fair_part = statistics["part_of_values"]
        holds_all = pd.Series(False, statistics.index)
    is_outstanding = holds_all | ((part >= _STANDS_OUT * fair_part) & (part >= _LEAST_PART))
    return statistics.reindex(part[is_outstanding].sort_values(ascending=False).index)


def loss_statistics(table: pd.DataFrame, by: str, thresholds: Thresholds) -> pd.DataFrame:
    """Summarise the bits lost, as a tracker gives them: one row for all tensors, then one for each value of `by`.

    A NaN spreads to its group's figures, and counts as above the threshold of excess loss.
    """
    above = ~(table["excess_bits"] <= thresholds.max_excess_bits)
    frame = pd.DataFrame({by: table[by], "value": MEASURES["bits_lost"].of(table), "above": above})
    return pd.DataFrame(
        {
            by: label,
            "count": len(group),
            "mean": group["value"].mean(skipna=False),
            "max": group["value"].max(skipna=False),
            "min": group["value"].min(skipna=False),
            "std": group["value"].std(ddof=0, skipna=False),
            "above_threshold": int(group["above"].sum()),
            "share_above": group["above"].mean(),
        }
        for label, group in [(ALL, frame), *frame.groupby(by)]
    )
