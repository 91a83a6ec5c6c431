"""Finds the nodes that multiply by a stored matrix, or look rows up in one."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.engine import name_guesses
from numstab_core.engine.precision import Precision, WeightLayout
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind

FOLDED_ACTIVATIONS = ("Relu", "Clip")  # an integer kernel does their work, since its grid clips as they do
_SHORTEST_SIDE = 8  # of an embedding. A smaller table, such as that of token types, would save nothing.
_OTHER_PRODUCTS = ("MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN")  # whose weights may belong to no layer
_NOTED_SHARE = 0.01  # of the bytes
_FOUND: WeakKeyDictionary[Graph, dict[str, "GraphLayer"]] = WeakKeyDictionary()  # finding them reads every weight


@dataclass(frozen=True, eq=False)
class GraphLayer:
    """One stored weight, with all the nodes that use it in one way. It has the name of the first of them."""

    layer: Layer
    nodes: tuple[Node, ...]
    constant: str  # that holds the weight, perhaps transposed
    weight: NDArray[np.float32]  # as the nodes take it

    @property
    def name(self) -> str:
        return self.layer.weight

    @property
    def op(self) -> str:
        return self.layer.module_class

    @property
    def is_lookup(self) -> bool:
        return self.layer.part is LayerKind.EMBEDDING

    @property
    def is_linear(self) -> bool:
        return self.op in ("MatMul", "Gemm")

    @property
    def weight_position(self) -> int:
        """Among a node's inputs. Unless it is a lookup, the first input is what the weight multiplies."""
        return 0 if self.is_lookup else 1

    @property
    def channel_axis(self) -> int:
        """The axis of a node's input and result that has the channels."""
        return 1 if self.layer.part is LayerKind.CONVOLUTION else -1

    def weight_tensor(self) -> Tensor:
        """A copy of the weight, for the rounding that torch's layers use too."""
        return torch.tensor(np.ascontiguousarray(self.weight))


def layers_of(graph: Graph) -> dict[str, GraphLayer]:
    """The graph's layers by name, in the order in which they run."""
    if graph not in _FOUND:
        _FOUND[graph] = _find_layers(graph)
    return _FOUND[graph]


def _find_layers(graph: Graph) -> dict[str, GraphLayer]:
    uses: dict[tuple[str, bool, str, WeightLayout], list[Node]] = {}
    for node in graph.nodes.values():
        layout = _layout_of(node)
        if layout is not None:
            constant, is_transposed = graph.stored_as(node.inputs[0 if node.op == "Gather" else 1])
            if _is_weight_of(node, graph, constant):
                uses.setdefault((constant, is_transposed, node.op, layout), []).append(node)

    layers = {}
    for (constant, is_transposed, op, layout), nodes in uses.items():
        weight = graph.weights[constant].T if is_transposed else graph.weights[constant]
        layer = Layer(weight=nodes[0].name, module_class=op, part=_kind_of(nodes[0]), form=layout, shape=weight.shape)
        layers[layer.weight] = GraphLayer(layer, tuple(nodes), constant, weight)
    return layers


def _layout_of(node: Node) -> WeightLayout | None:
    """How the node reads its weight. None if it is no op that can be quantised."""
    if node.proto.domain:
        return WeightLayout.COLUMNS if (node.proto.domain, node.op) == ("com.microsoft", "Attention") else None
    if node.op == "Gemm" and not node.attribute("transA"):
        return WeightLayout.ROWS if node.attribute("transB") else WeightLayout.COLUMNS
    if node.op in ("MatMul", "ConvTranspose"):
        return WeightLayout.COLUMNS
    if node.op == "Conv" or (node.op == "Gather" and not node.attribute("axis")):
        return WeightLayout.ROWS
    return None


def _is_weight_of(node: Node, graph: Graph, constant: str) -> bool:
    """Whether the constant is a matrix or a kernel that a scale can cover. A mask's table has infinities."""
    weight = graph.weights.get(constant)
    if weight is None or not weight.size or not np.isfinite(weight).all():
        return False
    if node.op == "Gather":
        return weight.ndim == 2 and min(weight.shape) >= _SHORTEST_SIDE
    return weight.ndim == 2 or node.op.startswith("Conv")


def _kind_of(node: Node) -> LayerKind:
    if node.op == "Gather":
        return LayerKind.EMBEDDING
    if node.op.startswith("Conv"):
        return LayerKind.CONVOLUTION
    module = node.scope or ".".join(node.name.split("/")[1:-1])  # exporters name a node as in /lm_head/MatMul
    return LayerKind.HEAD if name_guesses.is_in_head(module) else LayerKind.LINEAR


def outside_layers(graph: Graph) -> tuple[float, Node] | None:
    """The share of the bytes in matrices that belong to no layer, and a node that reads the largest. None if few."""
    in_layers = {layer.constant for layer in layers_of(graph).values()}
    others = {
        name: values.nbytes
        for name, values in graph.weights.items()
        if name not in in_layers and any(map(_may_multiply, graph.readers_of_copies(name))) and values.ndim > 1
    }
    share = sum(others.values()) / graph.bytes if others else 0.0
    if share < _NOTED_SHARE:
        return None
    readers = graph.readers_of_copies(max(others, key=others.__getitem__))
    return share, min(filter(_may_multiply, readers), key=lambda node: node.name)


def _may_multiply(node: Node) -> bool:
    """Whether other tools might quantise its weights. They leave alone a table that is only sliced or added."""
    return bool(node.proto.domain) or node.op in _OTHER_PRODUCTS


def unquantised_nodes(graph: Graph, precision: Precision) -> tuple[str, ...]:
    """The nodes of the layers that the Precision leaves as they are: what other tools take as `nodes_to_exclude`."""
    left = (layer for name, layer in layers_of(graph).items() if name not in precision.layers)
    return tuple(node.name for layer in left for node in layer.nodes)


def activation_after(node: Node, graph: Graph) -> Node:
    """The Relu or Clip that alone reads the node's result, or else the node."""
    readers = graph.readers.get(node.outputs[0], [])
    is_folded = len(readers) == 1 and readers[0].op in FOLDED_ACTIVATIONS and node.outputs[0] not in graph.returned
    return readers[0] if is_folded else node
