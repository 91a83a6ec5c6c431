"""Measures each node of a candidate's run. The reference runs beside it, step for step, so neither is kept."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.cast_plan import CastPlan, peak_of
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.running.accumulating import accumulates
from numstab_core.backends.onnx.running.interpreter import Interpreter, Machine, Step
from numstab_core.backends.onnx.running.kernels import Value, is_random
from numstab_core.backends.onnx.running.recurrent import RECURRENT
from numstab_core.backends.onnx.running.torch_names import function_of, op_type_of
from numstab_core.engine import op_names
from numstab_core.engine.op_measures import ABSORPTION_SAMPLE, absorbed_share, measure_op
from numstab_core.engine.op_records import OpKey, OpRecord
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.masks import fill_of


class NodeTracer:
    """Leaves an `OpRecord` in `records` for each float that a node gives, and for whatever rounding it takes in."""

    def __init__(self, machine: Machine, narrowing: CastPlan) -> None:
        self._machine, self._graph, self._narrowing = machine, machine.graph, narrowing
        self.records: list[OpRecord] = []
        self._makers: dict[str, OpRecord] = {}
        self._calls = Counter[Node]()

    def steps(self, walk: Interpreter, feeds: Mapping[str, Value]) -> Iterator[Step]:
        """`walk` is the candidate's, and keeps its unrounded results."""
        reference = iter(Interpreter(self._machine, feeds))
        expected = next(reference, None)
        for step in walk:
            while expected and expected.position < step.position:
                expected = next(reference, None)
            self._measure(walk, step, expected.results if expected and expected.position == step.position else None)
            yield step

    def _measure(self, walk: Interpreter, step: Step, expected: list[Value] | None) -> None:
        node, entering = step.node, self._narrowing.operands.get(step.node, {})
        self._calls[node] += 1
        exact = (
            walk.compute(node, step.operands)
            if (entering or node.op in RECURRENT or accumulates(node)) and not is_random(node)
            else step.unrounded
        )
        sources = [self._makers[name] for name in node.inputs if name in self._makers]
        cast = [step.operands[at] for at in entering if node.inputs[at] not in self._graph.weights]
        cast = [x[np.isfinite(x) & ~fill_of(x)] for x in cast]
        peak_in, is_whole = max(map(peak_of, cast), default=0.0), any(x.size and (x == x.round()).all() for x in cast)
        for place, (name, result) in enumerate(zip(node.outputs, step.results, strict=False)):
            self._makers.pop(name, None)
            if not isinstance(result, np.ndarray) or not result.size or not (name in self._graph.floats or entering):
                continue
            key, format = OpKey(node.site, self._calls[node], place + 1), self._narrowing.results.get(name, FP32)
            values, reference = _flat(result), _flat_if_alike(expected[place] if expected else None, result)
            true = values if (own := _flat_if_alike(exact[place], result)) is None else own
            function, constants = function_of(node), dict(self._constants(step, entering))
            measures = measure_op(format, values, true, reference, None)
            measures = measures._replace(own=replace(measures.own, peak=max(measures.own.peak, peak_in)))
            self._makers[name] = record = OpRecord(
                key,
                op_type_of(node, self._graph),
                result.shape,
                format,
                *measures,
                counterpart=None if reference is None else key,
                rounded_operands=tuple(at in entering for at in range(len(node.inputs))),
                inputs=sources,
                constants=tuple(constants.values()),
                from_integers=is_whole or (node.op == "Cast" and step.operands[0].dtype.kind in "iu"),
                absorbed=_absorbed(step, values, true, result.shape) if function in op_names.SUMS else 0.0,
                constant_names=tuple(constants),
                function_name=function,
            )
            self.records.append(record)

    def _constants(self, step: Step, entering: Mapping[int, Format]) -> Iterator[tuple[str, float]]:
        """Each single number that is rounded here, and the farthest value of any larger constant that overflows."""
        for place, format in entering.items():
            if (name := step.node.inputs[place]) in self._graph.weights and (values := step.operands[place]).size:
                finite = values[np.isfinite(values)] if not np.isfinite(values).all() else values
                farthest = float(max(finite.max(initial=0), finite.min(initial=0), key=abs))
                if values.size == 1 or abs(farthest) > format.largest:
                    yield name, farthest


def _flat(values: NDArray[Any]) -> NDArray[np.float32]:
    return values.astype(np.float32, copy=False).ravel()


def _flat_if_alike(values: Value, like: NDArray[Any]) -> NDArray[np.float32] | None:
    return _flat(values) if isinstance(values, np.ndarray) and values.shape == like.shape else None


def _absorbed(step: Step, values: NDArray[Any], true: NDArray[Any], shape: tuple[int, ...]) -> float:
    terms = (_flat(term)[:ABSORPTION_SAMPLE] for term in step.operands if term.shape == shape)
    return absorbed_share(values[:ABSORPTION_SAMPLE], true[:ABSORPTION_SAMPLE], terms)
