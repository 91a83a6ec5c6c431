"""Lines a graph that some tool has quantised up with its original, through the renaming and the folded activations."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.quantised.layers import FOLDED_ACTIVATIONS, activation_after

_CODES = "_quantized"  # onnxruntime's ending for the name of a value that it has turned into integers


class IntegerGrid(NamedTuple):
    """What the integers of one value stand for."""

    scale: NDArray[np.float32]
    zero: NDArray[Any]

    def floats_of(self, codes: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray((codes.astype(np.float32) - self.zero) * self.scale, np.float32)

    def codes_of(self, values: NDArray[Any]) -> NDArray[Any]:
        limits = np.iinfo(self.zero.dtype)
        return np.asarray((np.rint(values / self.scale) + self.zero).clip(limits.min, limits.max), self.zero.dtype)


@dataclass(frozen=True)
class QuantisedPairs:
    """The values at which a quantised graph can be compared with its original."""

    names: dict[str, str]  # the original's name for each
    grids: dict[str, IntegerGrid]  # of those that are integers


def quantised_pairs(original: Graph, quantised: Graph, same_names: Mapping[str, str]) -> QuantisedPairs:
    """Move each pair of namesakes to where the quantised value is finished, and add the values that are integers.

    Before its QuantizeLinear, a value may still lack the Relu whose name it has been given.
    """
    names: dict[str, str] = {}
    for name, partner in same_names.items():
        readers = quantised.readers.get(name, [])
        is_before_activation = len(readers) == 1 and readers[0].op in FOLDED_ACTIVATIONS
        if not (is_before_activation and _dequantised(quantised, readers[0].outputs[0])):
            names |= dict.fromkeys(_dequantised(quantised, name) or [name], partner)

    grids = {}
    paired = set(names.values())
    for name in original.floats & original.makers.keys():
        scale, zero = (quantised.constants.get(f"{name}_{part}") for part in ("scale", "zero_point"))
        if name + _CODES not in quantised.makers or scale is None or zero is None or scale.size != 1:
            continue
        activation = activation_after(original.makers[name], original)
        is_folded = activation.op in FOLDED_ACTIVATIONS and activation.name not in quantised.nodes
        partner = activation.outputs[0] if is_folded else name
        if partner not in paired:
            names[name + _CODES] = partner
            grids[name + _CODES] = IntegerGrid(scale, zero)
    return QuantisedPairs(names, grids)


def _dequantised(graph: Graph, name: str) -> list[str]:
    """The value's copies after QuantizeLinear and DequantizeLinear. There are none if anything else reads it."""
    values = [name]
    for op in ("QuantizeLinear", "DequantizeLinear"):
        readers = [node for value in values for node in graph.readers.get(value, ())]
        if any(node.op != op for node in readers) or not graph.returned.isdisjoint(values):
            return []
        values = [node.outputs[0] for node in readers]
    return values


def nodes_behind(graph: Graph, name: str, paired: Container[str]) -> Iterator[Node]:
    """The nodes that compute a value from the paired values before it, the nearest first."""
    pending, seen = [name], set()
    for value in pending:  # it grows as it is walked
        node = graph.makers.get(value)
        if node and node not in seen:
            seen.add(node)
            yield node
            pending += [source for source in node.inputs if source not in paired]


def saturated_bias(graph: Graph, node: Node) -> tuple[str, int] | None:
    """The name of the node's int32 bias and how many of its codes are at that type's limit, if any are."""
    limit = np.iinfo(np.int32).max
    takes_codes = node.op.startswith(("DequantizeLinear", "QLinear", "QGemm"))
    for name in node.inputs if takes_codes else ():
        codes = graph.constants.get(name)
        if codes is not None and codes.dtype == np.int32:
            saturated = int((abs(codes.astype(np.int64)) >= limit).sum())
            if saturated:
                return name.removesuffix(_CODES), saturated
    return None
