"""A table's rows as points to draw: the worst of each group, with its mark and hover text."""

import pandas as pd

from numstab_core.charts.style import marks_of, plain, severity_of
from numstab_core.results.measures import Measure


def worst_points(table: pd.DataFrame, measure: Measure, groups: list[str]) -> pd.DataFrame:
    """One row for each group: its most severely marked, else its worst by the measure.

    Adds `value`, the group's worst, `mark`, `hover`, and `id`, the row's label in `table`.
    """
    rows = table.assign(id=table.index, mark=marks_of(table), badness=measure.badness(table), value=measure.of(table))
    grouped = rows.groupby(groups, dropna=False)
    worst = grouped["value"].transform("max" if measure.higher_is_worse else "min", skipna=False)
    rows = rows.assign(
        own=rows["value"], value=worst, pooled=grouped["id"].transform("size"), rank=severity_of(rows["mark"])
    )
    points = rows.sort_values(["rank", "badness"], ascending=False, kind="stable").drop_duplicates(groups).sort_index()
    columns = (points[key] for key in ("name", "format", "verdict", "own", "value", "pooled"))
    hover = [
        f"<b>{plain(name)}</b><br>{format}: {verdict}<br>{measure.title}: {own:.4g}"
        + (f"<br>one of {pooled:,} here, of which the worst has {value:.4g}" if pooled > 1 else "")
        for name, format, verdict, own, value, pooled in zip(*columns, strict=True)
    ]
    return points.assign(hover=pd.Series(hover, points.index, dtype="str"))
