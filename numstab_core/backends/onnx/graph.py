"""An ONNX model as numstab holds it: widened to fp32, in an order that runs, and with no name used twice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.library import onnx
from numstab_core.numerics.formats import Format
from numstab_core.results.sites import Site


@dataclass(frozen=True, eq=False)
class Node:
    """One op of a graph. Its inputs and outputs are the names of values."""

    name: str
    op: str  # its type in the file
    proto: Any = field(repr=False)  # the op that is run and written, without inputs, outputs and `bodies`
    inputs: tuple[str, ...]  # an optional one that is left out is empty, as is such an output
    outputs: tuple[str, ...]
    # The positions among those that hold floats, and that follow the node if it is taken to 16 bits.
    narrowable_inputs: tuple[int, ...] = ()
    narrowable_outputs: tuple[int, ...] = ()
    bodies: Mapping[str, "Body"] = field(default_factory=dict, repr=False)  # of an If, a Loop or a Scan, by attribute
    scope: str = ""  # the torch module that it was exported from, where its name does not say

    @cached_property
    def site(self) -> Site:
        return Site(self.name, self.op, self.scope)

    @property
    def narrowable(self) -> bool:
        """Whether the node can be taken to 16 bits."""
        return bool(self.narrowable_inputs or self.narrowable_outputs)

    def attribute(self, name: str, default: Any = None) -> Any:
        """The value of one of the op's attributes, or `default` if the node does not have it."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                return onnx.helper.get_attribute_value(attribute)
        return default

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The values that the node needs: its inputs, and what its bodies take from outside."""
        captured = (name for body in self.bodies.values() for name in body.captured)
        return tuple(dict.fromkeys(filter(None, (*self.inputs, *captured))))


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph, or a branch or a loop's body."""

    name: str
    inputs: tuple[Any, ...]  # as declared, in ValueInfoProtos
    outputs: tuple[Any, ...]
    constants: tuple[str, ...]
    nodes: tuple[Node, ...]

    @cached_property
    def captured(self) -> tuple[str, ...]:
        """The values that the body reads or returns, and that are made outside it."""
        defined = set(self.constants)
        defined.update(value.name for value in self.inputs)
        defined.update(name for node in self.nodes for name in node.outputs)
        needed = [name for node in self.nodes for name in node.reads]
        needed += [value.name for value in self.outputs]
        return tuple(dict.fromkeys(name for name in needed if name not in defined))

    @cached_property
    def last_uses(self) -> list[list[str]]:
        """For each node, the values that nothing needs after it."""
        last_user = {name: index for index, node in enumerate(self.nodes) for name in (*node.outputs, *node.reads)}
        spent: list[list[str]] = [[] for _ in self.nodes]
        for name in last_user.keys() - {value.name for value in self.outputs}:
            spent[last_user[name]].append(name)
        return spent

    def all_nodes(self) -> Iterator[Node]:
        """The body's nodes, each after the nodes in its own branches or loop."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.all_nodes()
            yield node


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole ONNX model, which is never changed. `read_graph` makes it, and an Interpreter runs it.

    Run as it is, it is the reference. A CastPlan says where a candidate rounds it.
    """

    label: str
    shell: Any = field(repr=False)  # the ModelProto without its graph: versions and metadata
    main: Body = field(repr=False)
    constants: Mapping[str, NDArray[Any]] = field(repr=False)  # initializers and Constant nodes, of all bodies
    floats: frozenset[str] = field(repr=False)  # the tensors that are fp32 here
    elements: Mapping[str, int] = field(repr=False)  # each value's TensorProto.DataType
    typed: Mapping[str, Format] = field(repr=False)  # the floats that the file has in 16 bits

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """All nodes by name, those in branches and loops included."""
        return {node.name: node for node in self.main.all_nodes()}

    @cached_property
    def main_indices(self) -> dict[Node, int]:
        """Each node's index in the main graph, or that of the If or Loop that holds it."""
        indices: dict[Node, int] = {}
        for index, node in enumerate(self.main.nodes):
            inner = (inner for body in node.bodies.values() for inner in body.all_nodes())
            indices |= dict.fromkeys((node, *inner), index)
        return indices

    @cached_property
    def makers(self) -> dict[str, Node]:
        """The node that gives each value. Inputs and constants have none."""
        return {name: node for node in self.nodes.values() for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        """The nodes that take each value as an input."""
        readers: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            for name in dict.fromkeys(filter(None, node.inputs)):
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def returned(self) -> frozenset[str]:
        """The outputs of all its bodies."""
        bodies = (self.main, *(body for node in self.nodes.values() for body in node.bodies.values()))
        return frozenset(value.name for body in bodies for value in body.outputs)

    @cached_property
    def weights(self) -> dict[str, NDArray[np.float32]]:
        """The constants that are floats, from matrices to epsilons."""
        return {name: values for name, values in self.constants.items() if name in self.floats}

    def stored_as(self, name: str) -> tuple[str, bool]:
        """The value that this one is a copy of, and whether that is a transposed matrix. Exporters share weights so."""
        maker = self.makers.get(name)
        if maker is None or maker.op not in ("Identity", "Transpose"):
            return name, False
        source, is_transposed = self.stored_as(maker.inputs[0])
        if maker.op == "Identity":
            return source, is_transposed
        is_matrix = source in self.weights and self.weights[source].ndim == 2
        return (source, not is_transposed) if is_matrix and maker.attribute("perm") != [0, 1] else (name, False)

    def readers_of_copies(self, name: str) -> set[Node]:
        """The nodes that read a value, or an Identity or a Transpose of it."""
        readers = set()
        for node in self.readers.get(name, ()):
            is_copy = node.op in ("Identity", "Transpose") and node.outputs[0] not in self.returned
            readers |= self.readers_of_copies(node.outputs[0]) if is_copy else {node}
        return readers

    @cached_property
    def bytes(self) -> int:
        return sum(values.nbytes for values in self.constants.values())

    @property
    def stored_bytes(self) -> int:
        """The size of the constants in the types that the file has them in."""
        return self.bytes - sum(values.nbytes // 2 for name, values in self.weights.items() if name in self.typed)

    @cached_property
    def own_format(self) -> Format | None:
        """The 16-bit format that the file already computes in. Casts alone do not count."""
        results = (name for node in self.nodes.values() if node.op != "Cast" for name in node.outputs)
        return next((self.typed[name] for name in results if name in self.typed), None)


def unique(name: str, taken: set[str]) -> str:
    """Gives this name, or one made from it if it is taken, and adds that to `taken`."""
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name
