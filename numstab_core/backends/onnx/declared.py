"""What a graph says of its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numstab_core.backends.onnx.cast_plan import MOVES
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.library import onnx


@dataclass(frozen=True)
class DeclaredInput:
    """One input of a graph, as the file declares it. Inputs are checked against it, or made up from it."""

    name: str
    dtype: np.dtype[Any] | None  # None for a sequence or an optional
    shape: tuple[int | str, ...] | None  # with a name for each free axis; None if not even the rank is given
    rows: int | None  # of the smallest table that it is an index into

    @property
    def can_grow(self) -> bool:
        """Whether an example may have another size. The first axis is taken to count examples."""
        return self.shape is None or any(isinstance(axis, str) for axis in self.shape[1:])

    def __str__(self) -> str:
        if self.shape is None:
            return self.name
        return f"{self.name} [{', '.join(map(str, self.shape))}]"


def declared_inputs(graph: Graph) -> list[DeclaredInput]:
    inputs = []
    for value in graph.main.inputs:
        tensor = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        shape = None
        if tensor.HasField("shape"):
            shape = tuple(_axis(value.name, index, axis) for index, axis in enumerate(tensor.shape.dim))
        inputs.append(DeclaredInput(value.name, dtype, shape, rows=_fewest_rows(graph, value.name)))
    return inputs


def _axis(input_name: str, index: int, axis: Any) -> int | str:
    """An axis's size if that is fixed, and else its name."""
    return int(axis.dim_value) if axis.dim_value > 0 else str(axis.dim_param or f"{input_name}[{index}]")


def _fewest_rows(graph: Graph, input_name: str) -> int | None:
    """The rows of the smallest constant table that the input indexes, directly or after reshapes and casts."""
    carriers = [input_name]  # the values that hold the input's numbers. The list grows as it is walked.
    row_counts: list[int] = []
    for value in carriers:
        for node in graph.readers.get(value, ()):
            table = _table_indexed(node, value)
            if table in graph.constants:
                row_counts += graph.constants[table].shape[:1]
            elif (node.op in MOVES or node.op == "Cast") and node.inputs[0] == value:
                carriers += [output for output in node.outputs if output not in carriers]
    return min(row_counts, default=None)


def _table_indexed(node: Node, value: str) -> str:
    """The name of the table in which the node looks the value up. Empty if it does not."""
    if node.op == "Gather":
        return node.inputs[0] if node.inputs[1] == value else ""
    position = node.inputs.index(value)
    if node.op == "GatherBlockQuantized" and position < 2:
        return node.inputs[0]
    if node.op == "EmbedLayerNormalization" and position < 2:  # two kinds of ids, and then a table for each
        return node.inputs[position + 2]
    return ""
