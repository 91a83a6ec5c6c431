"""Loss, gradient norm, loss scale and learning rate over the steps of a run."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.charts.parts.style import ACCENT, MARKS, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.results.verdicts import Finding

_MOST_POINTS = 600
_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm", "loss_scale": "Loss scale", "learning_rate": "Learning rate"}
_MOST_LINES = 6


def extremes(steps: "pd.Series[int]", values: "pd.Series[float]") -> pd.DataFrame:
    """Return the finite points. Of too many, keep each stretch's lowest and highest, so that a one-step spike shows."""
    points = pd.DataFrame({"step": steps, "value": values})[np.isfinite(values)]
    stretch_length = max(math.ceil(len(points) / _MOST_POINTS), 1)
    stretches = points["value"].groupby(np.arange(len(points)) // stretch_length)
    return points.loc[np.union1d(stretches.idxmin(), stretches.idxmax())]


def _marks(steps: "pd.Series[int]", heights: pd.DataFrame, name: str, symbol: str, verdict: str) -> list[go.Scatter]:
    """Make the trace that marks these steps at the top of a panel, whose curve is `heights`."""
    if steps.empty:
        return []
    spacing = max((steps.max() - steps.min()) // _MOST_POINTS, 1)
    steps = steps[~(steps // spacing).duplicated()]
    marker = {"symbol": symbol, "color": VERDICT_COLOURS[verdict], "size": 8}
    top = heights["value"].max() if len(heights) else 1.0
    return [go.Scatter(x=steps, y=[top] * len(steps), mode="markers", marker=marker, name=name, hoverinfo="x+name")]


def _y_axis(values: "pd.Series[float]") -> dict[str, Any]:
    """Return the settings of a curve's axis, which is logarithmic if the curve spans over 30 times its lowest value."""
    low, high = values.min(), values.max()
    if 0 < low == high:  # Plotly would span 1 either way, and a learning rate would look like zero
        return {"range": [0, 2 * high]}
    return {"type": "log", "minorloglabels": "none"} if 0 < 30 * low < high else {}


def curves_chart(curves: pd.DataFrame, findings: Iterable[Finding] = ()) -> go.Figure:
    """Draw a panel for each curve that the frame has, and a line at the step of each serious finding."""
    keys = [key for key in _TITLES if key in curves]
    figure = make_subplots(max(len(keys), 1), 1, shared_xaxes=True, vertical_spacing=0.04)
    for row, key in enumerate(keys, 1):
        points = extremes(curves["step"], curves[key].astype(float))
        line = {"color": ACCENT, "width": 1.5, "shape": "hv" if key == "loss_scale" else "linear"}
        mode = "lines" if len(points) > 30 else "lines+markers"
        figure.add_scatter(
            x=points["step"],
            y=points["value"],
            mode=mode,
            line=line,
            name=_TITLES[key],
            showlegend=False,
            row=row,
            col=1,
        )
        if row == 1 and "fault" in curves:
            broken = (curves["fault"] != "") & (~curves["skipped"] | curves["fault"].isin(["forward", "loss"]))
            marks = _marks(curves["step"][broken], points, "not finite", MARKS["nan"].symbol, "unsafe")
            figure.add_traces(marks, row, 1)
        if key == ("loss_scale" if "loss_scale" in keys else keys[0]):
            marks = _marks(curves["step"][curves["skipped"]], points, "skipped", "triangle-down", "risky")
            figure.add_traces(marks, row, 1)
        figure.update_yaxes(title=_TITLES[key], exponentformat="power", row=row, col=1, **_y_axis(points["value"]))
    last_step = curves["step"].max()
    steps = [finding.step for finding in findings if finding.is_serious and finding.step is not None]
    for step in [step for step in dict.fromkeys(steps) if step <= last_step][:_MOST_LINES]:
        figure.add_vline(step, line={"color": NEUTRAL, "dash": "dot", "width": 1})
    figure.update_xaxes(title="Training step", row=max(len(keys), 1), col=1)
    return finish(figure, 150 + 115 * len(keys)).update_layout(margin={"t": 30}, showlegend=True)
