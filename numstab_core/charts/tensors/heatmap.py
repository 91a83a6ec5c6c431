"""Layer by component for each format, side by side on one scale; layer by format; and layer by step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from numstab_core.charts.parts.cells import as_grid, cell_traces, colour_axis
from numstab_core.charts.parts.layer_axis import OPTIMIZER, layers_and_components, pooled_axis, short_labels
from numstab_core.charts.parts.rows import worst_points
from numstab_core.charts.parts.style import finish, plain
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Role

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
    x, x_labels = pooled_axis(components, MOST_COMPONENTS)
    y, y_labels = pooled_axis(layers, MOST_LAYERS)
    return CellGrid(worst_points(table.assign(x=x, y=y), measure, ["format", "x", "y"]), x_labels, y_labels)


def overview_grid(table: pd.DataFrame, measure: Measure) -> CellGrid:
    """Lay the rows out by layer and format. All the optimizer's state counts as one layer."""
    layers = layers_and_components(table, MOST_COMPONENTS)[0].mask(table["role"] == Role.OPTIMIZER, OPTIMIZER)
    x, x_labels = pooled_axis(layers, MOST_LAYERS)
    y, y_labels = pooled_axis(table["format"], MOST_LAYERS)
    return CellGrid(worst_points(table.assign(x=x, y=y), measure, ["x", "y"]), x_labels, y_labels)


def step_grid(table: pd.DataFrame, measure: Measure) -> CellGrid:
    """Lay the rows out by step and tensor."""
    steps = table["step"].to_numpy("int64")
    distinct, codes = np.unique(steps, return_inverse=True)
    steps_per_cell = max(math.ceil(len(distinct) / MOST_STEPS), 1)
    y, y_labels = pooled_axis(table["name"].iloc[table["position"].to_numpy().argsort(kind="stable")], MOST_LAYERS)
    cells = worst_points(table.assign(x=codes // steps_per_cell, y=y), measure, ["x", "y"])
    hover = cells["hover"] + [f"<br>step {step:,}" for step in cells["step"]]
    return CellGrid(cells.assign(hover=hover), [f"{step:,}" for step in distinct[::steps_per_cell]], y_labels)


def _coloured(grid: CellGrid, measure: Measure, thresholds: Thresholds) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the grid's cells with their colours, and the colour axis."""
    # Anchoring the scale keeps a healthy model from being painted in alarming colours.
    anchors = {
        "excess_bits": (0, 2 * thresholds.max_excess_bits),
        "headroom_bits": (0, 8),
        "underflow_percent": (0, 10),
        "overflow": (0, 1),
        "share": (0,),
        "harm": (np.log10(thresholds.risky_kl) - 2, np.log10(thresholds.unsafe_kl)),
        "peak_change": (0, np.log10(16)),
    }
    values = grid.cells["value"]
    title = measure.title
    if measure.key == "headroom_bits":
        values = values.clip(upper=16)  # else bf16's 120 bits would flatten every other format
        title += ", capped at 16"
    if measure.key == "harm":
        values = values.clip(lower=thresholds.risky_kl / 100)  # else the negligible would take most of the scale
    colours, axis = colour_axis(
        values,
        title,
        logarithmic=measure.logarithmic,
        reverse=not measure.higher_is_worse,
        include=anchors.get(measure.key, ()),
    )
    return grid.cells.assign(colour=colours), axis


def _ticks(labels: list[str], reverse: bool = False) -> dict[str, Any]:
    ends = [-0.5, len(labels) - 0.5]
    texts = [plain(label) for label in short_labels(labels, 26)]
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": texts,
        "ticklabeloverflow": "allow",
        "range": ends[::-1] if reverse else ends,
    }


def heatmap(table: pd.DataFrame, formats: list[str], measure: Measure, thresholds: Thresholds) -> go.Figure:
    """Draw layers against components, with a panel for each format, all on one colour scale."""
    grid = heatmap_grid(table[table["format"].isin(formats)], measure)
    cells, axis = _coloured(grid, measure, thresholds)
    figure = make_subplots(1, len(formats), shared_yaxes=True, subplot_titles=formats, horizontal_spacing=0.02)
    shown: set[str] = set()
    for column, format in enumerate(formats, 1):
        figure.add_traces(cell_traces(cells[cells["format"] == format], shown), rows=1, cols=column)
    figure.update_xaxes(**_ticks(grid.x_labels), tickangle=-50, tickfont={"size": 11})
    figure.update_yaxes(**_ticks(grid.y_labels, reverse=True), tickfont={"size": 11})
    return finish(as_grid(figure, axis), 220 + min(32 * len(grid.y_labels), max(420, 15 * len(grid.y_labels))))


def overview(table: pd.DataFrame, measure: Measure, thresholds: Thresholds) -> go.Figure:
    """Draw a row of layers for each format."""
    grid = overview_grid(table, measure)
    cells, axis = _coloured(grid, measure, thresholds)
    figure = go.Figure(cell_traces(cells, set()))
    figure.update_xaxes(**_ticks(grid.x_labels), tickangle=-55, tickfont={"size": 11})
    figure.update_yaxes(**_ticks(grid.y_labels, reverse=True))
    return finish(as_grid(figure, axis), 190 + 34 * len(grid.y_labels)).update_layout(margin={"t": 32})


def step_heatmap(table: pd.DataFrame, measure: Measure, thresholds: Thresholds) -> go.Figure:
    """Draw each tensor along the steps of a run."""
    grid = step_grid(table, measure)
    cells, axis = _coloured(grid, measure, thresholds)
    figure = go.Figure(cell_traces(cells, set(), mark_size=8))
    every = math.ceil(len(grid.x_labels) / _MOST_STEP_LABELS)
    ticks = _ticks(grid.x_labels)
    ticks["tickvals"] = ticks["tickvals"][::every]
    ticks["ticktext"] = ticks["ticktext"][::every]
    figure.update_xaxes(**ticks, title="Training step")
    figure.update_yaxes(**_ticks(grid.y_labels, reverse=True), tickfont={"size": 11})
    return finish(as_grid(figure, axis), 160 + 15 * max(len(grid.y_labels), 8)).update_layout(margin={"t": 32})
