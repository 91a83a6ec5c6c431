"""A tensor's magnitudes over the ranges in which each format flushes, is subnormal, is normal and overflows."""

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.base.phrases import counted
from numstab_core.charts.parts.style import MARKS, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.numerics.formats import FORMATS, Format

_MOST_STEPS = 200
_RANGE_COLOURS = {
    "becomes zero": MARKS["underflow"].colour,
    "subnormal": VERDICT_COLOURS["risky"],
    "normal": VERDICT_COLOURS["safe"],
    "overflows": VERDICT_COLOURS["unsafe"],
}


def format_ranges(format: Format, low: float, high: float) -> dict[str, tuple[float, float]]:
    """Each range of the format, in log2 of the magnitude, as far as it lies between `low` and `high`."""
    edges = np.clip(
        [low, math.log2(format.smallest) - 1, format.min_exponent, math.log2(format.largest), high], low, high
    )
    return {name: (float(a), float(b)) for name, a, b in zip(_RANGE_COLOURS, edges, edges[1:], strict=False) if b > a}


def exponent_histogram(first_exponent: int, counts: Any, formats: list[str]) -> go.Figure:
    exponents = first_exponent + np.arange(len(counts))
    low, high = min(first_exponent - 2, -27), max(first_exponent + len(counts) + 2, 18)  # all of fp16 is in view
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[150, 22 * len(formats)], vertical_spacing=0.04)
    hover = [
        f"{counted(count, 'value')} from 2<sup>{e}</sup> up to 2<sup>{e + 1}</sup>"
        for e, count in zip(exponents, counts, strict=True)
    ]
    figure.add_bar(
        x=exponents + 0.5,
        y=counts,
        width=0.9,
        marker_color=NEUTRAL,
        hovertext=hover,
        hoverinfo="text",
        showlegend=False,
    )
    ranges = {name: format_ranges(FORMATS[name], low, high) for name in formats}
    for kind, colour in _RANGE_COLOURS.items():
        spans = {name: found[kind] for name, found in ranges.items() if kind in found}
        figure.add_bar(
            y=list(spans),
            base=[a for a, _ in spans.values()],
            x=[b - a for a, b in spans.values()],
            orientation="h",
            name=kind,
            marker_color=colour,
            opacity=0.8,
            hoverinfo="y+name",
            row=2,
            col=1,
        )
    # Logarithmic, and from below 1, so that a single stray value shows.
    top = math.log10(max(counts, default=1)) + 0.3
    figure.update_yaxes(title="Values", type="log", range=[-0.4, top], dtick=max(round(top / 4), 1), row=1, col=1)
    figure.update_yaxes(categoryorder="array", categoryarray=formats[::-1], dtick=1, row=2, col=1)
    figure.update_xaxes(range=[low, high], zeroline=False).update_xaxes(title="log₂ of the magnitude", row=2, col=1)
    return finish(figure.update_layout(barmode="overlay"), 260 + 22 * len(formats)).update_layout(margin={"t": 30})


def exponents_by_step(rows: pd.DataFrame) -> pd.DataFrame:
    """One tensor's counts, with a row for each exponent. Neighbouring steps, and ranks, are added up."""
    steps, codes = np.unique(rows["step"].to_numpy("int64"), return_inverse=True)
    size = -(-len(steps) // _MOST_STEPS)
    live = [
        (code // size, first, counts)
        for code, first, counts in zip(codes, rows["first_exponent"], rows["exponents"], strict=True)
        if counts
    ]
    low = min((first for _, first, _ in live), default=0)
    high = max((first + len(counts) for _, first, counts in live), default=1)
    grid = np.zeros((high - low, len(steps[::size])), np.int64)
    for column, first, counts in live:
        grid[first - low : first - low + len(counts), column] += counts
    return pd.DataFrame(grid, range(low, high), steps[::size])


def exponents_over_time(rows: pd.DataFrame, format: Format) -> go.Figure:
    counts = exponents_by_step(rows)
    shares = (counts / counts.sum()).where(counts > 0)
    cells = go.Heatmap(
        x=counts.columns,
        y=counts.index + 0.5,
        z=np.log10(shares),
        customdata=counts,
        colorscale=[[0, "rgba(61,143,209,0.25)"], [1, "#2B7BBA"]],
        colorbar={"title": {"text": "log₁₀ of the share", "side": "right"}, "thickness": 12, "outlinewidth": 0},
        hovertemplate="Step %{x}<br>Values: %{customdata:,}<extra></extra>",
        hoverongaps=False,
    )
    low, high = min(counts.index[0] - 2, -27), max(counts.index[-1] + 3, 18)
    figure = go.Figure(cells)
    for kind, (bottom, top) in format_ranges(format, low, high).items():
        if kind != "normal":
            label = {"annotation_text": f"{format.name}: {kind}", "annotation_position": "top left"}
            figure.add_hrect(bottom, top, fillcolor=_RANGE_COLOURS[kind], opacity=0.18, line_width=0, **label)
    figure.update_xaxes(title="Training step").update_yaxes(
        title="log₂ of the magnitude", range=[low, high], zeroline=False
    )
    return finish(figure, 380).update_layout(margin={"t": 8})
