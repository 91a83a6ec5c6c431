"""Puts quantised layers into a ModelProto, and says how many bytes each takes there."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.quantised.layers import activation_after, layers_of
from numstab_core.backends.onnx.quantised.rounding import RoundedLayer
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.exporters.onnx.graph_writer import graphs_within
from numstab_core.exporters.onnx.layer_nodes import CONTRIB, Codes, LayerNodes, NewConstants
from numstab_core.numerics.scaled.grid import block_sides
from numstab_core.numerics.scaled.targets import parse_scaled

_DYNAMIC_OPSET = 11  # it brought DynamicQuantizeLinear
_STATIC_OPSET = 13  # and this one a scale for each channel in DequantizeLinear
_ENTRY_BYTES = 32  # at most, that a node or a tensor takes beyond its names and values


def _opset_of(model: Any) -> int:
    return int(next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1))


def in_opset_for_layers(model: Any, graph: Graph) -> Any:
    """The graph's ModelProto, raised to the oldest opset that has the nodes which its layers may need."""
    has_convolutions = any(layer.op == "Conv" for layer in layers_of(graph).values())
    needed = _STATIC_OPSET if has_convolutions else _DYNAMIC_OPSET
    if _opset_of(model) >= needed:
        return model
    try:
        model = importlib.import_module("onnx.version_converter").convert_version(model, needed)
    except Exception as error:  # onnx's C++ raises errors of many types
        raise NumstabError(
            f"{graph.label} has opset {_opset_of(model)}, and quantising needs {needed}. Export it again, since ONNX "
            f"cannot convert it: {one_line(error)}"
        ) from error
    for proto in graphs_within(model.graph):
        proto.ClearField("value_info")
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    return model


def quantise_nodes(model: Any, graph: Graph, layers: Mapping[Node, RoundedLayer]) -> None:
    """Replace these nodes in the graph's ModelProto, and drop the weights that nothing reads any more."""
    protos = list(graphs_within(model.graph))
    names = {name for proto in protos for node in proto.node for name in (node.name, *node.output)}
    constants = NewConstants(names | set(graph.elements))
    by_name = {node.name: (node, layer) for node, layer in layers.items()}
    results = {activation_after(node, graph).name: layer.formats.result for node, layer in layers.items()}
    has_contrib_ops = False
    for proto in reversed(protos):  # inner ones first, since a node is copied with the graphs in it
        builder = LayerNodes(graph, _opset_of(model), constants)
        for original in proto.node:
            if original.name in by_name:
                node, layer = by_name[original.name]
                builder.add_layer(node, layer, Codes.of(layer))
            else:
                builder.nodes.append(original)
            result = results.get(original.name)
            if result:
                builder.round_last_result(result)
        has_contrib_ops |= any(node.domain == CONTRIB for node in builder.nodes)
        proto.ClearField("node")
        proto.node.extend(builder.nodes)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in constants.arrays.items()
    )
    if has_contrib_ops and all(entry.domain != CONTRIB for entry in model.opset_import):
        model.opset_import.add(domain=CONTRIB, version=1)
    _drop_unread(model.graph)


def _drop_unread(main: Any) -> None:
    """Delete the initializers that nothing reads, and the nodes that only copied them."""
    has_changed = True
    while has_changed:
        protos = list(graphs_within(main))
        read = {name for proto in protos for node in proto.node for name in node.input}
        read.update(value.name for proto in protos for value in proto.output)
        has_changed = False
        for proto in protos:
            for index, node in reversed(list(enumerate(proto.node))):
                if node.op_type in ("Identity", "Transpose") and node.output[0] not in read:
                    del proto.node[index]
                    has_changed = True
            for index, tensor in reversed(list(enumerate(proto.initializer))):
                if tensor.name not in read:
                    del proto.initializer[index]


def bytes_without_constants(model: Any) -> int:
    """The size of a ModelProto's file, less its initializers' values. It may be too large to be serialised whole."""
    size = sum(len(entry.SerializeToString()) for entry in (*model.opset_import, *model.metadata_props))
    size += len(model.doc_string.encode()) + len(model.producer_name) + len(model.graph.name) + 4 * _ENTRY_BYTES
    for proto in graphs_within(model.graph):
        size += sum(value.ByteSize() + _ENTRY_BYTES for value in (*proto.input, *proto.output))
        size += sum(len(tensor.name.encode()) + _ENTRY_BYTES for tensor in proto.initializer)
        size += sum(_node_bytes(node) for node in proto.node)
    return size


def _node_bytes(node: Any) -> int:
    """The size of a NodeProto within its graph, without any graphs inside it."""
    if not any(attribute.HasField("g") for attribute in node.attribute):
        return int(node.ByteSize()) + 4
    return sum(len(name.encode()) + 4 for name in (node.name, *node.input, *node.output)) + 8 * _ENTRY_BYTES


def layer_bytes(graph: Graph, rounded: RoundedLayer) -> int:
    """The most that a quantised layer takes in a file, with its scales and its nodes. Its weight is not read."""
    assert rounded.formats.weights
    format = parse_scaled(rounded.formats.weights.format)
    _, rows, columns = rounded.layer.layer.matrices
    _, width = block_sides(format, (rows, columns))
    by_group = (rows, columns // width, 1)
    zeros = np.zeros(by_group, np.int8) if format.asymmetric else None
    codes = Codes(np.zeros((*by_group[:2], width), np.int8), np.ones(by_group, np.float32), zeros, format.bits)

    constants = NewConstants(set())
    builder = LayerNodes(graph, _STATIC_OPSET, constants)
    for node in rounded.layer.nodes:
        builder.add_layer(node, rounded, codes)
        if rounded.formats.result:
            builder.round_last_result(rounded.formats.result)
    stored = sum(array.nbytes + len(name.encode()) + _ENTRY_BYTES for name, array in constants.arrays.items())
    return stored + sum(map(_node_bytes, builder.nodes))
