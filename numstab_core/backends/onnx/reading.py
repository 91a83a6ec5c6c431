"""From an .onnx file to a `Graph`. onnxruntime is never given the file, so it opens nothing that the file names."""

import copy
import heapq
import importlib
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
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
from numstab_core.base.damaged import DamagedError, blaming
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers import onnx_model
from numstab_core.files.readers.dispatch import check_is_no_impostor
from numstab_core.files.storage.mapped import Region
from numstab_core.numerics.formats import FORMATS, FP32

Scope = MutableMapping[str, str]  # the file's name for each value in sight, and ours

_NARROW = {FLOAT16: FORMATS["fp16"], BFLOAT16: FORMATS["bf16"]}
_CONTROL_FLOW = ("If", "Loop", "Scan")
_OLDEST_OPSET = 7  # onnxruntime's
_MOST_FOLDED = 16  # elements of a constant whose cast is a constant too, so that a finding can name its value


def read_graph(path: Path, label: str) -> Graph:
    """Raises NumstabError if the file is damaged, names a file outside its folder, or has an op that is unknown."""
    with blaming(label):
        check_is_no_impostor(file := Region.whole(path))
        model = onnx_model.parsed(file.whole_content(limits.WHOLE_FILE_BYTES))
        if model.functions:
            model = _inlined(model)
        reader = _Reader(file, label, model)
        main = reader.body(model.graph, ChainMap())
    model.ClearField("graph")
    shell = onnx.ModelProto.FromString(model.SerializeToString())  # the original would keep the weights' memory
    floats = frozenset(name for name, found in reader.types.items() if is_float(found))
    typed = {name: _NARROW[reader.types[name].element] for name in floats if reader.types[name].element in _NARROW}
    elements = {name: FLOAT if found.element in _NARROW else found.element for name, found in reader.types.items()}
    return Graph(label, shell, main, reader.constants, floats, elements, typed)


def with_finite_constants(graph: Graph) -> Graph | None:
    """With fp32's largest value for each infinity among the 16-bit constants, which an earlier cast may have made."""
    stored = ((name, values) for name, values in graph.weights.items() if name in graph.typed)
    finite = {name: np.asarray(x.clip(-FP32.largest, FP32.largest)) for name, x in stored if np.isinf(x).any()}
    return replace(graph, constants={**graph.constants, **finite}) if finite else None


def _inlined(model: Any) -> Any:
    try:
        return importlib.import_module("onnx.inliner").inline_local_functions(model, convert_version=True)
    except Exception as error:
        raise DamagedError("its functions cannot be expanded") from error


def _subgraphs(node: Any) -> Iterator[Any]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _needs(node: Any) -> set[str]:
    inner = (name for graph in _subgraphs(node) for each in graph.node for name in _needs(each) - set(each.output))
    own = {name for graph in _subgraphs(node) for each in graph.node for name in each.output}
    returned = (each.name for graph in _subgraphs(node) for each in graph.output)
    return {*node.input, *({*inner, *returned} - own)} - {""}


def _in_order(nodes: Sequence[Any]) -> Iterator[Any]:
    """As near to the file's order as runs. Converters often put their casts at the end."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    waiting = [{makers[name] for name in _needs(node) if name in makers} - {place} for place, node in enumerate(nodes)]
    readers: list[list[int]] = [[] for _ in nodes]
    for place, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(place)
    ready = [place for place, sources in enumerate(waiting) if not sources]
    while ready:
        yield nodes[done := heapq.heappop(ready)]
        for place in readers[done]:
            waiting[place].remove(done)
            if not waiting[place]:
                heapq.heappush(ready, place)
    if any(waiting):
        raise DamagedError("its nodes form a cycle")


class _Reader:
    def __init__(self, file: Region, label: str, model: Any) -> None:
        self._file, self._label = file, label
        self._versions = {each.domain.removesuffix("ai.onnx"): each.version for each in model.opset_import}
        if (version := self._versions.get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
            raise NumstabError(f"{label} uses opset {version}, and onnxruntime runs none before {_OLDEST_OPSET}.")
        self.constants: dict[str, NDArray[Any]] = {}
        self.types: dict[str, Type] = {}  # as the file has them
        self._values, self._nodes = set[str](), set[str]()

    def body(self, graph: Any, outer: "ChainMap[str, str]", given: Sequence[Type | None] = ()) -> Body:
        """`given` has the types of its inputs, for those that declare none."""
        if graph.sparse_initializer:
            raise NumstabError(f"{self._label} has sparse weights, which numstab cannot run.")
        scope, earlier = outer.new_child(), set(self.constants)
        if not outer:  # whatever its bodies call theirs, the model's outputs keep their names
            self._values.update(each.name for each in graph.output)
            scope.update({each.name: each.name for each in graph.output})
        for tensor in graph.initializer:
            self._add_constant(self._define(tensor.name, scope), self._array(tensor))
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [each for each in graph.input if each.name not in stored]
        for place, each in enumerate(inputs):
            name = self._define(each.name, scope)
            if found := declared_type(each.type) or next(iter(given[place:]), None):
                self.types[name] = found
        declared = {each.name: declared_type(each.type) for each in (*graph.value_info, *graph.output)}
        nodes = tuple(filter(None, (self._node(node, scope, declared) for node in _in_order(graph.node))))
        inner = {name for node in nodes for name in _constants_within(node)}
        own = tuple(name for name in self.constants if name not in earlier and name not in inner)
        sides = (tuple(self._widened(each, scope) for each in side) for side in (inputs, graph.output))
        return Body(graph.name or "graph", next(sides), next(sides), own, nodes)

    def _define(self, name: str, scope: "ChainMap[str, str]") -> str:
        if name and name not in scope.maps[0]:
            scope[name] = unique(name, self._values)
        return name and scope[name]

    def _find(self, name: str, scope: Scope) -> str:
        if name and scope.get(name) not in self.types:
            raise DamagedError(f"nothing gives the value {name}")
        return name and scope[name]

    def _widened(self, declared: Any, scope: Scope) -> Any:
        info = onnx.ValueInfoProto(name=self._find(declared.name, scope), type=declared.type)
        holder = info.type
        while (kind := holder.WhichOneof("value")) in ("sequence_type", "optional_type"):
            holder = getattr(holder, kind).elem_type
        if holder.tensor_type.elem_type in _NARROW:
            holder.tensor_type.elem_type = FLOAT
        return info

    def _array(self, tensor: Any) -> NDArray[Any]:
        if tensor.data_location:
            self._take_in(tensor := copy.copy(tensor))  # the model would hold on to the bytes
        values: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
        return values

    def _take_in(self, tensor: Any) -> None:
        if (region := onnx_model.external_region(self._file, tensor)) is not None:
            tensor.raw_data = region.read()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def _add_constant(self, name: str, values: NDArray[Any]) -> None:
        self.types[name] = Type(element := onnx.helper.np_dtype_to_tensor_dtype(values.dtype))
        self.constants[name] = values.astype(np.float32) if element in _NARROW else values

    def _constant_of(self, node: Any, inputs: tuple[str, ...]) -> NDArray[Any] | None:
        if node.op_type == "Constant":
            (attribute,) = node.attribute
            if attribute.name == "sparse_value":
                raise NumstabError(f"{self._label} has sparse weights, which numstab cannot run.")
            kind = np.float32 if "float" in attribute.name else np.int64 if "int" in attribute.name else object
            value = onnx.helper.get_attribute_value(attribute)
            return self._array(value) if attribute.name == "value" else np.array(value, kind)
        values = self.constants.get(inputs[0]) if node.op_type in ("Cast", "CastLike") else None
        if values is None or values.size > _MOST_FOLDED or values.dtype.kind not in "fi":
            return None
        target = self.types[inputs[1]].element if inputs[1:] else onnx.helper.get_node_attr_value(node, "to")
        with np.errstate(over="ignore"):
            return values.astype(np.float32) if target == FLOAT else None

    def _node(self, node: Any, scope: "ChainMap[str, str]", declared: dict[str, Type | None]) -> Node | None:
        """None for one that only holds a constant."""
        node.domain = node.domain.removesuffix("ai.onnx")
        op, inputs = node.op_type, tuple(self._find(name, scope) for name in node.input)
        if not node.domain and (values := self._constant_of(node, inputs)) is not None:
            self._add_constant(self._define(node.output[0], scope), values)
            return None
        name = unique(node.name or f"{op}_{next(filter(None, node.output), '')}", self._nodes)
        if not is_known(node, self._versions):
            raise NumstabError(
                f"{self._label} cannot be run: onnxruntime has no op {'.'.join(filter(None, (node.domain, op)))}, "
                f"which the node {name} needs. numstab loads no library of custom ops."
            )
        if op == "ConstantOfShape" and self._versions.get("", 0) >= 9:
            inputs = self._as_expand(node, inputs)
        types = [self.types.get(each) for each in inputs]
        if op in _CONTROL_FLOW and not node.domain:
            bodies = self._bodies(node, scope, types)
            returned = [self.types[each.name] for each in next(iter(bodies.values())).outputs]
            typing = Typing(returned[op == "Loop" :], (), ())
        else:
            bodies, typing = {}, typing_of(node, self._versions, types, [declared.get(each) for each in node.output])
        outputs = tuple(self._define(each, scope) for each in node.output)
        self.types.update(pair for pair in zip(outputs, typing.outputs, strict=False) if pair[0])
        narrowable = typing.narrowable_inputs, tuple(place for place in typing.narrowable_outputs if outputs[place])
        return Node(name, op, self._bare(node, bodies), inputs, outputs, *narrowable, bodies, _scope_of(node))

    def _as_expand(self, node: Any, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """A float to fill with is a constant like any other, which can overflow and be clamped."""
        value = self._array(node.attribute[0].t) if node.attribute else np.zeros(1, np.float32)
        if not is_float(Type(onnx.helper.np_dtype_to_tensor_dtype(value.dtype))):
            return inputs
        self._add_constant(name := unique(f"{node.output[0]}_value", self._values), value.reshape(()))
        node.op_type = "Expand"
        node.ClearField("attribute")
        return name, *inputs

    def _bodies(self, node: Any, scope: "ChainMap[str, str]", types: list[Type | None]) -> dict[str, Body]:
        if node.op_type == "Scan" and self._versions.get("", 0) < 9:
            raise NumstabError(f"{self._label} has a Scan of opset 8, which numstab cannot run. Export it again.")
        counters = [Type(onnx.TensorProto.INT64), Type(onnx.TensorProto.BOOL)]
        given = [*counters, *types[2:]] if node.op_type == "Loop" else types
        return {each.name: self.body(each.g, scope, given) for each in node.attribute if each.HasField("g")}

    def _bare(self, node: Any, bodies: dict[str, Body]) -> Any:
        attributes = [each for each in node.attribute if each.name not in bodies]
        for each in attributes:
            if each.name in TYPE_ATTRIBUTES and each.i in _NARROW:
                each.i = FLOAT
        for tensor in onnx_model.tensors_within(attributes):
            self._take_in(tensor)
        kept = {"op_type": node.op_type, "domain": node.domain, "metadata_props": node.metadata_props}
        return onnx.NodeProto(attribute=attributes, **kept)


def _constants_within(node: Node) -> Iterator[str]:
    for body in node.bodies.values():
        yield from body.constants
        for inner in body.nodes:
            yield from _constants_within(inner)


def _scope_of(node: Any) -> str:
    """torch's exporter lists the modules round each node, as in "['', 'layers.0', 'layers.0.mlp', 'linear']"."""
    listed = next((each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), "")
    return next(iter(listed.split("'")[1::2][-2:-1]), "")
