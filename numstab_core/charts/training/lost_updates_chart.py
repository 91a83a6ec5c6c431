"""The share of each layer's updates, or of its Adam moments, that a narrow format loses."""

import math

import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.layer_axis import pooled_axis
from numstab_core.charts.parts.style import FORMAT_COLOURS, finish, plain

_MOST_LAYERS = 100
_MOST_LABELS = 14


def lost_chart(layers: pd.DataFrame, column: str, title: str) -> go.Figure:
    """Draw one column of `lost_by_layer`, with a bar for each layer and format. Pooled neighbours show their worst."""
    slots, names = pooled_axis(layers["name"], _MOST_LAYERS)
    figure = go.Figure()
    for format, rows in layers.groupby("format", sort=False):
        shares = rows[column].groupby(slots).max()
        hover = [plain(names[slot]) for slot in shares.index]
        figure.add_bar(
            x=shares.index,
            y=shares,
            name=plain(format),
            hovertext=hover,
            hoverinfo="text+y+name",
            marker_color=FORMAT_COLOURS.get(str(format)),
        )
    ticks = list(range(0, len(names), math.ceil(len(names) / _MOST_LABELS)))
    figure.update_xaxes(tickvals=ticks, ticktext=[plain(names[tick], 26) for tick in ticks], tickangle=-35)
    figure.update_yaxes(title=title, tickformat=".0%", range=[0, 1])
    return finish(figure, 380).update_layout(margin={"t": 30}, showlegend=True)
