"""Size against error: each format alone, the frontier of mixes, and the chosen point."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go

from numstab_core.base.phrases import counted, size_text
from numstab_core.charts.parts.style import FORMAT_COLOURS, NEUTRAL, VERDICT_COLOURS, finish, plain
from numstab_core.tensors.converting.mix_search import MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatIndices, uniform_table

ERROR_TITLES = {"weights": "Weight SQNR (dB)", "output": "Output SQNR (dB)", "kl": "KL (nats)"}
_UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3, "bytes": 1}
_MOST_POINTS = 500
_BEYOND_THE_BEST = 1000  # the frontier is drawn down to an error this many times under that of the best marker
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "star")


def tradeoff_chart(
    search: MixSearch, choice: FormatIndices, measured: Sequence[tuple[int, float]] = (), also: str | None = None
) -> go.Figure:
    """Draw size against error, where better is down and to the left.

    Estimates are hollow, and what was `measured`, as bytes and error, is solid. The formats of the search are drawn
    alone too, and `also` one more. A point with no error at all is left out.
    """
    costs, frontier = search.costs, search.frontier
    unit, scale = next((name, size) for name, size in _UNITS.items() if costs.stored_bytes >= 2 * size or size == 1)
    hover = f"%{{x:.4g}} {unit}, %{{y:.3g}}"
    chosen_size, chosen_error = costs.of(choice)
    alone = uniform_table(costs)
    alone = alone[(alone["error"] > 0) & alone["format"].isin([*search.mix_from, also])]

    figure = go.Figure()
    # The last steps remove errors so small that they would squeeze all useful mixes into a corner.
    marked_errors = list(alone["error"])
    if chosen_error:
        marked_errors.append(chosen_error)
    least = min(marked_errors, default=0) / _BEYOND_THE_BEST
    inexact = int(np.count_nonzero(frontier.errors > least))
    drawn = np.unique(np.linspace(0, inexact - 1, min(inexact, _MOST_POINTS)).astype(int))
    figure.add_scatter(
        x=frontier.sizes[drawn] / scale,
        y=costs.shown(frontier.errors[drawn]),
        name="best mixes",
        mode="lines",
        line={"color": NEUTRAL, "width": 2, "shape": "hv"},  # nothing is known to lie between two mixes
        hovertemplate=hover,
    )
    for row, symbol in zip(alone.to_dict("records"), cycle(_SYMBOLS)):
        wide = f"<br>{counted(row['left_wide'], 'tensor')} cannot take it" if row["left_wide"] else ""
        figure.add_scatter(
            x=[row["bytes"] / scale],
            y=[costs.shown(row["error"])],
            name=plain(row["format"]),
            mode="markers",
            marker={
                "color": FORMAT_COLOURS.get(row["format"], NEUTRAL),
                "size": 11,
                "symbol": f"{symbol}-open",
                "line_width": 2,
            },
            hovertemplate=f"{size_text(row['bytes'])}, %{{y:.3g}}{wide}",
        )

    def add_markers(name: str, points: Sequence[tuple[int, float]], **marker: Any) -> None:
        figure.add_scatter(
            x=[size / scale for size, _ in points],
            y=[error for _, error in points],
            name=name,
            mode="markers",
            marker={"color": VERDICT_COLOURS["unsafe"], **marker},
            hovertemplate=hover,
        )

    if chosen_error:
        chosen = (chosen_size, costs.shown(chosen_error))
        add_markers("chosen", [chosen], size=20, symbol="circle-open-dot", line_width=2)
    if measured:
        add_markers("measured", measured, size=13, symbol="x", line_width=0)

    figure.update_xaxes(title=f"Size ({unit}); the model takes {size_text(costs.stored_bytes)} today")
    figure.update_yaxes(title=ERROR_TITLES[costs.basis])
    if costs.basis == "kl":
        figure.update_yaxes(type="log", dtick="D2", tickformat=".1~g", minorloglabels="complete")
    else:
        figure.update_yaxes(autorange="reversed")
    finish(figure, 420)
    return figure.update_layout(legend={"orientation": "v", "x": 1.01, "yref": "paper"}, margin={"t": 8})
