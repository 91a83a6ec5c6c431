"""A grid of coloured cells that can be clicked. It is drawn with bars, since Plotly's heatmaps send no clicks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from numstab_core.charts.parts.style import SCALE, mark_traces


def colours_at(positions: ArrayLike, scale: Mapping[float, tuple[float, ...]] = SCALE) -> list[str]:
    """Return the colours at these positions, 0 to 1, of the scale.

    Given numbers, Plotly logs a slow warning for each bar.
    """
    channels = (np.interp(np.asarray(positions), list(scale), channel) for channel in zip(*scale.values(), strict=True))
    return [f"rgba({r:.0f},{g:.0f},{b:.0f},{a:.2f})" for r, g, b, a in zip(*channels, strict=True)]


def colour_axis(
    values: "pd.Series[float]",
    title: str,
    *,
    logarithmic: bool = False,
    include: tuple[float, ...] = (),
) -> tuple[list[str], dict[str, Any]]:
    """Return each value's colour, and the Plotly colour axis that explains them.

    Infinities sit at its ends, and NaN at the bad one. `include` are values that the axis must reach, as logarithms if
    it is logarithmic.
    """
    with np.errstate(divide="ignore"):
        shades = pd.Series(np.log10(values), values.index) if logarithmic else values
    ends = [*shades[np.isfinite(shades)], *include] or [0.0]
    low, high = min(ends), max(ends)
    if low == high:
        high += 1
    bar: dict[str, Any] = {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0}
    if logarithmic:
        ticks = np.linspace(low, high, 5)
        bar |= {"tickvals": ticks, "ticktext": [f"{10**tick:.2g}" for tick in ticks]}
    stops = list(zip(SCALE, colours_at(list(SCALE)), strict=True))
    axis = {"colorscale": stops, "cmin": low, "cmax": high, "colorbar": bar}
    positions = ((shades - low) / (high - low)).fillna(1)
    return colours_at(positions), axis


def cell_traces(cells: pd.DataFrame, shown: set[str], mark_size: float = 11, gap: float = 0.06) -> list[Any]:
    """Make the traces for cells (x, y, colour, mark, hover, id). A click on a cell or its mark sends its id.

    `shown` collects the marks that are in the legend already.
    """
    width, height = cells.get("width", 1.0), cells.get("height", 1.0)
    ones = np.ones(len(cells))
    bars = go.Bar(
        orientation="h",
        y=cells["y"].to_numpy(),
        base=(cells["x"] - width * (1 - gap) / 2).to_numpy(),
        x=ones * np.asarray(width) * (1 - gap),
        width=ones * np.asarray(height) * (1 - gap),
        marker={"color": cells["colour"].tolist(), "line": {"width": 0}},
        customdata=cells["id"].tolist(),
        hovertext=cells["hover"].to_numpy(),
        hoverinfo="text",
        showlegend=False,
        unselected={"marker": {"opacity": 1}},
    )
    return [bars, *mark_traces(cells, shown, mark_size)]


def as_grid(figure: go.Figure, axis: dict[str, Any]) -> go.Figure:
    """Give a figure of cells plain, fixed axes, and the colour bar of `axis`."""
    figure.update_xaxes(showgrid=False, zeroline=False, fixedrange=True, automargin=True)
    figure.update_yaxes(showgrid=False, zeroline=False, fixedrange=True, automargin=True)
    # An empty trace carries the colour bar.
    marker = {"color": [axis["cmin"]], "coloraxis": "coloraxis"}
    figure.add_scatter(x=[None], y=[None], marker=marker, showlegend=False, hoverinfo="skip")
    return figure.update_layout(barmode="overlay", coloraxis=axis)
