"""Where among a trace's ops the error is made, and how near their values come to the format's limit."""

import streamlit as st

from numstab_core.charts.tensors.shares import share_chart
from numstab_core.charts.tensors.timeline import timeline
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import ranked_ops
from numstab_core.results.vocabulary import Role
from numstab_core.service.viewing import narrow_activations
from numstab_core.ui.views import widgets
from numstab_core.ui.views.tensors import maps


def where_it_loses(run: Run) -> None:
    maps.nodes_around_blame(run)
    st.subheader("Map of the model", anchor=False)
    maps.map_of(run, run.table[run.table["role"] == Role.ACTIVATION], MEASURES["share"])

    narrow = narrow_activations(run)
    if len(narrow) > 1:
        st.subheader("Peak along execution", anchor=False)
        caption = (
            "The largest value that reaches the output, for each op that runs in this format. "
            "The dashed line is the format's limit, if that is anywhere near."
        )
        widgets.chart(timeline(narrow, MEASURES["peak"], run.thresholds), "Peak activations", caption)

    st.subheader("Ops by their share of the error", anchor=False)
    ranked = ranked_ops(run.table)
    with widgets.wide("shares"):
        widgets.chart(share_chart(ranked), "The ops with the largest shares of the output's error")
    basis = "rounding groups of nodes" if TraceDetails.of(run).onnx else "gradients"
    st.caption(f"Estimated shares come from {basis}. Measured ones come from a run in which only that op is rounded.")
    widgets.table(ranked, "ops")
