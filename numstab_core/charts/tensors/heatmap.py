"""Layer by component for each format, side by side on one scale, and layer by step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.charts.parts.cells import as_grid, cell_traces
from numstab_core.charts.parts.layer_axis import layers_and_components, pooled_axis, short_labels
from numstab_core.charts.parts.rows import worst_points
from numstab_core.charts.parts.shades import shades_of
from numstab_core.charts.parts.style import finish, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.vocabulary import Verdict

# Beyond these, neighbours share a cell, which shows their worst.
MOST_LAYERS = 40
MOST_COMPONENTS = 24
MOST_STEPS = 60
_MOST_STEP_LABELS = 12


@dataclass(frozen=True)
class CellGrid:
    """The plain data of a heatmap."""

    cells: pd.DataFrame  # see `worst_points`; also x and y
    x_labels: list[str]
    y_labels: list[str]


def heatmap_grid(table: pd.DataFrame, measure: Measure) -> CellGrid:
    """Lay the rows out by component and layer, with a cell for each format."""
    layers, components = layers_and_components(table, MOST_COMPONENTS)
    is_troubled = table["verdict"] != Verdict.SAFE
    x, x_labels = pooled_axis(components, MOST_COMPONENTS, set(components[is_troubled]))
    y, y_labels = pooled_axis(layers, MOST_LAYERS, set(layers[is_troubled]))
    return CellGrid(worst_points(table.assign(x=x, y=y), measure, ["format", "x", "y"]), x_labels, y_labels)


def step_grid(table: pd.DataFrame, measure: Measure) -> CellGrid:
    """Lay the rows out by step and tensor."""
    steps = table["step"].to_numpy("int64")
    distinct, codes = np.unique(steps, return_inverse=True)
    steps_per_cell = max(math.ceil(len(distinct) / MOST_STEPS), 1)
    y, y_labels = pooled_axis(table["name"].iloc[table["position"].to_numpy().argsort(kind="stable")], MOST_LAYERS)
    cells = worst_points(table.assign(x=codes // steps_per_cell, y=y), measure, ["x", "y"])
    hover = cells["hover"] + [f"<br>step {step:,}" for step in cells["step"]]
    return CellGrid(cells.assign(hover=hover), [f"{step:,}" for step in distinct[::steps_per_cell]], y_labels)


def _coloured(grid: CellGrid, measure: Measure) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the grid's cells with their colours, and the colour axis."""
    shades = shades_of(grid.cells["value"], grid.cells["verdict"], measure)
    return grid.cells.assign(colour=shades.colours), shades.axis


def _ticks(labels: list[str], reverse: bool = False) -> dict[str, Any]:
    ends = [-0.5, len(labels) - 0.5]
    texts = [plain(label) for label in short_labels(labels, 26)]
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": texts,
        "ticklabeloverflow": "allow",
        "range": ends[::-1] if reverse else ends,
    }


def heatmap(table: pd.DataFrame, formats: list[str], measure: Measure) -> go.Figure:
    """Draw layers against components, with a panel for each format, all on one colour scale."""
    grid = heatmap_grid(table[table["format"].isin(formats)], measure)
    cells, axis = _coloured(grid, measure)
    figure = make_subplots(
        1, len(formats), shared_yaxes=True, subplot_titles=list(map(plain, formats)), horizontal_spacing=0.02
    )
    shown: set[str] = set()
    for column, format in enumerate(formats, 1):
        figure.add_traces(cell_traces(cells[cells["format"] == format], shown, mark_size=8), rows=1, cols=column)
    figure.update_xaxes(**_ticks(grid.x_labels), tickangle=-50, tickfont={"size": 11})
    figure.update_yaxes(**_ticks(grid.y_labels, reverse=True), tickfont={"size": 11})
    return finish(as_grid(figure, axis), 180 + min(28 * len(grid.y_labels), max(300, 13 * len(grid.y_labels))))


def step_heatmap(table: pd.DataFrame, measure: Measure) -> go.Figure:
    """Draw each tensor along the steps of a run."""
    grid = step_grid(table, measure)
    cells, axis = _coloured(grid, measure)
    figure = go.Figure(cell_traces(cells, set(), mark_size=8))
    every = math.ceil(len(grid.x_labels) / _MOST_STEP_LABELS)
    ticks = _ticks(grid.x_labels)
    ticks["tickvals"] = ticks["tickvals"][::every]
    ticks["ticktext"] = ticks["ticktext"][::every]
    figure.update_xaxes(**ticks, title="Training step")
    figure.update_yaxes(**_ticks(grid.y_labels, reverse=True), tickfont={"size": 11})
    return finish(as_grid(figure, axis), 160 + 15 * max(len(grid.y_labels), 8)).update_layout(margin={"t": 32})
