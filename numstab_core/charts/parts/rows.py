"""A table's rows as points to draw: the worst of each group, with its mark and hover text."""

import numpy as np
import pandas as pd

from numstab_core.charts.parts.style import MARKS, mark_ranks, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.showing.summaries import shown_verdicts


def worst_points(table: pd.DataFrame, measure: Measure, groups: list[str]) -> pd.DataFrame:
    """Pick one row from each group: its most severely marked, or else its worst by the measure.

    Adds the columns `value`, which is the group's worst, `mark`, `hover`, and `id`, the row's label in `table`.
    """
    group = table.groupby(groups, dropna=False, sort=False).ngroup().to_numpy()
    ranks = mark_ranks(table)
    badness = measure.badness(table).to_numpy()
    rows = np.arange(len(table))
    # Keep each group's highest rows by one key after another, down to its first. A sort of millions would be slow.
    for key in (ranks, badness, -rows):
        highest = np.full(len(table), -np.inf)
        np.maximum.at(highest, group[rows], key[rows].astype(float))
        rows = rows[key[rows] == highest[group[rows]]]
    values = measure.of(table).to_numpy()
    worst = np.zeros(len(rows))
    worst[group[rows]] = values[rows]
    worse_of = np.maximum if measure.higher_is_worse else np.minimum
    with np.errstate(invalid="ignore"):
        worse_of.at(worst, group, values)
    points = table.iloc[rows].assign(
        id=table.index[rows],
        mark=np.array([*MARKS, ""])[ranks[rows]],
        row_value=values[rows],
        value=worst[group[rows]],
        pooled=np.bincount(group)[group[rows]],
        shown=shown_verdicts,
    )
    columns = (points[key] for key in ("name", "format", "shown", "row_value", "value", "pooled"))
    hover = []
    for name, format, verdict, row_value, group_value, pooled in zip(*columns, strict=True):
        text = f"<b>{plain(name)}</b><br>{format}: {verdict}<br>{measure.label}: {measure.text(row_value, '.4g')}"
        if pooled > 1:
            text += f"<br>The worst of the {pooled:,} tensors here: {measure.text(group_value, '.4g')}"
        hover.append(text)
    return points.assign(hover=pd.Series(hover, points.index, dtype="str"))
