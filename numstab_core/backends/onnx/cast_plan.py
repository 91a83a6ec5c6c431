"""Where a graph is rounded under a Precision. A run and a written file both follow this, and so agree to the bit."""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.element_types import ANY_INPUT
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.quantised.layers import layers_of
from numstab_core.backends.onnx.quantised.rounding import RoundedLayer
from numstab_core.engine.judging.growth import has_less_range
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import FP32, TF32, Format
from numstab_core.numerics.rounding import round_to, with_rounding_noise
from numstab_core.results.vocabulary import Recipe

# The ops that only move values: their results are some of their operands, unchanged.
MOVES = frozenset(
    """Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile
    Transpose Unsqueeze Where""".split()
)
_PRODUCT = re.compile("MatMul$|Gemm$|Conv$|ConvTranspose|Einsum|Attention$|LSTM|GRU|RNN")  # of its first two inputs


@dataclass(frozen=True)
class CastPlan:
    """Which values of a graph are rounded, and to what. The Interpreter and the ONNX exporter both follow it.

    The default rounds nothing, and is the reference. Each node sums in fp32, whatever its operands and results are.
    """

    results: Mapping[str, Format] = field(default_factory=dict)  # the values that are made in 16 bits
    # For each node in 16 bits, the operands that are not made so, by position: constants, inputs and wide results.
    operands: Mapping[Node, Mapping[int, Format]] = field(default_factory=dict)
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # those that are changed
    layers: Mapping[Node, RoundedLayer] = field(default_factory=dict)  # the nodes that are quantised
    as_noise: bool = False  # for a search: what is computed gets seeded noise in place of its rounding errors

    def rounded(self, name: str, values: NDArray[Any], format: Format, in_place: bool = False) -> NDArray[Any]:
        """A computed value, as it is in the format."""
        if self.as_noise:
            return with_rounding_noise(values, format, seed=zlib.crc32(name.encode()))
        return round_to(values, format, in_place=in_place)

    def only(self, nodes: Iterable[Node]) -> "CastPlan":
        """The roundings that these nodes make, and no others."""
        nodes = list(nodes)
        layers = {node: self.layers[node] for node in nodes if node in self.layers}
        operands = {node: self.operands[node] for node in nodes if node in self.operands}
        results = {name: self.results[name] for node in operands for name in node.outputs if name in self.results}
        return replace(self, results=results, operands=operands, layers=layers)

    def format_of(self, node: Node) -> Format | None:
        """The format of the node's results, if they are rounded."""
        return next(filter(None, map(self.results.get, node.outputs)), None)

    def may_overflow(self, node: Node) -> bool:
        """Whether the node computes in a format that has less range than fp32."""
        format = self.format_of(node)
        return format is not None and has_less_range(format)

    def is_stored_narrow(self, graph: Graph, constant: str) -> bool:
        """Whether a file stores the constant in 16 bits. One that any node needs in fp32 is stored so, and cast."""
        if constant in graph.returned:
            return False
        is_rounded_for = [
            position in self.operands.get(node, ())
            for node in graph.readers.get(constant, ())
            if node.op not in ANY_INPUT - {"Cast"}
            for position in _positions(node, constant)
        ]
        return bool(is_rounded_for) and all(is_rounded_for)

    def stored_bytes(self, graph: Graph) -> int:
        """The size of the graph's constants in a file that is written by this plan."""
        narrow = (values for name, values in graph.weights.items() if self.is_stored_narrow(graph, name))
        return graph.bytes - sum(values.nbytes for values in narrow) // 2


def _positions(node: Node, value: str) -> Iterable[int]:
    """Where the value stands among the node's inputs."""
    return (position for position, name in enumerate(node.inputs) if name == value)


def cast_plan_for(graph: Graph, precision: Precision) -> CastPlan:
    """The plan for a Precision: its 16-bit format or TF32, and its quantised layers."""
    if precision.recipe == Recipe.LOAD:
        casts = _as_typed(graph)
    elif precision.narrow is TF32:
        casts = _with_factors_in_tf32(graph)
    else:
        casts = _cast(graph, precision)
    if not precision.layers:
        return casts
    layers = layers_of(graph)
    rounded = (RoundedLayer(layers[name], formats) for name, formats in precision.layers.items())
    return replace(casts, layers={node: layer for layer in rounded for node in layer.layer.nodes})


def _with_factors_in_tf32(graph: Graph) -> CastPlan:
    products = (node for node in graph.nodes.values() if _PRODUCT.search(node.op))
    factors = {node: [position for position in node.narrowable_inputs if position < 2] for node in products}
    return CastPlan(operands={node: dict.fromkeys(positions, TF32) for node, positions in factors.items()})


def _cast(graph: Graph, precision: Precision) -> CastPlan:
    """The plan that takes every node that can be to the Precision's format, but for those that it keeps wide."""
    edits = precision.graph
    format = precision.narrow
    wide: Collection[str] = frozenset(edits.wide_nodes) if edits else ()
    nodes = [node for node in graph.nodes.values() if node.narrowable and node.name not in wide and format is not FP32]
    results = {node.outputs[position]: format for node in nodes for position in node.narrowable_outputs}
    operands = {
        node: {position: format for position in node.narrowable_inputs if node.inputs[position] not in results}
        for node in nodes
    }
    bounds = edits.constants if edits else {}
    constants = {name: clamped_constant(graph.weights[name], bound) for name, bound in bounds.items()}
    return CastPlan(results=results, operands=operands, constants=constants)


def _as_typed(graph: Graph) -> CastPlan:
    """The plan that rounds each value to the type that it has in the file."""
    results = {name: format for name, format in graph.typed.items() if name in graph.makers}

    def needs_rounding(name: str) -> bool:
        if name not in graph.typed or name in results:
            return False
        # A stored constant is exact already, unless it stands for an infinity.
        return name not in graph.weights or peak_of(graph.weights[name]) == FP32.largest

    operands = {
        node: {position: graph.typed[name] for position, name in enumerate(node.inputs) if needs_rounding(name)}
        for node in graph.nodes.values()
        if not graph.typed.keys().isdisjoint(node.inputs + node.outputs)
    }
    return CastPlan(results=results, operands=operands)


def clamped_constant(values: NDArray[Any], to: float) -> NDArray[Any]:
    """Clamps the values that are past a large number, on its side of zero; or lifts those below a small one."""
    if abs(to) < 1:
        return np.where(values == 0, values, np.copysign(np.maximum(abs(values), to), values)).astype(np.float32)
    return np.asarray(np.minimum(values, to) if to > 0 else np.maximum(values, to), np.float32)


def peak_of(values: NDArray[Any]) -> float:
    """The largest absolute value, or NaN if any value is NaN."""
    return max(float(values.max()), -float(values.min())) if values.size else 0.0
