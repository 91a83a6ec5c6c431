"""A trace's ops, ranked by their share of the output's error."""

import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.style import GROUP_COLOURS, NEUTRAL, finish, plain

MOST_OPS = 10
_LEAST_SHARE = 0.0005  # that would not read as 0.0%


def share_chart(ranked: pd.DataFrame) -> go.Figure:
    """Draw the ops with the largest shares. Measured shares are solid, and estimated ones hatched."""
    top = ranked[ranked["share"] >= _LEAST_SHARE].head(MOST_OPS)
    bars = go.Bar(
        orientation="h",
        x=top["share"],
        y=list(range(len(top))),
        marker={
            "color": [GROUP_COLOURS.get(op_type, NEUTRAL) for op_type in top["op_type"]],
            "pattern": {"shape": ["" if basis == "measured" else "/" for basis in top["share_basis"]]},
        },
        text=[f"{share:.1%}, {plain(basis)}" for share, basis in zip(top["share"], top["share_basis"], strict=True)],
        textposition="outside",
        cliponaxis=False,
        hovertext=[
            f"<b>{plain(name)}</b><br>{plain(line)}" for name, line in zip(top["name"], top["line"], strict=True)
        ],
        hoverinfo="text",
    )
    figure = go.Figure(bars)
    figure.update_xaxes(title="Share of the output's error", tickformat=".0%", range=[0, 1.2], dtick=0.25)
    figure.update_yaxes(
        tickvals=list(range(len(top))), ticktext=[plain(name, 56) for name in top["name"]], autorange="reversed"
    )
    return finish(figure, 90 + 28 * max(len(top), 1)).update_layout(margin={"t": 8})
