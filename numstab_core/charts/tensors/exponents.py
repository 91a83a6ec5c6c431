"""A tensor's magnitudes over the ranges in which each format flushes, is subnormal, is normal and overflows."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.base.phrases import counted
from numstab_core.charts.parts.style import MARKS, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.numerics.formats import FORMATS, Format

_MOST_STEPS = 200
_ALWAYS_LOWEST, _ALWAYS_HIGHEST = -27, 18  # exponents that every chart spans, so that all of fp16 is in view
_RANGE_COLOURS = {
    "becomes zero": MARKS["underflow"].colour,
    "subnormal": VERDICT_COLOURS["risky"],
    "normal": VERDICT_COLOURS["safe"],
    "overflows": VERDICT_COLOURS["unsafe"],
}


def format_ranges(format: Format, low: float, high: float) -> dict[str, tuple[float, float]]:
    """Return each range of the format, in log2 of the magnitude, as far as it lies between `low` and `high`."""
    edges = [low, math.log2(format.smallest) - 1, format.min_exponent, math.log2(format.largest), high]
    spans = pairwise(np.clip(edges, low, high).tolist())
    return {name: (start, stop) for name, (start, stop) in zip(_RANGE_COLOURS, spans, strict=True) if stop > start}


def exponent_histogram(first_exponent: int, counts: Any, formats: list[str]) -> go.Figure:
    """Draw how many values have each exponent, above a bar of ranges for each format."""
    exponents = first_exponent + np.arange(len(counts))
    low = min(first_exponent - 2, _ALWAYS_LOWEST)
    high = max(first_exponent + len(counts) + 2, _ALWAYS_HIGHEST)
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[150, 22 * len(formats)], vertical_spacing=0.04)
    hover = [
        f"{counted(count, 'value')} from 2<sup>{exponent}</sup> up to 2<sup>{exponent + 1}</sup>"
        for exponent, count in zip(exponents, counts, strict=True)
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
        spans = {name: of_format[kind] for name, of_format in ranges.items() if kind in of_format}
        figure.add_bar(
            y=list(spans),
            base=[start for start, _ in spans.values()],
            x=[stop - start for start, stop in spans.values()],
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
    """Count one tensor's values by exponent (rows) and step (columns). Neighbouring steps, and ranks, are added up."""
    steps, codes = np.unique(rows["step"].to_numpy("int64"), return_inverse=True)
    steps_per_column = math.ceil(len(steps) / _MOST_STEPS)
    histograms = [
        (code // steps_per_column, first, counts)
        for code, first, counts in zip(codes, rows["first_exponent"], rows["exponents"], strict=True)
        if counts
    ]
    low = min((first for _, first, _ in histograms), default=0)
    high = max((first + len(counts) for _, first, counts in histograms), default=1)
    grid = np.zeros((high - low, len(steps[::steps_per_column])), np.int64)
    for column, first, counts in histograms:
        grid[first - low : first - low + len(counts), column] += counts
    return pd.DataFrame(grid, range(low, high), steps[::steps_per_column])


def exponents_over_time(rows: pd.DataFrame, format: Format) -> go.Figure:
    """Draw how one tensor's exponents move over a run, against the ranges of a format."""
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
    low = min(counts.index[0] - 2, _ALWAYS_LOWEST)
    high = max(counts.index[-1] + 3, _ALWAYS_HIGHEST)
    figure = go.Figure(cells)
    for kind, (bottom, top) in format_ranges(format, low, high).items():
        if kind != "normal":
            label = {"annotation_text": f"{format.name}: {kind}", "annotation_position": "top left"}
            figure.add_hrect(bottom, top, fillcolor=_RANGE_COLOURS[kind], opacity=0.18, line_width=0, **label)
    figure.update_xaxes(title="Training step")
    figure.update_yaxes(title="log₂ of the magnitude", range=[low, high], zeroline=False)
    return finish(figure, 380).update_layout(margin={"t": 8})
