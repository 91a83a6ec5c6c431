"""How a measure is spread within each op type or role, beside that group's part of the harm."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.charts.parts.measure_axis import worse_axis
from numstab_core.charts.parts.rows import worst_points
from numstab_core.charts.parts.shades import capped
from numstab_core.charts.parts.style import NEUTRAL, colour_of_format, finish, mark_traces, plain
from numstab_core.results.showing.groups import group_statistics, harm_words
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.verdicts import Thresholds

_BAND = 0.76  # of a group's row, which its formats share
_QUANTILES = ("min", "lower_quartile", "median", "upper_quartile", "max")


def group_chart(rows: pd.DataFrame, measure: Measure, by: str, thresholds: Thresholds) -> go.Figure:
    """Draw a row for each group, the most harmful first, with a lane for each format.

    On the left, a box spans the quartiles and its line the extremes. On the right, a bar is the group's part of the
    harm, and a tick its part of the values, which is what it would get if no group did worse than another.
    """
    statistics = group_statistics(rows, measure, by)
    groups = list(statistics[by].unique())
    formats = list(rows["format"].unique())
    lane_height = _BAND / len(formats)

    def lanes(frame: pd.DataFrame) -> "pd.Series[float]":
        offsets = (frame["format"].map(formats.index).astype(float) + 0.5) * lane_height - _BAND / 2
        return frame[by].map(groups.index).astype(float) + offsets

    figure = make_subplots(1, 2, shared_yaxes=True, column_widths=[0.6, 0.4], horizontal_spacing=0.05)
    title = capped(statistics["max"], measure)[1]
    for format in formats:
        of_format = statistics[statistics["format"] == format].assign(y=lanes)
        figure.add_trace(_boxes(of_format.dropna(subset="median"), format, measure, lane_height), row=1, col=1)
        figure.add_trace(_harm_bars(of_format, format, lane_height), row=1, col=2)
    figure.add_trace(_fair_parts(statistics.assign(y=lanes)), row=1, col=2)

    worst = worst_points(rows, measure, ["format", by])
    at_the_bad_end = statistics["max"].max() if measure.higher_is_worse else statistics["min"].min()
    x = capped(worst["row_value"].where(worst["row_value"].abs() < float("inf"), at_the_bad_end), measure)[0]
    figure.add_traces(mark_traces(worst.assign(x=x, y=lanes), set()), rows=1, cols=1)
    limits = measure.limit(worst, thresholds)
    if limits is not None and limits.nunique() == 1:
        line = {"color": NEUTRAL, "dash": "dash", "width": 1.2}
        ends = {"x": [limits.max()] * 2, "y": [-0.5, len(groups) - 0.5]}
        figure.add_scatter(**ends, mode="lines", line=line, name="limit", hoverinfo="skip", row=1, col=1)

    figure.update_xaxes(
        **worse_axis(measure, title),
        showgrid=True,
        zeroline=False,
        col=1,
    )
    figure.update_xaxes(title=f"Part of {harm_words(rows)}", tickformat=".0%", range=[0, 1.03], showgrid=True, col=2)
    figure.update_yaxes(range=[len(groups) - 0.5, -0.5], showgrid=False, zeroline=False)
    figure.update_yaxes(tickvals=list(range(len(groups))), ticktext=list(map(plain, groups)), col=1)
    height = 110 + len(groups) * min(max(22 * len(formats), 44), max(300 // len(groups), 14 * len(formats)))
    return finish(figure, height).update_layout(margin={"t": 36}, barmode="overlay")


def _boxes(statistics: pd.DataFrame, format: str, measure: Measure, lane_height: float) -> go.Box:
    low, lower_quartile, median, upper_quartile, high = (capped(statistics[key], measure)[0] for key in _QUANTILES)
    return go.Box(
        y=statistics["y"],
        lowerfence=low,
        q1=lower_quartile,
        median=median,
        q3=upper_quartile,
        upperfence=high,
        orientation="h",
        width=0.7 * lane_height,
        line={"color": colour_of_format(format), "width": 1.5},
        hoverinfo="x",
        legendgroup=format,
        showlegend=False,
    )


def _harm_bars(statistics: pd.DataFrame, format: str, lane_height: float) -> go.Bar:
    return go.Bar(
        x=statistics["part_of_harm"],
        y=statistics["y"],
        orientation="h",
        width=0.8 * lane_height,
        marker_color=colour_of_format(format),
        name=plain(format),
        legendgroup=format,
        hovertemplate="%{x:.1%}",
    )


def _fair_parts(statistics: pd.DataFrame) -> go.Scatter:
    return go.Scatter(
        x=statistics["part_of_values"],
        y=statistics["y"],
        mode="markers",
        marker={"symbol": "line-ns", "size": 14, "line": {"color": NEUTRAL, "width": 3}},
        name="part of the values",
        hovertemplate="%{x:.1%}",
        cliponaxis=False,
    )
