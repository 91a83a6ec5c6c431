"""Runs a graph one node at a time, branches and loops included. A value is dropped once nothing needs it."""

import math
import time
from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.cast_plan import MOVES, CastPlan
from numstab_core.backends.onnx.graph import Body, Graph, Node
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.running.accumulating import accumulates, added_in_turn
from numstab_core.backends.onnx.running.kernels import Kernels, NodeError, Value, is_random
from numstab_core.backends.onnx.running.recurrent import RECURRENT, stepwise
from numstab_core.base.phrases import duration_text
from numstab_core.numerics.formats import Format
from numstab_core.numerics.rounding import round_to

MOST_SECONDS = 120.0  # for the nodes of one run, and as long again for each gigabyte of weights
MOST_ITERATIONS = 100_000  # of all the loops of one run
_MOST_CACHED = 2_000_000_000  # bytes of weights, for which a rounded copy is kept between runs

Position = tuple[float, ...]  # in a run. Those of two runs of one graph sort alike, whichever branches they take.


@dataclass(slots=True)
class Step:
    """One execution of a node. Whoever gets it may put other values into `results`, and the run goes on with those."""

    node: Node
    position: Position
    operands: list[Value]  # before any was rounded on its way in
    results: list[Value]
    unrounded: list[Value]  # the results before they were rounded, if the walk keeps those


Steps = Generator[Step, None, list[Value]]


class Machine:
    """What all runs of one graph share."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.kernels = graph, Kernels(graph)
        self.longest = 0  # of the reference's runs so far, in iterations
        self.entered: set[Body] = set()  # by any run
        self._rounded: dict[str, NDArray[Any]] = {}
        self._format: Format | None = None

    def rounded_weight(self, name: str, format: Format) -> NDArray[Any]:
        if format is not self._format:
            self._rounded, self._format = {}, format
        if (values := self._rounded.get(name)) is None:
            values = round_to(self.graph.weights[name], format)
            if self.graph.bytes <= _MOST_CACHED:
                self._rounded[name] = values
        return values


class Interpreter:
    """One run. Iterating over it gives its steps and then leaves `outputs`, or raises NodeError."""

    def __init__(
        self, machine: Machine, feeds: Mapping[str, Value], narrowing: CastPlan | None = None, keeps: bool = False
    ) -> None:
        self._machine, self._feeds, self._narrowing, self._keeps = machine, feeds, narrowing or CastPlan(), keeps
        self._constants = ChainMap(dict(self._narrowing.constants), machine.graph.constants)  # type: ignore[arg-type]
        self._seconds = self._allowed = MOST_SECONDS * (1 + machine.graph.bytes / 1e9)
        # Rounding can make a loop endless, and finding the cause takes many runs.
        self._most = min(MOST_ITERATIONS, 1000 + 4 * machine.longest) if narrowing else MOST_ITERATIONS
        self._iterations, self._draws, self._is_reference = 0, count(1), narrowing is None
        self.outputs: dict[str, Value] = {}

    def __iter__(self) -> Iterator[Step]:
        main = self._machine.graph.main
        found = yield from self._body(main, [self._feeds.get(each.name) for each in main.inputs], self._constants, ())
        self.outputs = dict(zip((each.name for each in main.outputs), found, strict=True))
        if self._is_reference:
            self._machine.longest = max(self._machine.longest, self._iterations)

    def compute(self, node: Node, operands: Sequence[Value]) -> list[Value]:
        """The nth random node of any run draws the same numbers."""
        start = time.perf_counter()
        try:
            return self._machine.kernels.compute(node, operands, self._seconds, is_random(node) and next(self._draws))
        except TimeoutError:
            raise NodeError(
                node, f"takes longer than {duration_text(self._allowed)}, the limit for one run of this graph"
            ) from None
        finally:
            self._seconds -= time.perf_counter() - start

    def _body(self, body: Body, inputs: Sequence[Value], outer: Mapping[str, Value], start: Position) -> Steps:
        self._machine.entered.add(body)
        values = {name: outer[name] for name in body.captured} | {
            name: self._constants[name] for name in body.constants
        }
        values |= zip((each.name for each in body.inputs), inputs, strict=False)
        values[""] = None
        for place, (node, spent) in enumerate(zip(body.nodes, body.last_uses, strict=True)):
            operands = [values[name] for name in node.inputs]
            if node.bodies:
                results = yield from self._control(node, operands, values, (*start, place))
                step = Step(node, (*start, place, math.inf), operands, results, list(results))
            else:
                step = self._step(node, operands, (*start, place))
            yield step
            values.update(zip(node.outputs, step.results, strict=False))
            for name in spent:
                del values[name]
            values[""] = None
        return [values[each.name] for each in body.outputs]

    def _step(self, node: Node, operands: list[Value], position: Position) -> Step:
        if (entering := self._narrowing.operands.get(node)) is None:
            results = self.compute(node, operands)
            return Step(node, position, operands, results, list(results))
        rounded = list(operands)
        for place, format in entering.items():
            is_stored = (name := node.inputs[place]) in self._machine.graph.weights
            if is_stored and name not in self._narrowing.constants:
                rounded[place] = self._machine.rounded_weight(name, format)
            else:
                rounded[place] = round_to(operands[place], format)
        made_in = next(filter(None, map(self._narrowing.results.get, node.outputs)), None)
        if made_in and node.op in RECURRENT:
            results = stepwise(node, rounded, made_in, self.compute)
        else:
            results = self.compute(node, rounded)  # which also refuses bad operands
            if made_in and accumulates(node):
                results = [added_in_turn(node, rounded, made_in)]
        step = Step(node, position, operands, results, list(results))
        for place, name in enumerate(() if node.op in MOVES else node.outputs):
            if (held_in := self._narrowing.results.get(name)) and results[place] is not None:
                results[place] = round_to(results[place], held_in, in_place=not self._keeps)
        return step

    def _control(self, node: Node, operands: list[Value], values: MutableMapping[str, Value], start: Position) -> Steps:
        try:
            if node.op == "If":
                branch = "then_branch" if (taken := bool(operands[0])) else "else_branch"
                return (yield from self._body(node.bodies[branch], (), values, (*start, taken)))
            return (yield from (self._loop if node.op == "Loop" else self._scan)(node, operands, values, start))
        except (ValueError, LookupError, TypeError, MemoryError) as error:
            raise NodeError(node, f"fails: {error}") from error

    def _iteration(self, node: Node, inputs: list[Value], values: Mapping[str, Value], start: Position) -> Steps:
        self._iterations += 1
        if self._iterations > self._most:
            raise NodeError(node, f"has not ended after {self._most:,} iterations, the limit for one run")
        return (yield from self._body(node.bodies["body"], inputs, values, start))

    def _loop(self, node: Node, operands: list[Value], values: Mapping[str, Value], start: Position) -> Steps:
        trips, condition, *carried = operands
        is_counted, done, rows = condition is None, 0, []
        condition = np.array(True) if is_counted else condition
        while (trips is None or done < trips.item()) and (is_counted or condition):
            inputs = [np.array(done, np.int64), condition, *carried]
            condition, *results = yield from self._iteration(node, inputs, values, (*start, done))
            carried, done = results[: len(carried)], done + 1
            rows.append(results[len(carried) :])
        return [*carried, *self._stacked(node, rows, len(carried))]

    def _scan(self, node: Node, operands: list[Value], values: Mapping[str, Value], start: Position) -> Steps:
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.proto.attribute}

        def along(side: str, arrays: Sequence[Value]) -> Iterator[tuple[Value, int, slice]]:
            axes, directions = (settings.get(f"scan_{side}_{key}", [0] * len(arrays)) for key in ("axes", "directions"))
            return zip(arrays, axes, (slice(None, None, -1 if back else 1) for back in directions), strict=True)

        states, rows = operands[: -settings["num_scan_inputs"]], []
        sequences = [np.moveaxis(x, axis, 0)[order] for x, axis, order in along("input", operands[len(states) :])]
        for done, slices in enumerate(zip(*sequences, strict=True)):
            results = yield from self._iteration(node, [*states, *map(np.array, slices)], values, (*start, done))
            states = results[: len(states)]
            rows.append(results[len(states) :])
        stacked = along("output", self._stacked(node, rows, len(states)))
        return [*states, *(np.moveaxis(x[order], 0, axis).copy() for x, axis, order in stacked)]

    def _stacked(self, node: Node, rows: list[list[Value]], carried: int) -> list[Value]:
        if rows:
            return [np.stack(column) for column in zip(*rows, strict=True)]
        declared = node.bodies["body"].outputs[carried + (node.op == "Loop") :]
        shapes = ([0, *(axis.dim_value for axis in each.type.tensor_type.shape.dim)] for each in declared)
        types = (onnx.helper.tensor_dtype_to_np_dtype(self._machine.graph.elements[each.name]) for each in declared)
        return list(map(np.zeros, shapes, types))
