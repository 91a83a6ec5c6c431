"""What each format costs an ONNX graph, and which of its nodes suffer, for Trade-offs."""

import json
from collections.abc import Sequence

import pandas as pd
import streamlit as st

from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.base.phrases import size_text
from numstab_core.charts.tensors.shares import share_chart
from numstab_core.tensors.converting.mix_search import MixSearch
from numstab_core.tensors.converting.tradeoffs import REST, choice_table, uniform
from numstab_core.ui.views import widgets


def each_format(scores: LayerScores, search: MixSearch) -> None:
    """Draw the size, the error and the time of the graph with all its layers in one format."""
    costs = search.costs
    rows = []
    for format in costs.formats[1:]:
        choice = uniform(costs, format)
        size, error = costs.of(choice)
        rows.append((format, size_text(size), costs.shown(error), round(scores.time_of(choice, search), 2)))
    st.subheader("Each format in every layer", anchor=False)
    error_column = "kl" if scores.logits else "sqnr_db"
    widgets.table(pd.DataFrame(rows, columns=["format", "size", error_column, "time_share"]), "formats")
    st.caption("Each was written, and run in onnxruntime on a few of the inputs. Other processors give other times.")


def nodes_that_suffer(search: MixSearch) -> None:
    """Draw the nodes that make most of the error in a format of the user's choice."""
    costs = search.costs
    st.subheader("The nodes that suffer most", anchor=False)
    format = widgets.choose_one("With every layer in", "suffering", costs.formats[1:])
    shares = choice_table(costs, uniform(costs, format))
    shares = shares[shares["name"] != REST]
    ranked = shares.sort_values("share", ascending=False).assign(op_type=None, share_basis="measured", line="")
    with widgets.wide("suffering"):
        widgets.chart(share_chart(ranked), "The nodes with the largest shares of the output's error")


def excluded_nodes(nodes: Sequence[str]) -> None:
    if nodes:
        st.caption("These nodes stayed in fp32. onnxruntime's own quantisers take the same list:")
        st.code(f"nodes_to_exclude = {json.dumps(list(nodes), ensure_ascii=False)}", language="python", wrap_lines=True)
