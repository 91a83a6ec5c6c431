"""From an .onnx file to a `Graph`. onnxruntime is never given the file, so it opens nothing that the file names."""

import copy
import heapq
import importlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.element_types import (
    TYPE_ATTRIBUTES,
    Type,
    Typing,
    declared_type,
    is_float,
    is_known,
    typing_of,
)
from numstab_core.backends.onnx.graph import Body, Graph, Node, unique
from numstab_core.backends.onnx.library import BFLOAT16, FLOAT, FLOAT16, onnx
from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers import onnx_proto
from numstab_core.files.readers.dispatch import check_is_no_impostor
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.numerics.formats import FORMATS, FP32

Scope = ChainMap[str, str]  # the file's name for each value in sight, and ours

_NARROW = {FLOAT16: FORMATS["fp16"], BFLOAT16: FORMATS["bf16"]}
_CONTROL_FLOW = ("If", "Loop", "Scan")
_OLDEST_OPSET = 7  # that onnxruntime runs
_MODERN_OPSET = 9  # it brought ConstantOfShape, and Scan as it is now
_MOST_FOLDED = 16  # elements of a constant whose cast is a constant too, so that a finding can name its value


def read_graph(path: Path, label: str) -> Graph:
    """Reads an .onnx file, with its external data. `label` is what messages call it.

    Raises NumstabError if the file is damaged, names a file outside its folder, or has an op that is unknown.
    """
    with reading_file(label):
        file = FileRegion.whole(path)
        check_is_no_impostor(file)
        model = onnx_proto.parse_onnx_model(file.whole_content(limits.WHOLE_FILE_BYTES))
        if model.functions:
            model = _inlined(model)
        reader = _GraphReader(file, label, model)
        main = reader.body(model.graph, ChainMap())
    model.ClearField("graph")
    shell = onnx.ModelProto.FromString(model.SerializeToString())  # the original would keep the weights' memory
    floats = frozenset(name for name, type in reader.types.items() if is_float(type))
    file_elements = {name: type.element for name, type in reader.types.items()}
    return Graph(
        label=label,
        shell=shell,
        main=main,
        constants=reader.constants,
        floats=floats,
        elements={name: FLOAT if element in _NARROW else element for name, element in file_elements.items()},
        typed={name: _NARROW[file_elements[name]] for name in floats if file_elements[name] in _NARROW},
    )


def with_finite_constants(graph: Graph) -> Graph | None:
    """The graph with fp32's largest value for each infinity among its 16-bit constants. None if there is none.

    An earlier cast may have made those infinities.
    """
    finite = {
        name: np.asarray(values.clip(-FP32.largest, FP32.largest))
        for name, values in graph.weights.items()
        if name in graph.typed and np.isinf(values).any()
    }
    return replace(graph, constants={**graph.constants, **finite}) if finite else None


def _inlined(model: Any) -> Any:
    """The model with each call of one of its own functions replaced by that function's nodes."""
    inliner = importlib.import_module("onnx.inliner")
    try:
        return inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:  # onnx's C++ raises errors of many types for a damaged file
        raise DamagedError("its functions cannot be expanded") from error


def _needs(node: Any) -> set[str]:
    """The values that a NodeProto reads: its inputs, and what its subgraphs take from outside."""
    read_inside: set[str] = set()
    made_inside: set[str] = set()
    for subgraph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        read_inside.update(value.name for value in subgraph.output)
        for inner in subgraph.node:
            read_inside |= _needs(inner)
            made_inside.update(inner.output)
    return (set(node.input) | (read_inside - made_inside)) - {""}


def _in_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes in an order that runs, and as near to the file's as can be. Converters often put casts at the end."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    waiting_for = [
        {makers[name] for name in _needs(node) if name in makers} - {index} for index, node in enumerate(nodes)
    ]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(waiting_for):
        for source in sources:
            readers[source].append(index)
    ready = [index for index, sources in enumerate(waiting_for) if not sources]
    while ready:
        index = heapq.heappop(ready)
        yield nodes[index]
        for reader in readers[index]:
            waiting_for[reader].remove(index)
            if not waiting_for[reader]:
                heapq.heappush(ready, reader)
    if any(waiting_for):
        raise DamagedError("its nodes form a cycle")


class _GraphReader:
    """Turns one model's GraphProtos into Bodies, and collects the constants and the types of all of them."""

    def __init__(self, file: FileRegion, label: str, model: Any) -> None:
        self._file = file
        self._label = label
        self._versions = {opset.domain.removesuffix("ai.onnx"): opset.version for opset in model.opset_import}
        version = self._versions.get("", _OLDEST_OPSET)
        if version < _OLDEST_OPSET:
            raise NumstabError(f"{label} uses opset {version}, and onnxruntime runs none before {_OLDEST_OPSET}.")
        self._is_modern = version >= _MODERN_OPSET
        self.constants: dict[str, NDArray[Any]] = {}
        self.types: dict[str, Type] = {}  # as the file has them
        self._value_names: set[str] = set()
        self._node_names: set[str] = set()

    def body(self, graph: Any, outer: Scope, given: Sequence[Type | None] = ()) -> Body:
        """Reads the main graph or a subgraph. `given` has the types of its inputs, for those that declare none."""
        if graph.sparse_initializer:
            raise NumstabError(f"{self._label} has sparse weights, which numstab cannot run.")
        scope = outer.new_child()
        earlier_constants = set(self.constants)
        if not outer:  # whatever its bodies call theirs, the model's outputs keep their names
            self._value_names.update(value.name for value in graph.output)
            scope.update({value.name: value.name for value in graph.output})
        for tensor in graph.initializer:
            self._add_constant(self._define(tensor.name, scope), self._array(tensor))
        initialized = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in initialized]
        for position, value in enumerate(inputs):
            name = self._define(value.name, scope)
            type = declared_type(value.type)
            if type is None and position < len(given):
                type = given[position]
            if type:
                self.types[name] = type
        declared = {value.name: declared_type(value.type) for value in (*graph.value_info, *graph.output)}
        nodes = tuple(filter(None, (self._node(node, scope, declared) for node in _in_order(graph.node))))
        other_constants = earlier_constants | {name for node in nodes for name in _constants_within(node)}
        return Body(
            name=graph.name or "graph",
            inputs=tuple(self._widened(value, scope) for value in inputs),
            outputs=tuple(self._widened(value, scope) for value in graph.output),
            constants=tuple(name for name in self.constants if name not in other_constants),
            nodes=nodes,
        )

    def _define(self, name: str, scope: Scope) -> str:
        """Our name for a value that this body makes. An output that is left out keeps its empty name."""
        if not name:
            return ""
        if name not in scope.maps[0]:
            scope[name] = unique(name, self._value_names)
        return scope[name]

    def _find(self, name: str, scope: Scope) -> str:
        """Our name for a value that is read. An input that is left out keeps its empty name."""
        if not name:
            return ""
        if scope.get(name) not in self.types:
            raise DamagedError(f"nothing gives the value {name}")
        return scope[name]

    def _widened(self, declared: Any, scope: Scope) -> Any:
        """A copy of a ValueInfoProto, under our name and with fp32 for a 16-bit type."""
        value = onnx.ValueInfoProto(name=self._find(declared.name, scope), type=declared.type)
        type = value.type
        while type.WhichOneof("value") in ("sequence_type", "optional_type"):
            type = getattr(type, type.WhichOneof("value")).elem_type
        if type.tensor_type.elem_type in _NARROW:
            type.tensor_type.elem_type = FLOAT
        return value

    def _array(self, tensor: Any) -> NDArray[Any]:
        if tensor.data_location:
            tensor = copy.copy(tensor)  # the model would hold on to the bytes
            self._load_external_data(tensor)
        values: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
        return values

    def _load_external_data(self, tensor: Any) -> None:
        """Puts a TensorProto's values into it, if another file has them. That must be in the model's folder."""
        region = onnx_proto.external_region(self._file, tensor)
        if region is not None:
            tensor.raw_data = region.read()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def _add_constant(self, name: str, values: NDArray[Any]) -> None:
        element = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
        self.types[name] = Type(element)
        self.constants[name] = values.astype(np.float32) if element in _NARROW else values

    def _constant_of(self, node: Any, inputs: tuple[str, ...]) -> NDArray[Any] | None:
        """The node's result, if it is a Constant or casts a small constant to fp32."""
        if node.op_type == "Constant":
            (attribute,) = node.attribute
            return self._constant_in(attribute)
        values = self.constants.get(inputs[0]) if node.op_type in ("Cast", "CastLike") else None
        if values is None or values.size > _MOST_FOLDED or values.dtype.kind not in "fi":
            return None
        target = self.types[inputs[1]].element if len(inputs) > 1 else onnx.helper.get_node_attr_value(node, "to")
        with np.errstate(over="ignore"):
            return values.astype(np.float32) if target == FLOAT else None

    def _constant_in(self, attribute: Any) -> NDArray[Any]:
        """The values in a Constant's one attribute, whose name says what they are."""
        if attribute.name == "sparse_value":
            raise NumstabError(f"{self._label} has sparse weights, which numstab cannot run.")
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name == "value":
            return self._array(value)
        if "float" in attribute.name:
            return np.array(value, np.float32)
        return np.array(value, np.int64 if "int" in attribute.name else object)

    def _node(self, node: Any, scope: Scope, declared: dict[str, Type | None]) -> Node | None:
        """Reads a NodeProto. One that only holds a constant becomes that, and gives None."""
        node.domain = node.domain.removesuffix("ai.onnx")
        op = node.op_type
        inputs = tuple(self._find(name, scope) for name in node.input)
        constant = None if node.domain else self._constant_of(node, inputs)
        if constant is not None:
            self._add_constant(self._define(node.output[0], scope), constant)
            return None
        first_output = next(filter(None, node.output), "")
        name = unique(node.name or f"{op}_{first_output}", self._node_names)
        if not is_known(node, self._versions):
            full_op = f"{node.domain}.{op}" if node.domain else op
            raise NumstabError(
                f"{self._label} cannot be run: onnxruntime has no op {full_op}, "
                f"which the node {name} needs. numstab loads no library of custom ops."
            )
        if op == "ConstantOfShape" and self._is_modern:
            inputs = self._as_expand(node, inputs)

        input_types = [self.types.get(value) for value in inputs]
        if op in _CONTROL_FLOW and not node.domain:
            bodies = self._bodies(node, scope, input_types)
            typing = self._typing_of_control_flow(op, next(iter(bodies.values())))
        else:
            bodies = {}
            typing = typing_of(node, self._versions, input_types, [declared.get(value) for value in node.output])
        outputs = tuple(self._define(value, scope) for value in node.output)
        self.types.update((value, type) for value, type in zip(outputs, typing.outputs, strict=False) if value)
        return Node(
            name=name,
            op=op,
            proto=self._bare(node, bodies),
            inputs=inputs,
            outputs=outputs,
            narrowable_inputs=typing.narrowable_inputs,
            narrowable_outputs=tuple(position for position in typing.narrowable_outputs if outputs[position]),
            bodies=bodies,
            scope=_scope_of(node),
        )

    def _typing_of_control_flow(self, op: str, body: Body) -> Typing:
        returned = [self.types[value.name] for value in body.outputs]
        outputs = returned[1:] if op == "Loop" else returned  # a loop's body gives its condition first
        return Typing(outputs, narrowable_inputs=(), narrowable_outputs=())

    def _as_expand(self, node: Any, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """Turns a ConstantOfShape that fills with a float into an Expand, and gives the node's inputs.

        The float is then a constant like any other, which can overflow and be clamped.
        """
        value = self._array(node.attribute[0].t) if node.attribute else np.zeros(1, np.float32)
        if not is_float(Type(onnx.helper.np_dtype_to_tensor_dtype(value.dtype))):
            return inputs
        name = unique(f"{node.output[0]}_value", self._value_names)
        self._add_constant(name, value.reshape(()))
        node.op_type = "Expand"
        node.ClearField("attribute")
        return name, *inputs

    def _bodies(self, node: Any, scope: Scope, input_types: list[Type | None]) -> dict[str, Body]:
        """Reads the subgraphs of an If, a Loop or a Scan, by their attributes' names."""
        if node.op_type == "Scan" and not self._is_modern:
            raise NumstabError(f"{self._label} has a Scan of opset 8, which numstab cannot run. Export it again.")
        given = input_types
        if node.op_type == "Loop":  # its body takes the number of the iteration and the condition first
            given = [Type(onnx.TensorProto.INT64), Type(onnx.TensorProto.BOOL), *input_types[2:]]
        subgraphs = {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}
        return {name: self.body(subgraph, scope, given) for name, subgraph in subgraphs.items()}

    def _bare(self, node: Any, bodies: dict[str, Body]) -> Any:
        """A copy of a NodeProto without its name, inputs, outputs and bodies, and with fp32 for any 16-bit type."""
        attributes = [attribute for attribute in node.attribute if attribute.name not in bodies]
        for attribute in attributes:
            if attribute.name in TYPE_ATTRIBUTES and attribute.i in _NARROW:
                attribute.i = FLOAT
        for tensor in onnx_proto.tensors_within(attributes):
            self._load_external_data(tensor)
        return onnx.NodeProto(
            op_type=node.op_type, domain=node.domain, attribute=attributes, metadata_props=node.metadata_props
        )


def _constants_within(node: Node) -> Iterator[str]:
    for body in node.bodies.values():
        yield from body.constants
        for inner in body.nodes:
            yield from _constants_within(inner)


def _scope_of(node: Any) -> str:
    """The torch module that a NodeProto was exported from, if it says.

    torch's exporter lists the modules round a node and then its op, as in "['', 'layers.0', 'layers.0.mlp', 'linear']".
    """
    listed = next((entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"), "")
    names: list[str] = listed.split("'")[1::2]
    return names[-2] if len(names) > 1 else ""
