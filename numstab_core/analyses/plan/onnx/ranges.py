"""How large each node's values get, and so which nodes cannot leave fp32."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.plan.onnx.trials import edited
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.onnx.cast_plan import cast_plan_for, clamped_constant, peak_of
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.running.intermediates import intermediates_of
from numstab_core.backends.onnx.running.interpreter import NodeStep
from numstab_core.backends.torch.workload import Batch
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import fill_of
from numstab_core.numerics.measures import headroom_bits
from numstab_core.numerics.rounding import round_to


class Ranges:
    """Each node's largest operand, intermediate or result, in a run in fp32 with these constants moved."""

    def __init__(
        self, model: OnnxModel, batches: Sequence[Batch], format: Format, constants: Mapping[str, float]
    ) -> None:
        self._model = model
        self._format = format
        self._node_peaks: dict[Node, float] = {}  # of the operands and results that would be in the format
        self._value_peaks: dict[str, float] = {}  # of each value, as it was last computed
        graph = model.graph
        model.execute(cast_plan_for(graph, edited(graph, format.name, (), constants)), batches, self._watch)
        # A weight needs no headroom, but must fit, even in a branch that was not taken.
        for name, values in graph.weights.items():
            peak = self._peak(clamped_constant(values, constants[name]) if name in constants else values)
            if self._overflows(peak):
                for node in graph.readers.get(name, ()):
                    self._raise_peak(node, peak)

    def _watch(self, step: NodeStep) -> None:
        node, graph = step.node, self._model.graph
        for name, values in self._model.floats_of(step):
            self._value_peaks[name] = self._peak(values)
        for index in node.narrowable_outputs:
            self._raise_peak(node, self._value_peaks.get(node.outputs[index], 0.0))
        for value in intermediates_of(node, step.operands):
            self._raise_peak(node, value.peak)
        for index in node.narrowable_inputs:
            name = node.inputs[index]
            if name in graph.makers and name not in graph.weights:
                self._raise_peak(node, self._value_peaks.get(name, 0.0))
            elif name not in graph.weights:  # an input of the graph
                self._raise_peak(node, self._peak(step.operands[index]))

    def _raise_peak(self, node: Node, peak: float) -> None:
        self._node_peaks[node] = max(self._node_peaks.get(node, 0.0), peak)

    def _overflows(self, peak: float) -> bool:
        return peak > self._format.largest and bool(np.isinf(round_to(np.array([peak]), self._format)[0]))

    def _peak(self, values: NDArray[Any]) -> float:
        """The largest magnitude. A mask's fill counts only if it overflows, as no input makes it larger."""
        peak = peak_of(values)
        if peak <= self._format.largest / 2**HEADROOM_BITS:
            return peak
        finite = values[np.isfinite(values)]
        peak = peak_of(finite)
        return peak if self._overflows(peak) else peak_of(finite[~fill_of(finite)])

    def has_room(self, node: Node) -> bool:
        return self.headroom_bits([node]) >= HEADROOM_BITS

    def headroom_bits(self, narrow: Collection[Node]) -> float:
        return headroom_bits(max((self._node_peaks.get(node, 0.0) for node in narrow), default=0.0), self._format)
