"""What a graph says of its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numstab_core.backends.onnx.cast_plan import MOVES
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.library import onnx


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: np.dtype[Any] | None  # None for a sequence or an optional
    shape: tuple[int | str, ...] | None  # with a name for each free axis; None if not even the rank is given
    rows: int | None  # of the smallest table that it is an index into

    def __str__(self) -> str:
        return self.name + (f" [{', '.join(map(str, self.shape))}]" if self.shape is not None else "")


def declared_inputs(graph: Graph) -> list[Declared]:
    found = []
    for each in graph.main.inputs:
        tensor = each.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        shape = tuple(_axis(each.name, *pair) for pair in enumerate(tensor.shape.dim))
        found.append(Declared(each.name, dtype, shape if tensor.HasField("shape") else None, _rows(graph, each.name)))
    return found


def _axis(name: str, place: int, axis: Any) -> int | str:
    return int(axis.dim_value) if axis.dim_value > 0 else str(axis.dim_param or f"{name}[{place}]")


def _rows(graph: Graph, name: str) -> int | None:
    carriers, sizes = [name], list[int]()
    for value in carriers:
        for node in graph.readers.get(value, ()):
            if node.op == "Gather" and node.inputs[1] == value and node.inputs[0] in graph.constants:
                sizes += graph.constants[node.inputs[0]].shape[:1]
            elif node.op in ("EmbedLayerNormalization", "GatherBlockQuantized") and node.inputs.index(value) < 2:
                table = node.inputs[2 + node.inputs.index(value) if node.op.startswith("Embed") else 0]
                sizes += graph.constants[table].shape[:1] if table in graph.constants else ()
            elif (node.op in MOVES or node.op == "Cast") and node.inputs[0] == value:
                carriers += (each for each in node.outputs if each not in carriers)
    return min(sizes, default=None)
