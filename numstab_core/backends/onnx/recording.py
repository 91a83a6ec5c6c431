"""A graph's recorded run in fp32, and the traces and experiments that are measured against it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.experiments import Experiments
from numstab_core.backends.onnx.running.interpreter import Interpreter, NodeStep
from numstab_core.backends.onnx.running.kernels import NodeError
from numstab_core.backends.onnx.running.node_tracer import NodeTracer
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Execution, Outputs
from numstab_core.engine.ops.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.results.outputs.origins import NonFiniteOrigin
from numstab_core.results.sites import Site

if TYPE_CHECKING:
    from numstab_core.backends.onnx.onnx_model import OnnxModel


@dataclass(frozen=True)
class OnnxRecording:
    """The engine's `Recording` for a graph. It keeps only the outputs, since a tracer runs the fp32 graph alongside."""

    model: "OnnxModel"
    batches: Sequence[Batch]
    outputs: Outputs
    why_no_gradients = "a graph has none"

    def first_non_finite(self) -> NonFiniteOrigin | None:
        spoilt: list[Site] = []

        def watch(step: NodeStep) -> None:
            if not spoilt and any(not values.max() < math.inf for _, values in self.model.floats_of(step)):
                spoilt.append(step.node.site)

        for _ in self.model.run(self.batches, watch):
            if spoilt:
                return NonFiniteOrigin(spoilt[0])
        return None

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        model = self.model
        casts = cast_plan_for(model.graph, precision)
        tracer = NodeTracer(model.machine, casts)
        steps_done = count()

        def report(step: NodeStep) -> None:
            progress(min(next(steps_done) / (len(self.batches) * len(model.graph.nodes)), 1), step.node.name)

        def traced_output(batch: Batch) -> dict[str, Any]:
            feeds = model.feeds_of(batch)
            interpreter = Interpreter(model.machine, feeds, casts, keeps=True)
            return model.output_of(interpreter, tracer.steps(interpreter, feeds), report)

        try:
            execution = Execution([traced_output(batch) for batch in self.batches])
        except NodeError as error:
            execution = Execution([], error.raised)
        return replace(execution, ops=tracer.records, unmeasured=model.unmeasured(casts))

    @cached_property
    def _experiments(self) -> Experiments:
        return Experiments(self.model, self.batches)

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        graph = self.model.graph
        nodes = [graph.nodes[op.site.module] for op in ops]
        casts = cast_plan_for(graph, precision).only(nodes)
        largest = precision.narrow.largest

        def clip_results(step: NodeStep) -> None:
            for name, values in self.model.floats_of(step):
                if name in casts.results:
                    values.clip(-largest, largest, out=values)

        return self._experiments.run(casts, nodes, clip_results if clip else None)
