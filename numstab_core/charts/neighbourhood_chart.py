"""The nodes of a graph around the one that is to blame."""

import pandas as pd
import plotly.graph_objects as go

from numstab_core.charts.parts.layer_axis import short_labels
from numstab_core.charts.parts.style import FAINT, NEUTRAL, VERDICT_COLOURS, finish, plain
from numstab_core.results.details import Neighbourhood

_LEVEL_PIXELS = 84
_BOX_PIXELS = 22  # from a box's middle to where an arrow starts or ends


def neighbourhood_chart(around: Neighbourhood, table: pd.DataFrame) -> go.Figure:
    """Draw each level of nodes in a row, from the top down, with arrows along the flow of values."""
    places = {
        name: ((column + 0.5) / len(level), row)
        for row, level in enumerate(around.levels)
        for column, name in enumerate(level)
    }
    ops = table.drop_duplicates("name").set_index("name").loc[list(places)]
    x, y = zip(*places.values(), strict=True)
    hover = [plain(name) for name in ops["module"]]
    figure = go.Figure(go.Scatter(x=x, y=y, mode="markers", opacity=0, hovertext=hover, hoverinfo="text"))
    inset = _BOX_PIXELS / _LEVEL_PIXELS
    for source, reader in around.edges:
        (source_x, source_y), (reader_x, reader_y) = places[source], places[reader]
        ends = {"ax": source_x, "ay": source_y + inset, "x": reader_x, "y": reader_y - inset}
        figure.add_annotation(**ends, axref="x", ayref="y", arrowhead=2, arrowcolor=NEUTRAL, arrowwidth=1.2)

    for (name, op), label in zip(ops.iterrows(), short_labels(ops["module"].tolist(), 36), strict=True):
        state = "not finite" if op["mismatched"] else f"{op['min']:.3g} to {op['max']:.3g}"
        if name == around.blamed and around.constants:
            state += f", from {', '.join(around.constants)}"
        colour = VERDICT_COLOURS[op["verdict"]] if name == around.blamed else FAINT
        figure.add_annotation(
            x=places[str(name)][0],
            y=places[str(name)][1],
            text=f"<b>{plain(op['op'])}</b>: {plain(state)}<br>{plain(label)}",
            showarrow=False,
            bgcolor=FAINT,
            bordercolor=colour,
            borderwidth=3 if name == around.blamed else 1,
            borderpad=4,
            font={"size": 12},
        )
    figure.update_xaxes(visible=False, fixedrange=True, range=[0, 1])
    figure.update_yaxes(visible=False, fixedrange=True, range=[len(around.levels) - 0.5, -0.5])
    return finish(figure, _LEVEL_PIXELS * len(around.levels)).update_layout(margin={"t": 0, "b": 0})
