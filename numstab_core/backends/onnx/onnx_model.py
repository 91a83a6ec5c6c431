"""The `Runner` for ONNX graphs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from typing import Any, Self

import numpy as np
import torch

from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for, peak_of
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.running.interpreter import Interpreter, Machine, Step
from numstab_core.backends.onnx.running.kernels import NodeError, Value
from numstab_core.backends.onnx.running.latent import unreached
from numstab_core.backends.onnx.running.node_tracer import NodeTracer
from numstab_core.backends.onnx.running.torch_names import work_of
from numstab_core.backends.onnx.scores_behind_indices import behind_other_outputs
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Cost, Execution, Probe, Raised, Reference
from numstab_core.engine.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32
from numstab_core.results.origins import NonFiniteOrigin
from numstab_core.results.run import Skipped
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Recipe

Watch = Callable[[Step], None]


class OnnxRunner:
    """Its batches and outputs are torch's tensors by the graph's names, since those are what a task reads."""

    reference_format, device_name = FP32, "cpu"

    def __init__(self, graph: Graph, batches: Sequence[Batch] = ()) -> None:
        self.graph, self.batches, self.machine = graph, batches, Machine(graph)
        self.also_scored = behind_other_outputs(graph)

    def with_batches(self, batches: Sequence[Batch]) -> Self:
        other = copy(self)
        other.batches = batches
        return other

    def numbered_classes(self) -> dict[str, str]:
        return {}

    def place(self, precision: Precision) -> str:
        nodes = [node for node in self.graph.nodes.values() if not self.graph.floats.isdisjoint(node.outputs)]
        results = cast_plan_for(self.graph, precision).results
        narrow = sum(any(name in results for name in node.outputs) for node in nodes)
        how = "as the file has them" if precision.recipe == Recipe.LOAD else "which sum in fp32 as on a GPU"
        share = f"{narrow:,} of its {counted(len(nodes), 'floating-point node')}"
        return f"on onnxruntime, with {share} in {precision.format}, {how}"

    def feeds_of(self, batch: Batch) -> dict[str, Value]:
        def fed(name: str, value: Any) -> Value:
            if isinstance(value, list):
                return [fed(name, each) for each in value]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(self.graph.elements[name])
            return np.asarray(as_array(value) if isinstance(value, torch.Tensor) else value, dtype, order="C")

        return {name: fed(name, value) for name, value in batch.kwargs.items()}

    def output_of(
        self, walk: Interpreter, steps: Iterable[Step] | None = None, watch: Watch | None = None
    ) -> dict[str, Any]:
        """Runs it to its end, which may raise NodeError. `steps` are its own, as something else hands them on."""
        behind: dict[str, Value] = {}
        for step in walk if steps is None else steps:
            if watch:
                watch(step)
            if self.also_scored:
                behind |= (
                    pair for pair in zip(step.node.outputs, step.results, strict=False) if pair[0] in self.also_scored
                )
        return {name: _as_tensors(value) for name, value in (walk.outputs | behind).items()}

    def run_reference(self, watch: Watch | None = None) -> Iterator[Execution]:
        for number, batch in enumerate(self.batches, 1):
            try:
                yield Execution([self.output_of(Interpreter(self.machine, self.feeds_of(batch)), watch=watch)])
            except NodeError as error:
                which = f"input {number:,} of these {len(self.batches):,}" if self.batches[1:] else "this input"
                raise NumstabError(f"{self.graph.label} cannot be run on {which}: {error}.") from error

    def record_reference(self, probe: Probe) -> Reference:
        return Reference([run.outputs[0] for run in self.run_reference()], False, self._first_non_finite)

    def _first_non_finite(self) -> NonFiniteOrigin | None:
        spoilt: list[Site] = []

        def watch(step: Step) -> None:
            if not spoilt and any(np.isnan(top := x.max()) or top == math.inf for _, x in self.floats_of(step)):
                spoilt.append(step.node.site)

        return next((NonFiniteOrigin(spoilt[0]) for _ in self.run_reference(watch) if spoilt), None)

    def floats_of(self, step: Step) -> Iterator[tuple[str, Any]]:
        pairs = zip(step.node.outputs, step.results, strict=False)
        return ((name, x) for name, x in pairs if name in self.graph.floats and x is not None and x.size)

    def _execute(self, narrowing: CastPlan, batches: Sequence[Batch], watch: Watch | None = None) -> Execution:
        try:
            walks = (Interpreter(self.machine, self.feeds_of(batch), narrowing) for batch in batches)
            return Execution([self.output_of(walk, watch=watch) for walk in walks])
        except NodeError as error:
            return Execution([], _raised(error))

    def run(self, precision: Precision) -> Iterator[Execution]:
        narrowing = cast_plan_for(self.graph, precision)
        stored, peaks, work = narrowing.stored_bytes(self.graph), dict[Site, float](), Counter[bool]()

        def watch(step: Step) -> None:
            work[step.node in narrowing.operands] += work_of(step)
            for name, values in self.floats_of(step):
                if name in narrowing.results and (peak := peak_of(values)) > peaks.get(step.node.site, 0.0):
                    peaks[step.node.site] = peak

        for batch in self.batches:
            peaks, work = {}, Counter()
            execution = self._execute(narrowing, [batch], watch)
            yield replace(execution, peaks=peaks, cost=Cost(stored, work.total(), work[False]))

    def outputs_under(self, precision: Precision, watch: Watch | None = None) -> Execution:
        """All batches, and nothing else. It is the quickest run."""
        return self._execute(cast_plan_for(self.graph, precision), self.batches, watch)

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        narrowing, total = cast_plan_for(self.graph, precision), len(self.batches) * len(self.graph.nodes)
        tracer, done = NodeTracer(self.machine, narrowing), count()

        def report(step: Step) -> None:
            progress(min(next(done) / total, 1), step.node.name)

        def output(batch: Batch) -> dict[str, Any]:
            walk = Interpreter(self.machine, feeds := self.feeds_of(batch), narrowing, keeps=True)
            return self.output_of(walk, tracer.steps(walk, feeds), report)

        try:
            execution = Execution(list(map(output, self.batches)))
        except NodeError as error:
            execution = Execution([], _raised(error))
        return replace(execution, ops=tracer.records, unmeasured=self.unmeasured(narrowing))

    def unmeasured(self, narrowing: CastPlan) -> tuple[Skipped, ...]:
        closed = (
            node for node in self.graph.nodes.values() if any(each.HasField("g") for each in node.proto.attribute)
        )
        reasons = dict.fromkeys(closed, "the graph inside it ran as it is")
        reasons |= dict.fromkeys(unreached(self.machine, narrowing), "no input entered its branch or loop")
        return tuple(Skipped(str(node.site), reason, unread=1) for node, reason in reasons.items())

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        chosen = cast_plan_for(self.graph, precision).only(self.graph.nodes[op.site.module] for op in ops)
        largest = precision.narrow.largest

        def clipping(step: Step) -> None:
            for name, values in self.floats_of(step):
                if name in chosen.results:
                    values.clip(-largest, largest, out=values)

        return self._execute(chosen, self.batches, clipping if clip else None)


def _raised(error: NodeError) -> Raised:
    return Raised(error.node.site, error.text, follows_rounding=True)


def _as_tensors(value: Value) -> Any:
    """A copy, since the value may be an input or a constant. Text and maps are left out."""
    if isinstance(value, list):
        return list(map(_as_tensors, value))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return None
    are_levels = value.dtype.kind in "iu" and value.itemsize <= 2  # of pixels or sound, and no indices
    return torch.tensor(value.astype(np.float32) if are_levels else value)
