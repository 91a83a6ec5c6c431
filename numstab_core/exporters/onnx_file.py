"""Writes a graph with the types and casts that a `CastPlan` stands for. Inputs and outputs stay in fp32."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for
from numstab_core.backends.onnx.element_types import ANY_INPUT
from numstab_core.backends.onnx.graph import Body, Graph, Node, unique
from numstab_core.backends.onnx.library import FLOAT, FLOAT16, onnx, onnxruntime
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.backends.onnx.running.kernels import cause_of, session_options
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import Precision
from numstab_core.exporters.exporter import WrittenModel
from numstab_core.files.writers.carrying import Notes
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.rounding import round_to
from numstab_core.results.vocabulary import Recipe

WRITABLE = ("fp16", "fp32")  # onnxruntime loads few ops in bf16, and ONNX has no bf16 Conv before opset 22
_MOST_IN_ONE_FILE = 1_900_000_000  # protobuf stops at 2 GiB
_SMALLEST_EXTERNAL = 1024  # bytes. Shape inference needs small constants in the graph itself.
_SUFFIXES = {FLOAT: "fp32", FLOAT16: "fp16"}


class OnnxExporter:
    """The `RunnableExporter` for a graph."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model

    def write(self, formats: Precision, destination: Path, progress: Progress) -> Notes:
        progress(0, f"Writing {destination.name}")
        write_graph(self._model.graph, cast_plan_for(self._model.graph, formats), destination)
        return {}

    def open(self, precision: Precision, destination: Path) -> Executable:
        """The file in its own types. Its ranges are traced on the original, which has the values before rounding."""
        written = OnnxModel(read_graph(destination, destination.name))
        written.also_scored = self._model.also_scored
        as_typed = written.under(replace(precision, recipe=Recipe.LOAD))
        return WrittenModel(as_typed.run, precision, self._model)


def write_graph(graph: Graph, cast_plan: CastPlan, path: Path) -> None:
    """A large one has its weights in a file beside it. Raises NumstabError unless ONNX and onnxruntime accept it."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs too
    _Writer(graph, cast_plan).fill(model.graph, graph.main, {})
    if cast_plan.stored_bytes(graph) > _MOST_IN_ONE_FILE:
        _store_externally(model.graph, f"{path.name}.data")
    onnx.save_model(model, path, "protobuf")
    try:
        onnxruntime.InferenceSession(path, session_options(), ["CPUExecutionProvider"], enable_fallback=False)
        # The checker knows none of the fused ops that onnxruntime has put into ONNX's own domain.
        if all(node.proto.domain or onnx.defs.has(node.proto.op_type) for node in graph.nodes.values()):
            onnx.checker.check_model(path)
    except Exception as error:
        raise NumstabError(f"Nothing was written, since the converted graph is refused: {cause_of(error)}") from error


def _store_externally(graph: Any, location: str) -> None:
    """Mark the weights of a GraphProto, and of those inside it, to be saved in the file `location`.

    onnx's own option for this fails if the working directory has a file of that name, as the source's folder may.
    """
    for tensor in graph.initializer:
        if len(tensor.raw_data) >= _SMALLEST_EXTERNAL:
            onnx.external_data_helper.set_external_data(tensor, location)
    for node in graph.node:
        for attribute in node.attribute:
            _store_externally(attribute.g, location)


def casts_in(graph: Graph, cast_plan: CastPlan) -> int:
    """How many values cross between the two formats."""
    entering = {node.inputs[place] for node, places in cast_plan.operands.items() for place in places}
    stored = {name for name in entering if name in graph.weights and cast_plan.is_stored_narrow(graph, name)}
    wide_uses = (name for node in graph.nodes.values() for name, wanted in _wanted(node, cast_plan) if wanted == FLOAT)
    return len(entering - stored) + len(cast_plan.results.keys() & {*wide_uses, *graph.returned})


def _wanted(node: Node, cast_plan: CastPlan) -> Iterator[tuple[str, int | None]]:
    """Each operand with the type in which the node takes it if it is a float, or None for either."""
    narrow = node.narrowable_inputs if node in cast_plan.operands else ()
    for place, name in enumerate(node.inputs):
        yield name, None if node.op in ANY_INPUT else FLOAT16 if place in narrow else FLOAT


class _Writer:
    def __init__(self, graph: Graph, cast_plan: CastPlan) -> None:
        self._graph, self._cast_plan = graph, cast_plan
        self._values, self._nodes = set(graph.elements), set(graph.nodes)
        self._narrow = {
            *cast_plan.results,
            *(name for name in graph.weights if cast_plan.is_stored_narrow(graph, name)),
        }
        # An output keeps its name, for its cast.
        self._renamed = {name: unique(f"{name}_fp16", self._values) for name in sorted(self._narrow & graph.returned)}

    def fill(self, target: Any, body: Body, outer_casts: dict[str, str]) -> None:
        casts, target.name = dict(outer_casts), body.name  # the name of each value in its other type
        target.input.extend(body.inputs)
        for name in body.constants:
            if name in self._graph.readers or name in self._graph.returned:
                target.initializer.append(self._constant(name))
        made = {name for node in body.nodes for name in node.outputs}
        for node in body.nodes:
            inputs = [self._as(wanted, name, target, casts, made) for name, wanted in _wanted(node, self._cast_plan)]
            self._add_node(target, node, inputs, casts)
        for declared in body.outputs:
            name = self._as(FLOAT, declared.name, target, casts, made)
            if body is not self._graph.main and (declared.name not in made or name in (o.name for o in target.output)):
                name = self._add(target, "Identity", name, unique(f"{name}_out", self._values))
            target.output.add(name=name, type=declared.type)

    def _constant(self, name: str) -> Any:
        values = self._cast_plan.constants.get(name, self._graph.constants[name])
        if name in self._narrow:
            values = round_to(values, FORMATS["fp16"]).astype("f2")
        return onnx.numpy_helper.from_array(values, name)

    def _as(self, wanted: int | None, name: str, target: Any, casts: dict[str, str], made: set[str]) -> str:
        """Each value is cast once, before its first use in the other type."""
        own = self._renamed.get(name, name)
        if name not in self._graph.floats or wanted in (None, FLOAT16 if name in self._narrow else FLOAT):
            return own
        assert wanted
        if name not in casts:
            other = name if own != name and name in made else unique(f"{name}_{_SUFFIXES[wanted]}", self._values)
            casts[name] = self._add(target, "Cast", own, other, to=wanted)
        return casts[name]

    def _add(self, target: Any, op: str, source: str, result: str, **attributes: int) -> str:
        name = unique(f"{result}_{op}", self._nodes)
        target.node.append(onnx.helper.make_node(op, [source], [result], name, **attributes))
        return result

    def _add_node(self, target: Any, node: Node, inputs: list[str], casts: dict[str, str]) -> None:
        written = target.node.add()
        written.CopyFrom(node.proto)
        written.name = node.name
        written.input.extend(inputs)
        written.output.extend(self._renamed.get(name, name) for name in node.outputs)
        for attribute in written.attribute:
            if node.op == "Cast" and attribute.name == "to" and node.outputs[0] in self._narrow:
                attribute.i = FLOAT16
        for name, body in node.bodies.items():
            self.fill(written.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, body, casts)
