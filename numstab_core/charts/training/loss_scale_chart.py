"""Gradient SQNR, underflow and overflow against the loss scale."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.charts.parts.style import ACCENT, MARKS, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.results.details import ScaleWindow


def scale_chart(swept: pd.DataFrame, window: ScaleWindow, chosen: float | None = None) -> go.Figure:
    """Draw a sweep of loss scales, with the safe window shaded and a line at the `chosen` scale."""
    powers = np.log2(swept["scale"].astype(float))
    figure = make_subplots(2, 1, shared_xaxes=True, vertical_spacing=0.06)
    figure.add_scatter(
        x=powers, y=swept["sqnr_db"], name="worst gradient", mode="lines+markers", marker_color=ACCENT, row=1, col=1
    )
    for key in ("underflow", "overflow"):
        marker = {"symbol": MARKS[key].symbol, "color": MARKS[key].colour, "size": 7}
        occurs = swept[key] > 0
        figure.add_scatter(
            x=powers[occurs], y=100 * swept[key][occurs], name=key, mode="lines+markers", marker=marker, row=2, col=1
        )
    if window.min and window.max:
        figure.add_vrect(
            x0=np.log2(window.min) - 0.4,
            x1=np.log2(window.max) + 0.4,
            fillcolor=VERDICT_COLOURS["safe"],
            opacity=0.15,
            line_width=0,
            annotation_text="safe",
            annotation_position="bottom left",
        )
    if chosen:
        figure.add_vline(np.log2(chosen), line={"color": NEUTRAL, "dash": "dash", "width": 1.5})
    figure.update_yaxes(title="SQNR (dB)", row=1, col=1).update_yaxes(title="Values (%)", row=2, col=1)
    figure.update_xaxes(zeroline=False, dtick=4).update_xaxes(title="log₂ of the loss scale", row=2, col=1)
    return finish(figure, 400).update_layout(margin={"t": 30})
