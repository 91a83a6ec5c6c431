"""How a measure is distributed within each op type or role."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.style import GROUP_COLOURS, NEUTRAL, finish, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.verdicts import Thresholds

_BINS = 40


def finite_values(table: pd.DataFrame, measure: Measure, by: str) -> dict[str, np.ndarray]:
    """Group the measure's values by the column `by`, less those that its axis cannot show."""
    values = measure.of(table)
    finite = np.isfinite(values) & ((values > 0) | (not measure.logarithmic))
    return {str(group): rows.to_numpy() for group, rows in values[finite].groupby(table[by][finite])}


def box_plot(table: pd.DataFrame, measure: Measure, by: str, thresholds: Thresholds) -> go.Figure:
    """Draw each group's quartiles, with whiskers out to the extremes, so that the worst tensor is always in view."""
    figure = go.Figure()
    for group, values in finite_values(table, measure, by).items():
        low, q1, median, q3, high = ([value] for value in np.quantile(values, [0, 0.25, 0.5, 0.75, 1]))
        figure.add_box(
            y=[plain(group)],
            lowerfence=low,
            q1=q1,
            median=median,
            q3=q3,
            upperfence=high,
            mean=[values.mean()],
            orientation="h",
            name=plain(group),
            marker_color=GROUP_COLOURS.get(group, NEUTRAL),
            showlegend=False,
        )
    figure.update_yaxes(autorange="reversed", type="category")
    return _with_threshold(figure, table, measure, thresholds)


def histogram(table: pd.DataFrame, measure: Measure, by: str, thresholds: Thresholds) -> go.Figure:
    """Draw a histogram of the measure, stacked by the column `by`."""
    groups = finite_values(table, measure, by)
    figure = go.Figure()
    everything = np.concatenate([*groups.values(), []])
    low, high = (everything.min(), everything.max()) if groups else (0.0, 1.0)
    if measure.logarithmic and groups:
        edges = np.geomspace(low, max(high, low * 1.001), _BINS + 1)
    else:
        edges = np.linspace(low, max(high, low + 1e-6 * max(abs(low), 1)), _BINS + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    widths = 0.95 * np.diff(edges)
    for group, values in groups.items():
        counts, _ = np.histogram(values, edges)
        colour = GROUP_COLOURS.get(group, NEUTRAL)
        figure.add_bar(x=middles, width=widths, y=counts, name=plain(group), marker_color=colour)
    figure.update_layout(barmode="stack", showlegend=True, yaxis_title="Count")
    return _with_threshold(figure, table, measure, thresholds)


def _with_threshold(figure: go.Figure, table: pd.DataFrame, measure: Measure, thresholds: Thresholds) -> go.Figure:
    """Finish the figure, with a line at the threshold if all rows share one."""
    limit = measure.limit(table, thresholds)
    if limit is not None and limit.nunique() == 1:
        line = {"color": NEUTRAL, "dash": "dash", "width": 1.5}
        figure.add_vline(
            limit.iloc[0], line=line, label={"text": "threshold", "textposition": "end", "font": {"size": 11}}
        )
    if measure.logarithmic:
        figure.update_xaxes(type="log", exponentformat="power", minorloglabels="none")
    return finish(figure.update_xaxes(title=measure.title, zeroline=False), 330)
