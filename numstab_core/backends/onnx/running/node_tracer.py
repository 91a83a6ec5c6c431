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
from numstab_core.backends.onnx.running.intermediates import intermediates_of
from numstab_core.backends.onnx.running.interpreter import GraphRuntime, Interpreter, NodeStep
from numstab_core.backends.onnx.running.kernels import Value, is_random
from numstab_core.backends.onnx.running.recurrent import RECURRENT
from numstab_core.backends.onnx.running.torch_names import function_of, op_type_of
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_measures import ABSORPTION_SAMPLE, absorbed_share, measure_op
from numstab_core.engine.ops.op_records import OpKey, OpRecord
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.masks import fill_of


class NodeTracer:
    """Leaves an `OpRecord` in `records` for each float that a node gives, and for whatever rounding it takes in.

    It is to a graph what OpTracer is to a torch model. The ONNX back end makes one for each trace.
    """

    def __init__(self, machine: GraphRuntime, cast_plan: CastPlan) -> None:
        self.records: list[OpRecord] = []
        self._machine = machine
        self._graph = machine.graph
        self._plan = cast_plan
        self._makers: dict[str, OpRecord] = {}  # the latest record for each value
        self._calls = Counter[Node]()

    def steps(self, candidate: Interpreter, feeds: Mapping[str, Value]) -> Iterator[NodeStep]:
        """Hands on the candidate's steps, measuring each. The candidate must keep its unrounded results."""
        reference = iter(Interpreter(self._machine, feeds))
        reference_step = next(reference, None)
        for step in candidate:
            while reference_step and reference_step.position < step.position:
                reference_step = next(reference, None)
            expected = reference_step.results if reference_step and reference_step.position == step.position else None
            self._measure(candidate, step, expected)
            yield step

    def _measure(self, candidate: Interpreter, step: NodeStep, expected: list[Value] | None) -> None:
        """Adds the records of one step. `expected` are the reference's results, if it took that step too."""
        node = step.node
        self._calls[node] += 1
        operand_formats = self._plan.operands.get(node, {})
        layer = self._plan.layers.get(node)
        exact = step.unrounded
        if (operand_formats or layer or node.op in RECURRENT or accumulates(node)) and not is_random(node):
            exact = candidate.compute(node, step.operands)
        sources = [self._makers[name] for name in node.inputs if name in self._makers]
        cast_values = self._cast_activations(step, operand_formats)
        cast_peak = max(map(peak_of, cast_values), default=0.0)
        casts_whole_numbers = any(values.size and (values == values.round()).all() for values in cast_values)

        intermediates = intermediates_of(node, step.operands) if self._plan.may_overflow(node) else ()
        for index, (name, result) in enumerate(zip(node.outputs, step.results, strict=False)):
            self._makers.pop(name, None)
            if not isinstance(result, np.ndarray) or not result.size:
                continue
            if name not in self._graph.floats and not operand_formats:
                continue
            key = OpKey(node.site, call=self._calls[node], occurrence=index + 1)
            format = self._plan.results.get(name, FP32)
            values = _flat(result)
            reference = _flat_if_alike(expected[index] if expected else None, result)
            true = _flat_if_alike(exact[index], result)
            if true is None:
                true = values
            function = function_of(node)
            constants = dict(self._constants(step, operand_formats))
            measures = measure_op(format, values, true, reference, gradient=None)
            record = OpRecord(
                key=key,
                op_type=op_type_of(node, self._graph),
                shape=result.shape,
                format=format,
                values=measures.values,
                accumulated=measures.accumulated,
                own=replace(measures.own, peak=max(measures.own.peak, cast_peak)),
                sensitive=measures.sensitive,
                counterpart=None if reference is None else key,
                rounded_operands=tuple(
                    bool(layer) or position in operand_formats for position in range(len(node.inputs))
                ),
                inputs=sources,
                constants=tuple(constants.values()),
                from_integers=casts_whole_numbers or (node.op == "Cast" and step.operands[0].dtype.kind in "iu"),
                absorbed=_absorbed(step, values, true, result.shape) if function in op_names.SUMS else 0.0,
                intermediates=intermediates if index == 0 else (),
                layer=layer.record(step.operands[0]) if layer else None,
                constant_names=tuple(constants),
                function_name=function,
            )
            self._makers[name] = record
            self.records.append(record)

    def _cast_activations(self, step: NodeStep, operand_formats: Mapping[int, Format]) -> list[NDArray[Any]]:
        """The ordinary values, so no mask's fill, of each operand that is rounded here and is no constant."""
        names = step.node.inputs
        operands = [step.operands[index] for index in operand_formats if names[index] not in self._graph.weights]
        return [values[np.isfinite(values) & ~fill_of(values)] for values in operands]

    def _constants(self, step: NodeStep, operand_formats: Mapping[int, Format]) -> Iterator[tuple[str, float]]:
        """Each single number that is rounded here, and the farthest value of any larger constant that overflows."""
        for index, format in operand_formats.items():
            name = step.node.inputs[index]
            values = step.operands[index]
            if name not in self._graph.weights or not values.size:
                continue
            finite = values if np.isfinite(values).all() else values[np.isfinite(values)]
            farthest = float(max(finite.max(initial=0), finite.min(initial=0), key=abs))
            if values.size == 1 or abs(farthest) > format.largest:
                yield name, farthest


def _flat(values: NDArray[Any]) -> NDArray[np.float32]:
    return values.astype(np.float32, copy=False).ravel()


def _flat_if_alike(values: Value, like: NDArray[Any]) -> NDArray[np.float32] | None:
    return _flat(values) if isinstance(values, np.ndarray) and values.shape == like.shape else None


def _absorbed(step: NodeStep, values: NDArray[Any], true: NDArray[Any], shape: tuple[int, ...]) -> float:
    terms = (_flat(term)[:ABSORPTION_SAMPLE] for term in step.operands if term.shape == shape)
    return absorbed_share(values[:ABSORPTION_SAMPLE], true[:ABSORPTION_SAMPLE], terms)
