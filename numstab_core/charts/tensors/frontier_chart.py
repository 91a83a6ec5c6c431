"""Size against error: the frontier of mixes, each format alone, the chosen point, and the model as it is shipped."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from numstab_core.base.phrases import size_text
from numstab_core.charts.parts.style import ACCENT, NEUTRAL, VERDICT_COLOURS, colour_of_format, finish, plain
from numstab_core.tensors.converting.mix_search import MixSearch
from numstab_core.tensors.converting.tradeoffs import uniform_table

Point = tuple[int, float]  # bytes, and an error in the terms of the search's costs

_ERROR_TITLES = {"weights": "Weights' SQNR (dB)", "output": "Output's SQNR (dB)", "kl": "KL (nats)"}
_UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3, "bytes": 1}
_MOST_POINTS = 500
_NEAR_IN_SIZE, _NEAR_IN_ERROR = 0.08, 0.3  # of the stored size, and of the error: marks so near share a label
_WIDEST_RANGE = 1e7  # of the errors that are drawn. What is smaller, or exact, lies on the lower edge.
_BELOW_THE_BEST = 10  # the axis goes down to an error this many times under that of the best marker


def tradeoff_chart(search: MixSearch, chosen: Point, measured: Sequence[Point], limit: float | None) -> go.Figure:
    """Draw size against error, where better is down and to the left. `limit` is the error past which it is risky.

    Estimates are hollow, and what was `measured` is solid.
    """
    costs, frontier = search.costs, search.frontier
    unit, scale = next((name, size) for name, size in _UNITS.items() if costs.stored_bytes >= 2 * size or size == 1)
    alone = uniform_table(costs)
    alone = alone[alone["format"].isin(search.mix_from)]
    _, floor = costs.of(np.zeros(len(costs.names), np.int64))
    errors = [error for error in (*alone["error"], chosen[1], floor, limit, *(error for _, error in measured)) if error]
    least = floor or max(min(errors, default=1e-9) / _BELOW_THE_BEST, max(errors, default=0) / _WIDEST_RANGE)
    figure = go.Figure()

    def add(name: str, points: Sequence[Point], **style: Any) -> None:
        x = [size / scale for size, _ in points]
        y = [costs.shown(max(error, least)) for _, error in points]
        hover = [f"{size_text(size)}, {f'{costs.shown(error):.3g}' if error else 'exact'}" for size, error in points]
        figure.add_scatter(
            **{"x": x, "y": y, "name": name, "hovertext": hover, "hoverinfo": "text", "cliponaxis": False} | style
        )

    drawn = np.unique(np.linspace(0, len(frontier.sizes) - 1, _MOST_POINTS).astype(int))
    best_mixes = list(zip(frontier.sizes[drawn], frontier.errors[drawn], strict=True))
    line = {"color": NEUTRAL, "width": 2, "shape": "hv"}  # nothing is known to lie between two mixes
    add("best mixes", best_mixes, mode="lines", line=line)
    labels = _labels(alone, costs.stored_bytes)
    for format, size, error in alone[["format", "bytes", "error"]].itertuples(index=False):
        marker = {"color": colour_of_format(format), "size": 10, "symbol": "square-open", "line_width": 2}
        label = {"text": [labels.get(format, "")], "textposition": "top right", "showlegend": False}
        add(plain(format), [(size, error)], mode="markers+text", marker=marker, **label)
    label = {
        "text": ["as shipped" if floor else "as shipped, and exact"],
        "textposition": "top left",
        "showlegend": False,
    }
    add(
        "as shipped", [(costs.stored_bytes, floor)], mode="markers+text", marker={"color": NEUTRAL, "size": 10}, **label
    )
    add(
        "chosen",
        [chosen],
        mode="markers",
        marker={"color": ACCENT, "size": 20, "symbol": "circle-open-dot", "line_width": 2},
    )
    if measured:
        add("measured", measured, mode="markers", marker={"color": ACCENT, "size": 12, "symbol": "x"})

    sizes = [*frontier.sizes, *alone["bytes"], costs.stored_bytes]
    for name, error, colour in (("floor", floor, NEUTRAL), ("risky above this", limit, VERDICT_COLOURS["risky"])):
        if error:
            y = [costs.shown(error)] * 2
            line = {"color": colour, "dash": "dash", "width": 1.2}
            add(name, [(min(sizes), error), (max(sizes), error)], y=y, mode="lines", line=line, hoverinfo="skip")

    figure.update_xaxes(title=f"Size ({unit})")
    figure.update_yaxes(title=f"{_ERROR_TITLES[costs.basis]}, worse →")
    if costs.basis == "kl":
        is_narrow = max(errors, default=least) < 1000 * least
        figure.update_yaxes(type="log", dtick="D2" if is_narrow else 1, tickformat=".1~g", minorloglabels="complete")
    else:
        figure.update_yaxes(autorange="reversed")
    return finish(figure, 370).update_layout(margin={"t": 44})


def _labels(alone: pd.DataFrame, stored_bytes: int) -> dict[str, str]:
    """The label of each format's mark. Marks that lie on top of each other share that of the first."""
    marks: list[Any] = list(alone.itertuples())

    def are_near(first: Any, second: Any) -> bool:
        is_near_in_size = abs(first.bytes - second.bytes) <= _NEAR_IN_SIZE * stored_bytes
        return bool(is_near_in_size and math.isclose(first.error, second.error, rel_tol=_NEAR_IN_ERROR))

    sharing: dict[str, list[str]] = {}
    for mark in marks:
        owner = next((other for other in marks if other.format in sharing and are_near(other, mark)), mark)
        sharing.setdefault(owner.format, []).append(mark.format)
    return {format: f"  all in {plain(' or '.join(formats))}" for format, formats in sharing.items()}
