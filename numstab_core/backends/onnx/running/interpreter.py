"""Runs a graph one node at a time, branches and loops included. A value is dropped once nothing needs it."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.cast_plan import MOVES, CastPlan
from numstab_core.backends.onnx.graph import Body, Graph, Node
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.quantised.rounding import RoundedLayer
from numstab_core.backends.onnx.running.accumulating import accumulates, added_in_turn
from numstab_core.backends.onnx.running.kernels import Kernels, NodeError, Value, is_random
from numstab_core.backends.onnx.running.recurrent import RECURRENT, stepwise
from numstab_core.base.phrases import duration_text
from numstab_core.files.limits import GRAPH_SECONDS
from numstab_core.numerics.formats import Format
from numstab_core.numerics.rounding import round_to

MOST_ITERATIONS = 100_000  # of all the loops of one run
_MOST_CACHED = 2_000_000_000  # bytes of weights, for which a rounded copy is kept between runs
# Rounding can make a loop endless, and finding the cause takes many runs. So a candidate's loops may go on only for
# this many times the reference's iterations, and a few more.
_ITERATIONS_FACTOR = 4
_SPARE_ITERATIONS = 1000

StepPosition = tuple[float, ...]  # in a run. Those of two runs of one graph sort alike, whichever branches they take.


@dataclass(slots=True)
class NodeStep:
    """One execution of a node. Whoever gets it may put other values into `results`, and the run goes on with those."""

    node: Node
    position: StepPosition
    operands: list[Value]  # before any was rounded on its way in
    results: list[Value]
    unrounded: list[Value]  # the results before they were rounded, if the Interpreter keeps those


Watch = Callable[[NodeStep], None]  # sees each node once it has run
Steps = Generator[NodeStep, None, list[Value]]


@dataclass(frozen=True)
class RunState:
    """A run as it stands before one of the main graph's nodes. Any number of runs can go on from there."""

    index: int  # of that node
    values: Mapping[str, Value]
    random_nodes: int  # that have run


def seconds_allowed(graph: Graph) -> float:
    """The limit for one run of the graph."""
    return GRAPH_SECONDS * (1 + graph.bytes / 1e9)


class GraphRuntime:
    """What all runs of one graph share: its kernels, its rounded weights, and what earlier runs have shown."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels = Kernels(graph)
        self.longest = 0  # of the reference's runs so far, in iterations
        self.entered: set[Body] = set()  # by any run
        self._cached_bytes = 0
        self._rounded: dict[Hashable, NDArray[Any]] = {}

    def rounded_weight(self, name: str, format: Format) -> NDArray[Any]:
        """A constant rounded to a format."""
        return self._cached((name, format), lambda: round_to(self.graph.weights[name], format))

    def quantised_weight(self, layer: RoundedLayer) -> NDArray[Any]:
        formats = layer.formats
        return self._cached((layer.layer, formats.weights, formats.rounded_in), layer.weight)

    def _cached(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """The copies that were made last are kept, up to two of each weight."""
        if key in self._rounded:
            return self._rounded[key]
        values = self._rounded[key] = make()
        self._cached_bytes += values.nbytes
        while self._cached_bytes > min(2 * self.graph.bytes, _MOST_CACHED):
            self._cached_bytes -= self._rounded.pop(next(iter(self._rounded))).nbytes
        return values


class Interpreter:
    """One run of a graph. Iterating over it gives its steps and then leaves `outputs`, or raises NodeError.

    Every run of an ONNX model goes through it. `cast_plan` says where values are rounded, and without one this is the
    reference. With `keeps`, each step also has its results as they were before rounding, for a tracer. With
    `start`, it runs only the rest of the graph.
    """

    def __init__(
        self,
        machine: GraphRuntime,
        feeds: Mapping[str, Value],
        cast_plan: CastPlan | None = None,
        keeps: bool = False,
        start: RunState | None = None,
    ) -> None:
        self.outputs: dict[str, Value] = {}
        self._machine = machine
        self._feeds = feeds
        self._plan = cast_plan or CastPlan()
        self._is_reference = cast_plan is None
        self._keeps_unrounded = keeps
        self._constants = ChainMap(dict(self._plan.constants), machine.graph.constants)  # type: ignore[arg-type]
        self._start = start
        self._random_nodes = start.random_nodes if start else 0
        self._seconds_allowed = seconds_allowed(machine.graph)
        self._seconds_left = self._seconds_allowed
        self._iterations = 0
        self._most_iterations = MOST_ITERATIONS
        if not self._is_reference:
            self._most_iterations = min(MOST_ITERATIONS, _ITERATIONS_FACTOR * machine.longest + _SPARE_ITERATIONS)

    def __iter__(self) -> Iterator[NodeStep]:
        main = self._machine.graph.main
        values = yield from self._main_up_to(len(main.nodes))
        self.outputs = {value.name: values[value.name] for value in main.outputs}
        if self._is_reference:
            self._machine.longest = max(self._machine.longest, self._iterations)

    def state_before(self, index: int) -> RunState:
        """Runs the main graph up to its node with this index."""
        steps = self._main_up_to(index)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                return RunState(index, end.value, self._random_nodes)

    def _main_up_to(self, index: int) -> Generator[NodeStep, None, dict[str, Value]]:
        main = self._machine.graph.main
        if self._start:
            values = dict(self._start.values)
        else:
            values = self._first_values(main, [self._feeds.get(value.name) for value in main.inputs], self._constants)
        yield from self._nodes(main, range(self._start.index if self._start else 0, index), values, ())
        return values

    def compute(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        """A node's results in fp32, within the run's time limit. The nth random node of any run draws alike."""
        self._random_nodes += is_random(node)
        start = time.perf_counter()
        try:
            return self._machine.kernels.compute(node, operands, self._seconds_left, seed=self._random_nodes)
        except TimeoutError:
            limit = duration_text(self._seconds_allowed)
            raise NodeError(node, f"takes longer than {limit}, the limit for one run of this graph") from None
        finally:
            self._seconds_left -= time.perf_counter() - start

    def _body(self, body: Body, inputs: Sequence[Value], outer: Mapping[str, Value], start: StepPosition) -> Steps:
        """Runs a body's nodes, and returns its outputs. `outer` has the values that are in sight from outside it."""
        values = self._first_values(body, inputs, outer)
        yield from self._nodes(body, range(len(body.nodes)), values, start)
        return [values[value.name] for value in body.outputs]

    def _first_values(self, body: Body, inputs: Sequence[Value], outer: Mapping[str, Value]) -> dict[str, Value]:
        self._machine.entered.add(body)
        values = {name: outer[name] for name in body.captured}
        values |= {name: self._constants[name] for name in body.constants}
        values |= zip((value.name for value in body.inputs), inputs, strict=False)
        return values

    def _nodes(self, body: Body, indices: range, values: dict[str, Value], start: StepPosition) -> Iterator[NodeStep]:
        """Runs some of a body's nodes, and keeps `values` up to date."""
        for index in indices:
            node = body.nodes[index]
            operands = [values[name] if name else None for name in node.inputs]
            position = (*start, index)
            if node.bodies:
                results = yield from self._control_flow(node, operands, values, position)
                after_its_bodies = (*position, math.inf)
                step = NodeStep(node, after_its_bodies, operands, results, unrounded=list(results))
            else:
                step = self._step(node, operands, position)
            yield step
            values.update(zip(node.outputs, step.results, strict=False))
            values[""] = None  # an output that was left out
            for name in body.last_uses[index]:
                del values[name]

    def _step(self, node: Node, operands: list[Value], position: StepPosition) -> NodeStep:
        """Runs a node that has no bodies, with its operands and results rounded as the plan says."""
        layer = self._plan.layers.get(node)
        if layer is None and node not in self._plan.operands:
            results = self.compute(node, operands)
            return NodeStep(node, position, operands, results, unrounded=list(results))

        rounded = self._rounded_operands(node, operands, self._plan.operands.get(node, {}))
        if layer and layer.formats.weights:
            rounded[layer.layer.weight_position] = self._machine.quantised_weight(layer)
        if layer and not layer.layer.is_lookup:
            rounded[0] = layer.inputs(rounded[0])
        node_format = self._plan.format_of(node)
        if node_format and node.op in RECURRENT:
            results = stepwise(node, rounded, node_format, self.compute)
        else:
            results = self.compute(node, rounded)  # which also refuses bad operands
            if node_format and accumulates(node):
                results = [added_in_turn(node, rounded, node_format)]
        unrounded = list(results)
        if layer:
            results[0] = layer.result(results[0])
        if node.op not in MOVES:
            for index, name in enumerate(node.outputs):
                format = self._plan.results.get(name)
                if format and results[index] is not None:
                    results[index] = self._plan.rounded(
                        name, results[index], format, in_place=not self._keeps_unrounded
                    )
        return NodeStep(node, position, operands, results, unrounded)

    def _rounded_operands(self, node: Node, operands: list[Value], formats: Mapping[int, Format]) -> list[Value]:
        rounded = list(operands)
        for index, format in formats.items():
            name = node.inputs[index]
            if name in self._machine.graph.weights and name not in self._plan.constants:
                rounded[index] = self._machine.rounded_weight(name, format)
            elif name in self._plan.constants:
                rounded[index] = round_to(operands[index], format)
            else:
                rounded[index] = self._plan.rounded(name, operands[index], format)
        return rounded

    def _control_flow(
        self, node: Node, operands: list[Value], values: Mapping[str, Value], start: StepPosition
    ) -> Steps:
        """Runs an If, a Loop or a Scan, and returns its results."""
        try:
            if node.op == "If":
                condition = bool(operands[0])
                branch = node.bodies["then_branch" if condition else "else_branch"]
                return (yield from self._body(branch, (), values, (*start, condition)))
            if node.op == "Loop":
                return (yield from self._loop(node, operands, values, start))
            return (yield from self._scan(node, operands, values, start))
        except (ValueError, LookupError, TypeError, MemoryError) as error:
            raise NodeError(node, f"fails: {error}") from error

    def _iteration(self, node: Node, inputs: list[Value], values: Mapping[str, Value], start: StepPosition) -> Steps:
        self._iterations += 1
        if self._iterations > self._most_iterations:
            raise NodeError(node, f"has not ended after {self._most_iterations:,} iterations, the limit for one run")
        return (yield from self._body(node.bodies["body"], inputs, values, start))

    def _loop(self, node: Node, operands: list[Value], values: Mapping[str, Value], start: StepPosition) -> Steps:
        trips, condition, *carried = operands
        ignores_condition = condition is None
        if ignores_condition:
            condition = np.array(True)
        iteration = 0
        rows = []
        while (trips is None or iteration < trips.item()) and (ignores_condition or condition):
            inputs = [np.array(iteration, np.int64), condition, *carried]
            condition, *results = yield from self._iteration(node, inputs, values, (*start, iteration))
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
            iteration += 1
        return [*carried, *self._stacked(node, rows, 1 + len(carried))]

    def _scan(self, node: Node, operands: list[Value], values: Mapping[str, Value], start: StepPosition) -> Steps:
        settings = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.proto.attribute}

        def with_axis_and_order(side: str, arrays: Sequence[Value]) -> Iterator[tuple[Value, int, slice]]:
            axes = settings.get(f"scan_{side}_axes", [0] * len(arrays))
            directions = settings.get(f"scan_{side}_directions", [0] * len(arrays))
            orders = [slice(None, None, -1 if is_reversed else 1) for is_reversed in directions]
            return zip(arrays, axes, orders, strict=True)

        states = operands[: -settings["num_scan_inputs"]]
        scanned = with_axis_and_order("input", operands[len(states) :])
        sequences = [np.moveaxis(array, axis, 0)[order] for array, axis, order in scanned]
        rows = []
        for iteration, slices in enumerate(zip(*sequences, strict=True)):
            results = yield from self._iteration(node, [*states, *map(np.array, slices)], values, (*start, iteration))
            states = results[: len(states)]
            rows.append(results[len(states) :])
        stacked = with_axis_and_order("output", self._stacked(node, rows, len(states)))
        return [*states, *(np.moveaxis(array[order], 0, axis).copy() for array, axis, order in stacked)]

    def _stacked(self, node: Node, rows: list[list[Value]], first: int) -> list[Value]:
        """Stacks what each iteration added to a loop's outputs. Those are its body's outputs from number `first` on."""
        if rows:
            return [np.stack(column) for column in zip(*rows, strict=True)]
        empty = []
        for value in node.bodies["body"].outputs[first:]:
            shape = [0, *(axis.dim_value for axis in value.type.tensor_type.shape.dim)]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(self._machine.graph.elements[value.name])
            empty.append(np.zeros(shape, dtype))
        return empty
