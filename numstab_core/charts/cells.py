"""A grid of coloured cells that can be clicked. It is drawn with bars, since Plotly's heatmaps send no clicks."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.style import SCALE, mark_traces


def colour_axis(
    values: "pd.Series[float]",
    title: str,
    *,
    logarithmic: bool = False,
    reverse: bool = False,
    include: tuple[float, ...] = (),
) -> tuple["pd.Series[float]", dict[str, Any]]:
    """Each value's place on one colour scale, and the scale. Infinities sit at its ends, NaN at the bad one."""
    with np.errstate(divide="ignore"):
        shades = pd.Series(np.log10(values), values.index) if logarithmic else values
    ends = [*shades[np.isfinite(shades)], *include] or [0.0]
    low, high = min(ends), max(ends)
    if low == high:
        low, high = (low - 1, high) if reverse else (low, high + 1)
    bar: dict[str, Any] = {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0}
    if logarithmic:
        ticks = np.linspace(low, high, 5)
        bar |= {"tickvals": ticks, "ticktext": [f"{10**tick:.2g}" for tick in ticks]}
    axis = {"colorscale": SCALE, "reversescale": reverse, "cmin": low, "cmax": high, "colorbar": bar}
    return shades.fillna(low if reverse else high).clip(low, high), axis


def cell_traces(cells: pd.DataFrame, shown: set[str], mark_size: float = 11, gap: float = 0.06) -> list[Any]:
    """Traces for cells (x, y, shade, mark, hover, id). A click on a cell or its mark sends its id."""
    width, height = cells.get("width", 1.0), cells.get("height", 1.0)
    ones = np.ones(len(cells))
    bars = go.Bar(
        orientation="h",
        y=cells["y"].to_numpy(),
        base=(cells["x"] - width * (1 - gap) / 2).to_numpy(),
        x=ones * np.asarray(width) * (1 - gap),
        width=ones * np.asarray(height) * (1 - gap),
        marker={"color": cells["shade"].to_numpy(), "coloraxis": "coloraxis", "line": {"width": 0}},
        customdata=cells["id"].tolist(),
        hovertext=cells["hover"].to_numpy(),
        hoverinfo="text",
        showlegend=False,
        unselected={"marker": {"opacity": 1}},
    )
    return [bars, *mark_traces(cells, shown, mark_size)]


def as_grid(figure: go.Figure, axis: dict[str, Any]) -> go.Figure:
    figure.update_xaxes(showgrid=False, zeroline=False, fixedrange=True, automargin=True)
    figure.update_yaxes(showgrid=False, zeroline=False, fixedrange=True, automargin=True)
    return figure.update_layout(barmode="overlay", coloraxis=axis)
