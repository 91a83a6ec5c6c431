"""Which layer and component is worst, and where inside it?"""

import streamlit as st

from numstab_core.charts.tensors.heatmap import heatmap
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.ui import shell
from numstab_core.ui.views import sentences, widgets
from numstab_core.ui.views.tensors import inspector, maps, selection

view = shell.require("Heatmaps", "Find the layer that loses the most precision, and look inside its tensors.")
run = view.run
opening_sentence = st.container()

with st.container(horizontal=True):
    formats = selection.choose_formats(view)
    measure_slot = st.container(width="content")
    layout = widgets.choose_one("Draw as a", "layout", ["grid", "map"])
    chosen = widgets.choose_role(widgets.choose_step(formats.table))
    with measure_slot:
        measure = selection.choose_measure("heatmap_measure", run, chosen)

rows = measure.rows(chosen)
worst = worst_rows(rows, measure)
opening_sentence.markdown(sentences.with_advice(sentences.worst_fault(rows, measure, formats), view, formats, chosen))


def inspect(row: int) -> None:
    inspector.choose(rows["name"][row], rows["format"][row])


if layout == "map":
    maps.map_of(run, rows[rows["format"] == worst["format"].iloc[0]], measure, inspect)
elif len(rows) > 1:
    drawn_formats = [format for format in formats.names if format in set(rows["format"])]
    widgets.clickable_chart(
        heatmap(rows, drawn_formats, measure), f"{measure.title} by layer and component", "heatmap", inspect
    )
    st.caption(
        f"{measure.explanation} Blue is safe, orange risky and red unsafe. A cell that holds several shows the worst. "
        "Click a cell to look inside."
    )
maps.nodes_around_blame(run)
inspector.tensor_picker(view, widgets.rows_at_chosen_step(view.run.table) if view.has_tensors else chosen)
widgets.rows_table(worst, measure, "heatmap")
