"""Writes a graph with the types and casts that a `CastPlan` stands for. Inputs and outputs stay in fp32."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numstab_core.backends.onnx.cast_plan import CastPlan
from numstab_core.backends.onnx.element_types import ANY_INPUT
from numstab_core.backends.onnx.graph import Body, Graph, Node, unique
from numstab_core.backends.onnx.library import FLOAT, FLOAT16, onnx, onnxruntime
from numstab_core.backends.onnx.running.kernels import cause_of, session_options
from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.rounding import round_to

_MOST_IN_ONE_FILE = 1_900_000_000  # bytes. Protobuf stops at 2 GiB.
_SMALLEST_EXTERNAL = 1024  # bytes. Shape inference needs small constants in the graph itself.
_OLDEST_IR_VERSION = 4  # before it, weights had to be inputs too
_TYPE_SUFFIXES = {FLOAT: "fp32", FLOAT16: "fp16"}


def model_proto(graph: Graph, cast_plan: CastPlan) -> Any:
    """The graph as a ModelProto, with the plan's types and casts."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
    _GraphWriter(graph, cast_plan).write_body(model.graph, graph.main, outer_casts={})
    return model


def graphs_within(graph: Any) -> Iterator[Any]:
    """A GraphProto, and then those of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_within(attribute.g)


def save_model(model: Any, path: Path) -> None:
    """Write a ModelProto, with a large one's weights in a file beside it.

    onnx's own option for that fails if the working directory has a file of that name, as the source's folder may.
    """
    tensors = [tensor for graph in graphs_within(model.graph) for tensor in graph.initializer]
    large = [tensor for tensor in tensors if len(tensor.raw_data) >= _SMALLEST_EXTERNAL]
    data_file(path).unlink(missing_ok=True)  # of an earlier try, which onnx would add to
    if sum(len(tensor.raw_data) for tensor in large) > _MOST_IN_ONE_FILE:
        for tensor in large:
            onnx.external_data_helper.set_external_data(tensor, data_file(path).name)
    onnx.save_model(model, path, "protobuf")


def data_file(path: Path) -> Path:
    """Where the weights of the graph at `path` lie, if they are too large for it."""
    return path.with_name(f"{path.name}.data")


def file_bytes(path: Path) -> int:
    """The size of a written graph, with any weights beside it."""
    return sum(file.stat().st_size for file in (path, data_file(path)) if file.exists())


def check_is_accepted(path: Path, graph: Graph) -> None:
    """Raise NumstabError unless ONNX and onnxruntime accept the file that was written from this graph."""
    try:
        onnxruntime.InferenceSession(path, session_options(), ["CPUExecutionProvider"], enable_fallback=False)
        # The checker knows none of the fused ops that onnxruntime has put into ONNX's own domain.
        if all(node.proto.domain or onnx.defs.has(node.proto.op_type) for node in graph.nodes.values()):
            onnx.checker.check_model(path)
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise NumstabError(f"Nothing was written, since the converted graph is refused: {cause_of(error)}") from error


def count_casts(graph: Graph, cast_plan: CastPlan) -> int:
    """Count the values that are cast between fp32 and 16 bits when the graph runs."""
    narrowed = {node.inputs[position] for node, positions in cast_plan.operands.items() for position in positions}
    stored_narrow = {name for name in narrowed if name in graph.weights and cast_plan.is_stored_narrow(graph, name)}
    used_in_fp32 = set(graph.returned)
    for node in graph.nodes.values():
        used_in_fp32.update(name for name, input_type in _input_types(node, cast_plan) if input_type == FLOAT)
    widened = cast_plan.results.keys() & used_in_fp32
    return len(narrowed - stored_narrow) + len(widened)


def _input_types(node: Node, cast_plan: CastPlan) -> Iterator[tuple[str, int | None]]:
    """Yield each input's name, and the type that the node needs it in if it is a float. None stands for either."""
    narrow_positions = node.narrowable_inputs if node in cast_plan.operands else ()
    for position, name in enumerate(node.inputs):
        if node.op in ANY_INPUT:
            yield name, None
        else:
            yield name, FLOAT16 if position in narrow_positions else FLOAT


@dataclass(frozen=True)
class _Scope:
    """The main graph, or the body of an If or a Loop, while it is being written."""

    proto: Any  # the GraphProto that nodes are added to
    made_here: set[str]  # the values that its own nodes make
    casts: dict[str, str]  # the name of each value's copy in its other type, if it has one here or further out


class _GraphWriter:
    """Copies a graph into a GraphProto, with a Cast wherever a value is made in one type and used in the other."""

    def __init__(self, graph: Graph, cast_plan: CastPlan) -> None:
        self._graph = graph
        self._cast_plan = cast_plan
        self._taken_value_names = set(graph.elements)
        self._taken_node_names = set(graph.nodes)
        narrow_weights = {name for name in graph.weights if cast_plan.is_stored_narrow(graph, name)}
        self._in_fp16 = {*cast_plan.results, *narrow_weights}
        # An output that is made in fp16 gets a new name, so that its cast to fp32 can have the old one.
        self._renamed = {
            name: unique(f"{name}_fp16", self._taken_value_names) for name in sorted(self._in_fp16 & graph.returned)
        }

    def write_body(self, proto: Any, body: Body, outer_casts: dict[str, str]) -> None:
        """Fill an empty GraphProto. `outer_casts` are those that the enclosing graphs have made so far."""
        made_here = {name for node in body.nodes for name in node.outputs}
        scope = _Scope(proto, made_here, casts=dict(outer_casts))
        proto.name = body.name
        proto.input.extend(body.inputs)
        for name in body.constants:
            if name in self._graph.readers or name in self._graph.returned:
                proto.initializer.append(self._initializer(name))
        for node in body.nodes:
            self._write_node(scope, node)
        for declared in body.outputs:
            name = self._value_in_type(scope, declared.name, FLOAT)
            # Each output of an inner graph must be a value of its own, made by one of its nodes.
            is_repeated = any(output.name == name for output in proto.output)
            if body is not self._graph.main and (declared.name not in made_here or is_repeated):
                copy_name = unique(f"{name}_out", self._taken_value_names)
                self._add_unary_node(scope, "Identity", name, copy_name)
                name = copy_name
            proto.output.add(name=name, type=declared.type)

    def _initializer(self, name: str) -> Any:
        values = self._cast_plan.constants.get(name, self._graph.constants[name])
        if name in self._in_fp16:
            values = round_to(values, FORMATS["fp16"]).astype("f2")
        return onnx.numpy_helper.from_array(values, name)

    def _value_in_type(self, scope: _Scope, name: str, needed_type: int | None) -> str:
        """The name under which a value has this type. If it needs a Cast, that is added once, before its first use."""
        written_name = self._renamed.get(name, name)
        written_type = FLOAT16 if name in self._in_fp16 else FLOAT
        if name not in self._graph.floats or needed_type is None or needed_type == written_type:
            return written_name
        if name not in scope.casts:
            if name in self._renamed and name in scope.made_here:
                cast_name = name
            else:
                cast_name = unique(f"{name}_{_TYPE_SUFFIXES[needed_type]}", self._taken_value_names)
            self._add_unary_node(scope, "Cast", written_name, cast_name, to=needed_type)
            scope.casts[name] = cast_name
        return scope.casts[name]

    def _add_unary_node(self, scope: _Scope, op: str, operand: str, result: str, **attributes: int) -> None:
        node_name = unique(f"{result}_{op}", self._taken_node_names)
        scope.proto.node.append(onnx.helper.make_node(op, [operand], [result], node_name, **attributes))

    def _write_node(self, scope: _Scope, node: Node) -> None:
        """Add the casts that the node's inputs need, and then the node with any graphs inside it."""
        inputs = [
            self._value_in_type(scope, name, input_type) for name, input_type in _input_types(node, self._cast_plan)
        ]
        written = scope.proto.node.add()
        written.CopyFrom(node.proto)  # its op and plain attributes. It holds no inputs, outputs or graphs.
        written.name = node.name
        written.input.extend(inputs)
        written.output.extend(self._renamed.get(name, name) for name in node.outputs)
        for attribute in written.attribute:
            if node.op == "Cast" and attribute.name == "to" and node.outputs[0] in self._in_fp16:
                attribute.i = FLOAT16
        for name, body in node.bodies.items():
            attribute = written.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
            self.write_body(attribute.g, body, outer_casts=scope.casts)
