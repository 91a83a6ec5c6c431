import numpy as np
import onnx
import pytest

import numstab_core as ns
from numstab_core.charts import model_map
from numstab_core.charts.neighbourhood_chart import neighbourhood_chart
from numstab_core.results.details import TraceDetails
from numstab_core.results.showing.shown_measures import MEASURES
from tests.analyses.onnx.building import rms_norm
from tests.models import failures


def labels_down_to(nodes, node):
    return [*labels_down_to(nodes, nodes[node.parent]), node.label] if node.parent is not None else []


@pytest.mark.parametrize("most_leaves", [1500, 3])
def test_the_map_has_every_byte_and_leads_to_the_tensor_in_trouble(most_leaves, monkeypatch):
    monkeypatch.setattr(model_map, "MOST_LEAVES", most_leaves)
    tensors = {f"h.{i}.{part}.weight": np.ones((40, 50), "f4") for i in range(4) for part in ("attn", "mlp")}
    tensors |= {"h.2.mlp.bias": np.float32([7e4]), "h.2": np.ones(3, "f4")}
    nodes = model_map.map_nodes(ns.scan(tensors, "fp16").table, MEASURES["headroom_bits"], "all")
    assert nodes[()].size == sum(tensor.nbytes for tensor in tensors.values())
    assert sum(node.size for node in nodes.values() if not node.children) == nodes[()].size
    (culprit,) = (node for node in nodes.values() if node.rank and not node.children)
    assert ".".join(labels_down_to(nodes, culprit)) == "h.2.mlp.bias"
    assert culprit.area > 0.01


def test_the_map_of_a_trace_opens_down_to_the_op_and_its_source_line():
    run = ns.trace(*failures.rope_positions(), format="bf16")
    nodes = model_map.map_nodes(run.table, MEASURES["share"], "all")
    worst = max((node for node in nodes.values() if not node.children), key=lambda node: node.harm)
    assert (worst.label.endswith("to"), worst.line.startswith("failures.py:"), worst.rank) == (True, True, 2)


def test_a_graph_s_blamed_node_is_drawn_with_those_that_take_its_result(tmp_path):
    run = ns.trace(rms_norm(tmp_path / "model.onnx", 300), None)
    around = TraceDetails.of(run).neighbourhood
    graph = onnx.load(tmp_path / "model.onnx").graph
    (square,) = (node for node in graph.node if node.name == "square")
    readers = {f"{node.name}.{node.op_type}" for node in graph.node if square.output[0] in node.input}
    assert (around.blamed, {reader for source, reader in around.edges if source == around.blamed}) == (
        "square.Mul",
        readers,
    )
    boxes = [note for note in neighbourhood_chart(around, run.table).layout.annotations if note.text]
    assert [box.borderwidth > 1 for box in boxes] == [
        name == around.blamed for level in around.levels for name in level
    ]
