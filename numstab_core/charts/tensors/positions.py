"""How far a model's predictions move at each place in a text."""

import plotly.graph_objects as go

from numstab_core.charts.parts.style import ACCENT, NEUTRAL, VERDICT_COLOURS, finish
from numstab_core.results.details import KlByPosition
from numstab_core.results.verdicts import Thresholds

CAPTION = "A rise along the text means that longer inputs will do worse. The dashed line is where a mean becomes risky."


def position_chart(by_position: KlByPosition, thresholds: Thresholds) -> go.Figure:
    """Draw the KL along the text. The scale is logarithmic, so a position at which nothing moved has no mark."""
    spans = list(zip(by_position.first, by_position.last, strict=True))
    shared = {
        "x": [(first + last) / 2 for first, last in spans],
        "customdata": [
            (f"{first:,}" if first == last else f"{first:,} to {last:,}", tokens)
            for (first, last), tokens in zip(spans, by_position.tokens, strict=True)
        ],
        "hovertemplate": "Position %{customdata[0]}<br>KL: %{y:.2g}<br>Tokens: %{customdata[1]:,}",
    }
    figure = go.Figure(
        go.Scatter(
            y=by_position.mean, name="mean", mode="lines+markers", marker={"size": 4}, line={"color": ACCENT}, **shared
        )
    )
    if max(by_position.tokens) > 1:
        figure.add_scatter(
            y=by_position.highest, name="worst token", mode="markers", marker={"color": NEUTRAL, "size": 5}, **shared
        )
    figure.add_scatter(
        x=[by_position.first[0], by_position.last[-1]],
        y=[thresholds.risky_kl] * 2,
        name="risky",
        mode="lines",
        line={"color": VERDICT_COLOURS["risky"], "dash": "dash", "width": 1},
        hoverinfo="skip",
    )
    figure.update_xaxes(title="Position in the text (tokens)")
    return finish(figure.update_yaxes(title="KL (nats)", type="log", exponentformat="power"), 320)
