"""The charts of a gradient check, for one input."""

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.analyses.gradcheck.gradient_report import InputReport
from numstab_core.charts.parts.cells import as_grid, cell_traces, colour_axis
from numstab_core.charts.parts.style import ACCENT, FORMAT_COLOURS, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.tensors.scanning.error_map import GRID

_HEIGHT = 320
_MOST_POINTS = 2000  # of each status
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
    """Draw the analytical gradient against the numerical one. A right gradient lies on the diagonal."""
    numerical = report.elements["numerical"]
    finite = numerical[np.isfinite(numerical)]
    ends = [finite.min(), finite.max()]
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
    """Place the checked elements on a grid over the input. Where several share a cell, the worst is kept."""
    rows, columns = matrix_shape(report.shape)
    height = math.ceil(rows / GRID[0])
    width = math.ceil(columns / GRID[1])
    flat = report.elements["flat"]
    top = flat // columns // height * height
    left = flat % columns // width * width
    elements = report.elements.assign(
        y=top + (height - 1) / 2, x=left + (width - 1) / 2, failed=report.elements["status"] == "fail"
    )
    worst_first = elements.sort_values(["failed", "rel_error"], ascending=False, na_position="first")
    cells = worst_first.drop_duplicates(["x", "y"])
    hover = [
        f"{list(report.index_of(flat))}: {status}<br>relative error {error:.3g}"
        for flat, status, error in cells[["flat", "status", "rel_error"]].itertuples(index=False)
    ]
    marks = np.where(np.isfinite(cells["analytical"]), "", "nan")
    return cells.assign(id=cells["flat"], width=width, height=height, hover=hover, mark=marks)


def error_heatmap(report: InputReport) -> go.Figure:
    """Draw each checked element's relative error at its position in the input."""
    cells = error_cells(report)
    colours, axis = colour_axis(
        cells["rel_error"].clip(lower=1e-8), "Relative error", logarithmic=True, include=(-8, 0)
    )
    figure = go.Figure(cell_traces(cells.assign(colour=colours), set(), mark_size=8))
    figure.update_xaxes(title="Column", tickformat="d").update_yaxes(title="Row", autorange="reversed", tickformat="d")
    return _finished(as_grid(figure, axis))


def step_sweep(report: InputReport, step: float) -> go.Figure:
    """Draw the error against the step size, with a line at the `step` that the check used."""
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
    """Draw how many bits of the gradient are right when it is computed in each format."""
    formats, bits = list(report.correct_bits), list(report.correct_bits.values())
    text = [f"{count:.1f}" if math.isfinite(count) else "not finite" for count in bits]
    bars = go.Bar(
        x=formats,
        y=np.nan_to_num(bits),
        text=text,
        textposition="outside",
        cliponaxis=False,
        marker_color=[FORMAT_COLOURS[name] for name in formats],
    )
    return _finished(go.Figure(bars).update_layout(xaxis_title="Computed in", yaxis_title="Correct bits"))
