"""One tensor's error map."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import NDArray

from numstab_core.charts.parts.cells import as_grid, cell_traces, colour_axis
from numstab_core.charts.parts.style import finish
from numstab_core.tensors.scanning.error_map import MARKS, ErrorMap

_FULL_COLOUR = 8  # times the ordinary error
_FEW_MARKS = 24  # up to this many are drawn large


def error_cells(error_map: ErrorMap) -> pd.DataFrame:
    """Return a row for each cell, in row-major order, placed at the tensor's own row and column numbers."""
    windows = [error_map.cell_window(row, column) for row, column in np.ndindex(*error_map.error.shape)]
    return pd.DataFrame(
        {
            "id": range(len(windows)),
            "index": [error_map.index_text(element) for element in error_map.element.ravel().tolist()],
            "before": error_map.before.ravel(),
            "after": error_map.after.ravel(),
            "error": error_map.error.ravel(),
            "mark": [MARKS[mark] for mark in error_map.mark.flat],
            "x": [(window.left + window.right - 1) / 2 for window in windows],
            "y": [(window.top + window.bottom - 1) / 2 for window in windows],
            "width": [window.right - window.left for window in windows],
            "height": [window.bottom - window.top for window in windows],
        }
    )


def error_map_chart(error_map: ErrorMap, title: str, ordinary: NDArray[np.float64]) -> go.Figure:
    """Draw where in a tensor its error lies.

    Colour is each cell's error over its `ordinary` one, so that plain rounding stays pale and only trouble is strong.
    """
    cells = error_cells(error_map)
    window = error_map.window
    lead = "Element" if error_map.cell == (1, 1) else "Worst element"
    hover = [
        f"<b>{lead} {index}</b><br>before: {before:.9g}<br>after: {after:.9g}<br>error: {error:.3g}"
        for index, before, after, error in cells[["index", "before", "after", "error"]].itertuples(index=False)
    ]
    times_ordinary = cells["error"] / ordinary.ravel()
    axis_title = f"{title} / usual"
    colours, axis = colour_axis(times_ordinary.clip(upper=_FULL_COLOUR), axis_title, include=(0, _FULL_COLOUR))
    cells["mark"] = cells["mark"].mask((cells["mark"] == "underflow") & (times_ordinary <= 1), "")
    size = 16 if (cells["mark"] != "").sum() <= _FEW_MARKS else 7
    figure = go.Figure(cell_traces(cells.assign(colour=colours, hover=hover), set(), mark_size=size, gap=0.04))
    figure.update_xaxes(title="Column", range=[window.left - 0.5, window.right - 0.5], tickformat="d")
    figure.update_yaxes(title="Row", range=[window.bottom - 0.5, window.top - 0.5], tickformat="d")
    if window.bottom - window.top < 8:
        figure.update_yaxes(dtick=1)
    if window.right - window.left < 8:
        figure.update_xaxes(dtick=1)
    return finish(as_grid(figure, axis), max(170 + 8 * error_map.error.shape[0], 230)).update_layout(margin={"t": 30})
