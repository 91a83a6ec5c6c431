"""How large each node's values get, and so which nodes cannot leave fp32."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.plan.onnx.trials import edited
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.onnx.cast_plan import moved, peak_of
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.onnx_model import OnnxRunner
from numstab_core.backends.onnx.running.interpreter import Step
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import fill_of
from numstab_core.numerics.measures import headroom_bits
from numstab_core.numerics.rounding import round_to


class Ranges:
    """From a run of all the runner's batches in fp32, with these constants moved."""

    def __init__(self, runner: OnnxRunner, format: Format, constants: Mapping[str, float]) -> None:
        graph, self._format = runner.graph, format
        self._peaks: dict[Node, float] = {}  # of the operands and results that would be in the format
        made: dict[str, float] = {}

        def watch(step: Step) -> None:
            node = step.node
            made.update((name, self._peak(values)) for name, values in runner.floats_of(step))
            peaks = [made.get(node.outputs[place], 0.0) for place in node.narrowable_outputs]
            for place in node.narrowable_inputs:
                if (name := node.inputs[place]) not in graph.weights:
                    peaks.append(made.get(name, 0.0) if name in graph.makers else self._peak(step.operands[place]))
            self._peaks[node] = max([self._peaks.get(node, 0.0), *peaks])

        runner.outputs_under(edited(graph, format.name, (), constants), watch)
        for name, values in graph.weights.items():  # which need no headroom, also in a branch that was not taken
            peak = self._peak(moved(values, constants[name]) if name in constants else values)
            for node in graph.readers.get(name, ()) if self._overflows(peak) else ():
                self._peaks[node] = max(self._peaks.get(node, 0.0), peak)

    def _overflows(self, peak: float) -> bool:
        return peak > self._format.largest and bool(np.isinf(round_to(np.array([peak]), self._format)[0]))

    def _peak(self, values: NDArray[Any]) -> float:
        """A mask's fill counts only if it overflows, as other inputs will not make it larger."""
        if (peak := peak_of(values)) <= self._format.largest / 2**HEADROOM_BITS:
            return peak
        finite = values[np.isfinite(values)]
        peak = peak_of(finite)
        return peak if self._overflows(peak) else peak_of(finite[~fill_of(finite)])

    def has_room(self, node: Node) -> bool:
        return self.headroom_bits([node]) >= HEADROOM_BITS

    def headroom_bits(self, narrow: Collection[Node]) -> float:
        return headroom_bits(max((self._peaks.get(node, 0.0) for node in narrow), default=0.0), self._format)
