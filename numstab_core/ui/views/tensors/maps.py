"""The map of a model, and for a graph, the nodes around the blamed one."""

from collections.abc import Callable

import pandas as pd
import streamlit as st

from numstab_core.charts.model_map import map_caption, model_map, row_of_tile
from numstab_core.charts.neighbourhood_chart import neighbourhood_chart
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.vocabulary import RunKind
from numstab_core.ui.views import widgets


def map_of(run: Run, rows: pd.DataFrame, measure: Measure, on_click: Callable[[int], None] | None = None) -> None:
    """Draw one format's rows as a map. A click on a tensor or an op passes its row's label to `on_click`."""

    def clicked() -> None:
        points = st.session_state["map"]["selection"]["points"]
        row = row_of_tile(points[0]["id"]) if points else None
        if on_click and row is not None:
            on_click(row)

    figure = model_map(rows, measure, f"{run.source} in {rows['format'].iloc[0]}")
    st.plotly_chart(
        figure,
        key="map",
        on_select=clicked if on_click else "ignore",
        selection_mode="points",
        config=widgets.NO_TOOLBAR,
        alt=f"A map of the model, coloured by {measure.label.lower()}",
    )
    st.caption(map_caption(rows))


def nodes_around_blame(run: Run) -> None:
    around = TraceDetails.of(run).neighbourhood if run.kind == RunKind.TRACE else None
    if around and around.edges:
        st.subheader("Around the blamed node", anchor=False)
        caption = (
            "Values flow downwards. Each node shows the range of its result, and the blamed one has a thick border."
        )
        with widgets.wide("neighbourhood"):
            widgets.chart(neighbourhood_chart(around, run.table), "The nodes around the blamed one", caption)
