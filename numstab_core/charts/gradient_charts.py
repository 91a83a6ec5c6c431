"""The charts of a gradient check, for one input."""

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.analyses.gradcheck.gradient_report import InputReport
from numstab_core.charts.parts.cells import as_grid, cell_traces, colour_axis
from numstab_core.charts.parts.style import ACCENT, FORMAT_COLOURS, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.numerics.arrays import as_matrix
from numstab_core.tensors.scanning.error_map import GRID

_HEIGHT, _MOST_POINTS = 320, 2000
_STATUSES = {
    "pass": (VERDICT_COLOURS["safe"], "circle"),
    "kink": (NEUTRAL, "triangle-up"),
    "undecided": (VERDICT_COLOURS["risky"], "diamond"),
    "fail": (VERDICT_COLOURS["unsafe"], "square"),
}
_DASHED = {"color": NEUTRAL, "dash": "dash", "width": 1}


def _finished(figure: go.Figure) -> go.Figure:
    return finish(figure, _HEIGHT).update_layout(margin={"t": 30})


def agreement(report: InputReport) -> go.Figure:
    """Analytical against numerical: a right gradient lies on the diagonal."""
    numerical = report.elements["numerical"]
    ends = [numerical[np.isfinite(numerical)].min(), numerical[np.isfinite(numerical)].max()]
    figure = go.Figure(go.Scatter(x=ends, y=ends, mode="lines", line=_DASHED, showlegend=False, hoverinfo="skip"))
    for status, (colour, symbol) in _STATUSES.items():
        rows = report.elements[report.elements["status"] == status].nlargest(_MOST_POINTS, "abs_error")
        if len(rows):
            hover = [str(list(report.index_of(flat))) for flat in rows["flat"]]
            marker = {"color": colour, "symbol": symbol, "size": 6}
            figure.add_scatter(
                x=rows["numerical"],
                y=rows["analytical"],
                mode="markers",
                name=status,
                marker=marker,
                hovertext=hover,
                showlegend=True,
            )
    return _finished(figure.update_layout(xaxis_title="Numerical gradient", yaxis_title="Analytical gradient"))


def error_cells(report: InputReport) -> pd.DataFrame:
    """The checked elements in their places, pooled by worst."""
    rows, columns = as_matrix(report.shape)
    height, width = -(-rows // GRID[0]), -(-columns // GRID[1])
    elements = report.elements.assign(
        y=lambda e: e["flat"] // columns // height * height + (height - 1) / 2,
        x=lambda e: e["flat"] % columns // width * width + (width - 1) / 2,
        failed=lambda e: e["status"] == "fail",
    )
    cells = elements.sort_values(["failed", "rel_error"], ascending=False, na_position="first").drop_duplicates(
        ["x", "y"]
    )
    hover = [
        f"{list(report.index_of(flat))}: {status}<br>relative error {error:.3g}"
        for flat, status, error in cells[["flat", "status", "rel_error"]].itertuples(index=False)
    ]
    marks = np.where(np.isfinite(cells["analytical"]), "", "nan")
    return cells.assign(id=cells["flat"], width=width, height=height, hover=hover, mark=marks)


def error_heatmap(report: InputReport) -> go.Figure:
    cells = error_cells(report)
    colours, axis = colour_axis(
        cells["rel_error"].clip(lower=1e-8), "Relative error", logarithmic=True, include=(-8, 0)
    )
    figure = go.Figure(cell_traces(cells.assign(colour=colours), set(), mark_size=8))
    figure.update_xaxes(title="Column", tickformat="d").update_yaxes(title="Row", autorange="reversed", tickformat="d")
    return _finished(as_grid(figure, axis))


def step_sweep(report: InputReport, step: float) -> go.Figure:
    errors = [max(error, 1e-17) for error in report.step_errors.values()]  # an exact result has no logarithm
    figure = go.Figure(go.Scatter(x=list(report.step_errors), y=errors, mode="lines+markers", marker_color=ACCENT))
    figure.add_vline(step, line=_DASHED)
    figure.update_xaxes(title="Step size", type="log", exponentformat="power")
    known = [error for error in errors if math.isfinite(error)] or [1.0]
    limits = [min(math.log10(min(known)), -3) - 0.5, 0.5]
    return _finished(
        figure.update_yaxes(title="Relative error", type="log", exponentformat="power", range=limits, dtick=2)
    )


def bits_by_format(report: InputReport) -> go.Figure:
    formats, bits = list(report.correct_bits), list(report.correct_bits.values())
    text = [f"{b:.1f}" if math.isfinite(b) else "not finite" for name, b in report.correct_bits.items()]
    bars = go.Bar(
        x=formats,
        y=np.nan_to_num(bits),
        text=text,
        textposition="outside",
        cliponaxis=False,
        marker_color=[FORMAT_COLOURS[name] for name in formats],
    )
    return _finished(
        go.Figure(bars).update_layout(xaxis_title="Computed in", yaxis_title="Correct bits against float64")
    )
