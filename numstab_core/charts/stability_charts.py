"""The charts of a stability report."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.layer_axis import pooled_axis
from numstab_core.charts.parts.style import ACCENT, MARKS, NEUTRAL, VERDICT_COLOURS, finish, plain

_MOST_LAYERS = 200


def outcome_grid(grid: pd.DataFrame) -> go.Figure:
    """Draw each test on each input. A cell that failed says so, whatever its score."""
    passed = grid.pivot_table(index="test", columns="input", values="passed", sort=False)
    scores = grid.pivot_table(index="test", columns="input", values="score", sort=False)
    text = np.where(passed, "pass", scores.map(lambda score: f"fail<br>{score:.2f}"))
    colours = [[0, VERDICT_COLOURS["unsafe"]], [1, VERDICT_COLOURS["safe"]]]
    cells = go.Heatmap(
        z=passed.to_numpy(float),
        x=list(passed.columns),
        y=list(passed.index),
        text=text,
        texttemplate="%{text}",
        textfont={"color": "white"},
        zmin=0,
        zmax=1,
        colorscale=colours,
        showscale=False,
        xgap=3,
        ygap=3,
        hovertemplate="%{y} on %{x}: %{text}<extra></extra>",
    )
    figure = go.Figure(cells)
    figure.update_yaxes(autorange="reversed", showgrid=False)
    figure.update_xaxes(title="Input", showgrid=False)
    return finish(figure, 320).update_layout(margin={"t": 8})


def layer_ranges(layers: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Return each layer's lowest and highest value of a measure over the inputs, in order. NaN if any is."""
    rows = layers[layers["measure"] == measure]
    calls = rows.groupby(["layer", "input"], sort=False)["value"]
    per_input = calls.max().where(calls.count() == calls.size()).reset_index()
    slots, names = pooled_axis(per_input["layer"].replace("", "(model)"), _MOST_LAYERS)
    values = per_input["value"].groupby(slots)
    known = values.count() == values.size()
    return pd.DataFrame({"layer": names, "low": values.min().where(known), "high": values.max().where(known)})


def layer_chart(layers: pd.DataFrame, measure: str, title: str) -> go.Figure:
    """Draw the range of a measure along the layers, with a cross at each layer where it is not finite."""
    ranges = layer_ranges(layers, measure)
    figure = go.Figure()
    hover = [plain(name) for name in ranges["layer"]]
    for column, name, colour in (("low", "lowest over the inputs", NEUTRAL), ("high", "highest", ACCENT)):
        figure.add_scatter(
            y=ranges[column], name=name, mode="lines+markers", marker={"color": colour, "size": 5}, hovertext=hover
        )
    broken = ~np.isfinite(ranges["high"])
    if broken.any():
        top = ranges["high"][~broken].max() if not broken.all() else 1.0
        marker = {"symbol": MARKS["nan"].symbol, "color": VERDICT_COLOURS["unsafe"], "size": 10}
        figure.add_scatter(
            x=ranges.index[broken],
            y=[top] * broken.sum(),
            mode="markers",
            name="not finite",
            marker=marker,
            hovertext=np.array(hover)[broken],
        )
    figure.update_xaxes(title="Layer").update_yaxes(title=title, type="log", exponentformat="power")
    return finish(figure, 320).update_layout(margin={"t": 30})
