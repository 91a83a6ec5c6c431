"""A tracked tensor's range after each operation."""

import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.style import ACCENT, MARKS, NEUTRAL, VERDICT_COLOURS, finish, plain


def range_chart(operations: pd.DataFrame) -> go.Figure:
    """Draw the minimum, mean and maximum after each operation, with a mark at each NaN or infinity."""
    x = operations["number"]
    hover = operations["operation"].map(plain)
    figure = go.Figure()
    for key, colour, fill in (("min", NEUTRAL, None), ("max", NEUTRAL, "tonexty"), ("mean", ACCENT, None)):
        mode = "lines+markers" if len(x) < 100 else "lines"
        figure.add_scatter(
            x=x,
            y=operations[key],
            name=key,
            mode=mode,
            marker_color=colour,
            fill=fill,
            fillcolor="rgba(138,143,152,0.15)",
            hovertext=hover,
        )
    for key in ("nan", "inf"):
        rows = operations[key] > 0
        if rows.any():
            marker = {"symbol": MARKS[key].symbol, "color": VERDICT_COLOURS["unsafe"], "size": 11}
            figure.add_scatter(
                x=x[rows],
                y=operations["max"][rows].fillna(0),
                name=MARKS[key].label,
                mode="markers",
                marker=marker,
                hovertext=hover[rows],
            )
    if len(x) <= 30:
        figure.update_xaxes(
            tickvals=x,
            ticktext=[f"{number} {plain(name, 18)}" for number, name in zip(x, operations["operation"], strict=True)],
        )
    figure.update_xaxes(title="Step and operation").update_yaxes(title="Value", exponentformat="power")
    return finish(figure, 360).update_layout(margin={"t": 30})
