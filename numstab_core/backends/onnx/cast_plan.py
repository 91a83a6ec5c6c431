"""Where a graph is rounded under a Precision. A run and a written file both follow this, and so agree to the bit."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.element_types import ANY_INPUT
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import FP32, Format
from numstab_core.results.vocabulary import Recipe

# Their results are some of their operands, unchanged.
MOVES = frozenset(
    """Concat ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile
    Transpose Unsqueeze Where""".split()
)


@dataclass(frozen=True)
class CastPlan:
    """The default is the reference. Each node sums in fp32, whatever its operands and results are rounded to."""

    results: Mapping[str, Format] = field(default_factory=dict)  # the values that are made in 16 bits
    # For each node in 16 bits, the operands that are not made so, by place: constants, inputs and wide results.
    operands: Mapping[Node, Mapping[int, Format]] = field(default_factory=dict)
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # those that are changed

    def only(self, nodes: Iterable[Node]) -> "CastPlan":
        """The roundings that these nodes make, and no others."""
        operands = {node: self.operands[node] for node in nodes if node in self.operands}
        results = {name: self.results[name] for node in operands for name in node.outputs if name in self.results}
        return replace(self, results=results, operands=operands)

    def is_stored_narrow(self, graph: Graph, constant: str) -> bool:
        """A constant that any node needs in fp32 is stored so, and cast for the others."""
        uses = ((node, place) for node in graph.readers.get(constant, ()) for place in _places(node, constant))
        needs = [place in self.operands.get(node, ()) for node, place in uses if node.op not in ANY_INPUT - {"Cast"}]
        return bool(needs) and all(needs) and constant not in graph.returned

    def stored_bytes(self, graph: Graph) -> int:
        narrow = (values for name, values in graph.weights.items() if self.is_stored_narrow(graph, name))
        return graph.bytes - sum(values.nbytes for values in narrow) // 2


def _places(node: Node, name: str) -> Iterable[int]:
    return (place for place, own in enumerate(node.inputs) if own == name)


def cast_plan_for(graph: Graph, precision: Precision) -> CastPlan:
    if precision.recipe == Recipe.LOAD:
        return _as_typed(graph)
    edits, format = precision.graph, precision.narrow
    wide: Collection[str] = frozenset(edits.wide_nodes) if edits else ()
    nodes = [node for node in graph.nodes.values() if node.narrowable and node.name not in wide and format is not FP32]
    results = {node.outputs[place]: format for node in nodes for place in node.narrowable_outputs}
    operands = {node: {at: format for at in node.narrowable_inputs if node.inputs[at] not in results} for node in nodes}
    moves = edits.constants if edits else {}
    return CastPlan(results, operands, {name: moved(graph.weights[name], to) for name, to in moves.items()})


def _as_typed(graph: Graph) -> CastPlan:
    results = {name: format for name, format in graph.typed.items() if name in graph.makers}

    def entering(node: Node) -> dict[int, Format]:
        """A stored constant is exact already, unless it stands for an infinity."""
        typed = ((place, name) for place, name in enumerate(node.inputs) if name in graph.typed and name not in results)
        return {
            place: graph.typed[name]
            for place, name in typed
            if name not in graph.weights or peak_of(graph.weights[name]) == FP32.largest
        }

    touching = (node for node in graph.nodes.values() if not graph.typed.keys().isdisjoint(node.inputs + node.outputs))
    return CastPlan(results, {node: entering(node) for node in touching})


def moved(values: NDArray[Any], to: float) -> NDArray[Any]:
    """Clamps the values that are past a large number, on its side of zero; or lifts those below a small one."""
    if abs(to) < 1:
        return np.where(values == 0, values, np.copysign(np.maximum(abs(values), to), values)).astype(np.float32)
    return np.asarray(np.minimum(values, to) if to > 0 else np.maximum(values, to), np.float32)


def peak_of(values: NDArray[Any]) -> float:
    """NaN if any value is."""
    return max(float(values.max()), -float(values.min())) if values.size else 0.0
