"""A table's rows as points to draw: the worst of each group, with its mark and hover text."""

import numpy as np
import pandas as pd

from numstab_core.charts.parts.style import MARKS, mark_ranks, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.showing.summaries import shown_verdicts


def worst_points(table: pd.DataFrame, measure: Measure, groups: list[str]) -> pd.DataFrame:
    """One row for each group: its most severely marked, else its worst by the measure.

    Adds `value`, the group's worst, `mark`, `hover`, and `id`, the row's label in `table`.
    """
    group = table.groupby(groups, dropna=False, sort=False).ngroup().to_numpy()
    ranks, badness = mark_ranks(table), measure.badness(table).to_numpy()
    rows = np.arange(len(table))
    for key in (ranks, badness, -rows):  # no sort, since there can be millions
        top = np.full(len(table), -np.inf)
        np.maximum.at(top, group[rows], key[rows].astype(float))
        rows = rows[key[rows] == top[group[rows]]]
    values = measure.of(table).to_numpy()
    worst = np.zeros(len(rows))
    worst[group[rows]] = values[rows]
    with np.errstate(invalid="ignore"):
        (np.maximum if measure.higher_is_worse else np.minimum).at(worst, group, values)
    points = table.iloc[rows].assign(
        id=table.index[rows],
        mark=np.array([*MARKS, ""])[ranks[rows]],
        own=values[rows],
        value=worst[group[rows]],
        pooled=np.bincount(group)[group[rows]],
        shown=shown_verdicts,
    )
    columns = (points[key] for key in ("name", "format", "shown", "own", "value", "pooled"))
    hover = [
        f"<b>{plain(name)}</b><br>{format}: {verdict}<br>{measure.label}: {measure.text(own, '.4g')}"
        + (f"<br>The worst of the {pooled:,} tensors here: {measure.text(value, '.4g')}" if pooled > 1 else "")
        for name, format, verdict, own, value, pooled in zip(*columns, strict=True)
    ]
    return points.assign(hover=pd.Series(hover, points.index, dtype="str"))
