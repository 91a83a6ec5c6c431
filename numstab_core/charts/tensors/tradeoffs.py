"""Size against error: each format alone, the frontier of mixes, and the chosen point."""

from itertools import cycle

import numpy as np
import plotly.graph_objects as go

from numstab_core.base.phrases import counted, size_text
from numstab_core.charts.parts.style import FORMAT_COLOURS, NEUTRAL, VERDICT_COLOURS, finish, plain
from numstab_core.tensors.converting.tradeoffs import Choice, FormatCosts, Frontier, uniform_table

ERROR_TITLES = {"weights": "Weight SQNR (dB)", "output": "Output SQNR, estimated (dB)", "kl": "KL, estimated (nats)"}
_MOST_POINTS, _BEYOND_THE_BEST = 500, 1000
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star")


def tradeoff_chart(costs: FormatCosts, frontier: Frontier, choice: Choice, measured: float | None = None) -> go.Figure:
    """Better is down and to the left. A point with no error at all has no place on the axis, and is left out."""
    percent, figure = 100 / costs.stored_bytes, go.Figure()
    alone, (size, error) = uniform_table(costs).query("error > 0"), costs.of(choice)
    # The last steps remove errors so small that they would squeeze all useful mixes into a corner.
    least = min([*alone["error"], *filter(None, [error])], default=0) / _BEYOND_THE_BEST
    inexact = int(np.count_nonzero(frontier.errors > least))
    drawn = np.unique(np.linspace(0, inexact - 1, min(inexact, _MOST_POINTS)).astype(int))
    figure.add_scatter(
        x=frontier.sizes[drawn] * percent,
        y=costs.shown(frontier.errors[drawn]),
        name="best mixes",
        mode="lines",
        line={"color": NEUTRAL, "width": 2, "shape": "hv"},  # nothing is known to lie between two mixes
        hovertemplate="%{x:.1f}%, %{y:.3g}",
    )
    for row, symbol in zip(alone.to_dict("records"), cycle(_SYMBOLS)):
        wide = f"<br>{counted(row['left_wide'], 'tensor')} cannot take it" if row["left_wide"] else ""
        figure.add_scatter(
            x=[row["bytes"] * percent],
            y=[costs.shown(row["error"])],
            name=plain(row["format"]),
            mode="markers",
            marker={"color": FORMAT_COLOURS.get(row["format"], NEUTRAL), "size": 11, "symbol": symbol},
            hovertemplate=f"{size_text(row['bytes'])}, %{{y:.3g}}{wide}",
        )
    for name, value, symbol in (
        ("chosen", costs.shown(error) if error else None, "circle-open"),
        ("measured", measured, "x"),
    ):
        if value is not None:
            marker = {"color": VERDICT_COLOURS["unsafe"], "size": 11 if name == "measured" else 18, "symbol": symbol}
            figure.add_scatter(
                x=[size * percent],
                y=[value],
                name=name,
                mode="markers",
                marker=marker | {"line_width": 2 * (name == "chosen")},
                hovertemplate="%{x:.1f}%, %{y:.3g}",
            )
    figure.update_xaxes(title=f"Size (% of today's {size_text(costs.stored_bytes)})", rangemode="tozero")
    scale = {"type": "log", "exponentformat": "e"} if costs.basis == "kl" else {"autorange": "reversed"}
    finish(figure.update_yaxes(title=ERROR_TITLES[costs.basis], **scale), 420)
    return figure.update_layout(legend={"orientation": "v", "x": 1.01, "yref": "paper"}, margin={"t": 8})
