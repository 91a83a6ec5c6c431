"""A measure along the layers of a model, or along the steps of a run, with a line for each format."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.layer_axis import layers_and_components, short_labels
from numstab_core.charts.parts.measure_axis import worse_axis
from numstab_core.charts.parts.rows import worst_points
from numstab_core.charts.parts.shades import capped
from numstab_core.charts.parts.style import NEUTRAL, colour_of_format, finish, mark_traces, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.verdicts import Thresholds

MOST_PLACES = 150  # along the axis; beyond that, neighbours are pooled
_MOST_TICKS = 14
_BEYOND = 0.2  # of the axis, between its worst value and the points that have none


def timeline_points(
    table: pd.DataFrame, measure: Measure, thresholds: Thresholds, along: str = "position"
) -> pd.DataFrame:
    """Pick the worst row of each format at each place along `position` or `step`, with its x, y and limit."""
    x = table["step"].astype("int64") if along == "step" else _places_in_model(table)
    pooled = max(math.ceil(x.nunique() / MOST_PLACES), 1)
    slot = pd.Series(pd.factorize(x, sort=True)[0], table.index) // pooled
    points = worst_points(table.assign(x=x.groupby(slot).transform("min")), measure, ["format", "x"])
    limit = measure.limit(points, thresholds)
    return points.assign(y=points["value"], limit=np.nan if limit is None else limit).sort_values("x", kind="stable")


def _places_in_model(table: pd.DataFrame) -> "pd.Series[int]":
    """Number the rows' tensors or ops in order, alike in every format and with no gaps."""
    position = table["position"].astype("int64")
    if (table["recipe"] != "").any():
        position = _first_executions(table)
    return pd.Series(pd.factorize(position, sort=True)[0], table.index)


def _first_executions(table: pd.DataFrame) -> "pd.Series[int]":
    """The position at which each op of a trace first runs, since each batch runs the same ops again.

    Some ops come and go with the format. So positions are those of the format with the most ops, and an op that this
    one lacks goes with the op before it.
    """
    site = table.groupby(["role", "module", "op", "line"], dropna=False).ngroup()
    is_fullest = table["format"] == site.groupby(table["format"]).nunique().idxmax()
    first_positions = table["position"][is_fullest].groupby(site[is_fullest]).min()
    return site.map(first_positions).groupby(table["format"]).ffill().fillna(0).astype("int64")


def _drawable(points: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """Deal with the points that the axis cannot show: marked ones go past its bad end, and harmless ones are left out.

    So are exact tensors, such as masks, which would squeeze all the others' bits lost into one line.
    """
    fits_the_axis = (points["y"].abs() < np.inf) & ((points["y"] > 0) | (not measure.logarithmic))
    if measure.key == "bits_lost" and points["y"].dropna().median() > 0:
        fits_the_axis &= points["sqnr_db"] < np.inf
    known = pd.concat([points["y"][fits_the_axis], points["limit"].dropna()])
    bad_end = 1.0
    if not known.empty:
        worst, best = (known.max(), known.min()) if measure.higher_is_worse else (known.min(), known.max())
        bad_end = worst * (worst / best) ** _BEYOND if measure.logarithmic else worst + (worst - best) * _BEYOND
    return points.assign(y=points["y"].where(fits_the_axis, bad_end))[fits_the_axis | (points["mark"] != "")]


def timeline(table: pd.DataFrame, measure: Measure, thresholds: Thresholds, along: str = "position") -> go.Figure:
    """Draw a measure along `position` or `step`. Worse is always higher, so trouble lies above the dashed limit."""
    points = timeline_points(table, measure, thresholds, along)
    values, title = capped(points["y"], measure)
    drawn = _drawable(points.assign(y=values), measure)
    figure = go.Figure(list(_limit_lines(points)))
    for format in table["format"].unique():
        line = drawn[drawn["format"] == format]
        figure.add_scatter(
            x=line["x"],
            y=line["y"],
            name=plain(format),
            hovertext=line["hover"].to_numpy(),
            hoverinfo="text",
            mode="lines+markers",
            line={"color": colour_of_format(format), "width": 1.5},
            marker={"size": 5 if len(line) < 100 else 3},
            showlegend=True,
        )
    figure.add_traces(mark_traces(drawn, set(), 11))
    figure.update_yaxes(
        **worse_axis(measure, title),
        zeroline=False,
    )
    figure.update_xaxes(**({"title": "Step"} if along == "step" else _layer_axis(table)))
    return finish(figure, 400).update_layout(margin={"t": 36})


def _limit_lines(points: pd.DataFrame) -> Iterator[go.Scatter]:
    """A dashed line for each limit. One that belongs to a single format has that format's colour."""
    with_limit = points[points["limit"].notna()]
    limits = with_limit.groupby(with_limit.groupby("format")["limit"].transform("max"), sort=False)
    for _, rows in limits:
        formats = list(rows["format"].unique())
        is_of_one_format = len(formats) == 1 and points["format"].nunique() > 1
        colour = colour_of_format(formats[0]) if is_of_one_format else NEUTRAL
        yield go.Scatter(
            x=rows["x"],
            y=rows["limit"],
            name=f"limit in {plain(formats[0])}" if is_of_one_format else "limit",
            mode="lines",
            line={"color": colour, "dash": "dash", "width": 1.2, "shape": "hvh"},
            hoverinfo="skip",
            legendrank=2000,
        )


def _layer_axis(table: pd.DataFrame) -> dict[str, object]:
    """The settings of an x axis whose ticks are the names of layers."""
    rows = table.assign(x=_places_in_model(table)).drop_duplicates("x").sort_values("x")
    layers = layers_and_components(rows, len(rows))[0]
    is_start = ~layers.duplicated()
    ticks: dict[int, str] = {}  # far enough apart that their labels never overlap
    for x, layer in zip(rows["x"][is_start], layers[is_start], strict=True):
        if not ticks or x - max(ticks) >= len(rows) / _MOST_TICKS:
            ticks[x] = layer
    return {
        "title": "Execution order" if (table["recipe"] != "").any() else "Layer order",
        "tickvals": list(ticks),
        "ticktext": [plain(label) for label in short_labels(list(ticks.values()), 22)],
        "showgrid": True,
    }
