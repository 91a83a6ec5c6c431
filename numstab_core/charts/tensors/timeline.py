"""A measure along the layers of a model, or along the steps of a run, with a panel for each format, worst first."""

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.charts.parts.layer_axis import layers_and_components, short_labels
from numstab_core.charts.parts.rows import worst_points
from numstab_core.charts.parts.style import FORMAT_COLOURS, GROUP_COLOURS, NEUTRAL, finish, mark_traces, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.results.verdicts import Thresholds

MOST_PLACES = 150  # along the axis; beyond that, neighbours of one op type are pooled


def timeline_points(
    table: pd.DataFrame, measure: Measure, thresholds: Thresholds, along: str = "position"
) -> pd.DataFrame:
    """Pick the worst row of each format and op type at each point along `position` or `step`, with x, y and limit."""
    x = table[along].astype("int64")
    if along == "position" and table["recipe"].notna().any():  # a trace, in which each batch runs the same ops again
        x = x.groupby([table[column] for column in ("role", "module", "op", "line")], dropna=False).transform("min")
    pooled = max(math.ceil(x.nunique() / MOST_PLACES), 1)
    slot = pd.Series(pd.factorize(x, sort=True)[0], table.index) // pooled
    points = worst_points(table.assign(x=x, place=slot), measure, ["format", "op_type", "place"])
    limit = measure.limit(points, thresholds)
    return points.assign(y=points["value"], limit=np.nan if limit is None else limit).sort_values("x", kind="stable")


def _drawable(points: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """Deal with the points that the axis cannot show: marked ones go to its bad end, and harmless ones are left out.

    So are exact tensors, such as masks, which would squeeze all the others' bits lost into one line.
    """
    fits_the_axis = (points["y"].abs() < np.inf) & ((points["y"] > 0) | (not measure.logarithmic))
    if measure.key == "bits_lost" and points["y"].dropna().median() > 0:
        fits_the_axis &= points["sqnr_db"] < np.inf
    known = pd.concat([points["y"][fits_the_axis], points["limit"].dropna()])
    bad_end = 1.0
    if not known.empty:
        bad_end = known.max() if measure.higher_is_worse else known.min()
    return points.assign(y=points["y"].where(fits_the_axis, bad_end))[fits_the_axis | (points["mark"] != "")]


def timeline(table: pd.DataFrame, measure: Measure, thresholds: Thresholds, along: str = "position") -> go.Figure:
    """Draw a measure along `position` or `step`, with a panel for each format, the worst first."""
    points = timeline_points(table, measure, thresholds, along)
    formats = list(worst_rows(points, measure)["format"].unique())
    figure = make_subplots(len(formats), 1, shared_xaxes=True, vertical_spacing=0.18 / len(formats))
    shown: set[str] = set()
    for row, format in enumerate(formats, 1):
        panel = points[points["format"] == format]
        drawn = _drawable(panel, measure)
        traces = []
        if panel["limit"].notna().any():
            limits = panel.groupby("x")["limit"].max()
            line = {"color": NEUTRAL, "dash": "dash", "width": 1.5, "shape": "hvh"}
            traces.append(
                _series("threshold", shown, x=limits.index, y=limits, mode="lines", line=line, hoverinfo="y+name")
            )
        for op_type, rows in drawn.groupby("op_type"):
            traces.append(
                _series(
                    str(op_type),
                    shown,
                    x=rows["x"],
                    y=rows["y"],
                    hovertext=rows["hover"].to_numpy(),
                    hoverinfo="text",
                    mode="lines+markers" if along == "step" else "markers",
                    marker={"color": GROUP_COLOURS.get(str(op_type), NEUTRAL), "size": 7 if len(drawn) < 250 else 5},
                )
            )
        figure.add_traces([*traces, *mark_traces(drawn, shown, 12)], rows=row, cols=1)
        if drawn.empty and (panel["sqnr_db"] == np.inf).all():
            middle = {"xref": "x domain", "yref": "y domain", "x": 0.5, "y": 0.75}
            figure.add_annotation(
                text="All exact", showarrow=False, row=row, col=1, exclude_empty_subplots=False, **middle
            )
        colour = FORMAT_COLOURS.get(format, NEUTRAL)
        title = f"<span style='color:{colour}'><b>{plain(format)}</b></span><br>{measure.title}"
        figure.update_yaxes(title=title, type="log" if measure.logarithmic else "linear", row=row, col=1)
    figure.update_yaxes(exponentformat="power", minorloglabels="none", zeroline=False, title_font={"size": 12})
    figure.update_xaxes(row=len(formats), col=1, **_x_axis(table, along))
    return finish(figure, 170 + max(140 * len(formats), 320)).update_layout(margin={"t": 40})


def _series(name: str, shown: set[str], **style: object) -> go.Scatter:
    """Make a trace, which joins the legend unless its name is in `shown` already."""
    trace = go.Scatter(name=plain(name), legendgroup=name, showlegend=name not in shown, **style)
    shown.add(name)
    return trace


def _x_axis(table: pd.DataFrame, along: str) -> dict[str, object]:
    """Return the settings of the x axis. Along positions, its ticks are the names of layers."""
    if along == "step":
        return {"title": "Step"}
    rows = table.drop_duplicates("position").sort_values("position")
    layers = layers_and_components(rows, len(rows))[0]
    starts = rows["position"][~layers.duplicated()]
    # The first layer to start in each stretch of the axis, so that labels never overlap.
    starts = starts[~((starts - rows["position"].min()) // max(len(rows) / 14, 1)).duplicated()]
    return {
        "title": "Execution order" if (table["recipe"] != "").any() else "Layer order",
        "tickvals": starts.tolist(),
        "ticktext": [plain(label) for label in short_labels(layers[starts.index].tolist(), 22)],
    }
