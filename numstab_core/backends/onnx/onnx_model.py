"""An ONNX graph as the engine runs it: in fp32, and with some of its nodes rounded."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from numstab_core.backends.backend import AdaptInputs, BackendModel
from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for, peak_of
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.quantised.calibration import RangeWatcher
from numstab_core.backends.onnx.quantised.layers import layers_of, outside_layers
from numstab_core.backends.onnx.recording import OnnxRecording
from numstab_core.backends.onnx.running.intermediates import intermediates_of
from numstab_core.backends.onnx.running.interpreter import GraphRuntime, Interpreter, NodeStep, Watch
from numstab_core.backends.onnx.running.kernels import NodeError, Value
from numstab_core.backends.onnx.running.latent import unmeasured_nodes
from numstab_core.backends.onnx.running.torch_names import flops_of, function_of
from numstab_core.backends.onnx.scores_behind_indices import scores_behind_integer_outputs
from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.weights.own_types import redrawn
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Cost, Execution, Probe
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import IN_FP32, Precision, expand_recipe
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32, MODEL_FORMATS, TF32
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Recipe


class OnnxModel(BackendModel):
    """An ONNX graph in fp32. Its batches and outputs are torch's tensors by name, since those are what a task reads."""

    is_graph = True

    def __init__(self, graph: Graph, adapt_inputs: AdaptInputs = lambda batch: batch) -> None:
        self.graph = graph
        self.machine = GraphRuntime(graph)
        self.adapt_inputs = adapt_inputs
        self.also_scored = scores_behind_integer_outputs(graph)  # they count as outputs, as an ArgMax's scores do

    def prepared(self, options: RunOptions, batches: Sequence[Batch], progress: Progress) -> Self:
        if options.device.type != "cpu" or options.reference is not FP32 or options.whole_copies:
            raise NumstabError("An ONNX graph is run on the CPU, against fp32, and without gradients.")
        if not any(node.narrowable for node in self.graph.nodes.values()):
            raise NumstabError(
                f"{self.graph.label} has no fp32 node that could run in 16 bits, so there is nothing to test."
            )
        progress(0, f"Running {self.graph.label} in fp32")
        return self

    def precision_for(self, asked: Precision) -> Precision:
        """A graph that computes in the format already is run as it is typed. Any other is cast."""
        if asked.format not in MODEL_FORMATS:
            return asked
        if asked.recipe == Recipe.AUTOCAST:
            raise NumstabError("An ONNX graph has no autocast. `numstab plan` finds the nodes to keep in fp32.")
        if self.graph.own_format is asked.narrow:
            return replace(asked, recipe=Recipe.LOAD, model=replace(asked.model, weights=None))
        return replace(asked, recipe=Recipe.CAST)

    def own_precision(self) -> Precision:
        format = self.graph.own_format or next(iter(self.graph.typed.values()), FP32)
        return expand_recipe(Recipe.LOAD, format.name) if format.name in MODEL_FORMATS else IN_FP32

    def calibrate(self, batches: Sequence[Batch], schemes: Sequence[Scheme]) -> tuple[list[Layer], Calibration]:
        if any(scheme.kv_cache for scheme in schemes):
            raise NumstabError("A KV cache is rounded in a torch model only. Trace the one that this graph came from.")
        layers = layers_of(self.graph)
        watcher = RangeWatcher(self.graph, layers)
        for _ in self.run(batches, watcher):
            pass
        calibration = watcher.calibration
        if outside := outside_layers(self.graph):
            share, node = outside
            reason = f"numstab cannot round the weights of such nodes, which are {share:.0%} of the bytes, and other "
            reason += "tools may. Give their file to `numstab diff`"
            calibration = replace(calibration, left_out=(Skipped(str(node.site), reason, unread=1),))
        return [layer.layer for layer in layers.values()], calibration

    def describe_run(self, precision: Precision) -> str:
        if precision.narrow is TF32:
            return "on onnxruntime, with the factors of matmuls and convolutions rounded to TF32"
        if precision.narrow is FP32:
            return "on onnxruntime"
        nodes = [node for node in self.graph.nodes.values() if not self.graph.floats.isdisjoint(node.outputs)]
        narrow_values = cast_plan_for(self.graph, precision).results
        narrow_nodes = sum(any(name in narrow_values for name in node.outputs) for node in nodes)
        how = "as the file has them" if precision.recipe == Recipe.LOAD else "which sum in fp32 as on a GPU"
        share = f"{narrow_nodes:,} of its {counted(len(nodes), 'floating-point node')}"
        return f"on onnxruntime, with {share} in {precision.format}, {how}"

    def bytes_under(self, precision: Precision) -> int:
        as_written = self.own_precision() if precision.narrow is FP32 else precision
        if as_written.narrow is FP32:
            return self.graph.bytes
        return cast_plan_for(self.graph, as_written).stored_bytes(self.graph)

    def under(self, precision: Precision) -> "OnnxCandidate":
        return OnnxCandidate(self, precision, cast_plan_for(self.graph, precision))

    def with_lost_bits_redrawn(self) -> "OnnxModel":
        """Single numbers stay, since they are often a node's settings."""
        graph = self.graph
        generator = torch.Generator().manual_seed(0)
        weights = {
            name: as_array(redrawn(torch.tensor(values), dtype_of(graph.typed[name]), generator))
            for name, values in graph.weights.items()
            if name in graph.typed and values.size > 1
        }
        return OnnxModel(replace(graph, constants={**graph.constants, **weights}), self.adapt_inputs)

    def run(self, batches: Sequence[Batch], watch: Watch | None = None) -> Iterator[Execution]:
        def run_one(batch: Batch) -> Execution:
            return Execution([self.output_of(self.interpreter(batch), watch=watch)])

        for number, batch in enumerate(batches, 1):
            try:
                yield run_one(batch) if watch else self._once(batch, self.adapt_inputs, partial(run_one, batch))
            except NodeError as error:
                which = f"input {number:,} of these {len(batches):,}" if len(batches) > 1 else "this input"
                raise NumstabError(f"{self.graph.label} cannot be run on {which}: {error}.") from error

    def record(self, batches: Sequence[Batch], probe: Probe) -> OnnxRecording:
        return OnnxRecording(self, batches, [execution.outputs[0] for execution in self.run(batches)])

    def interpreter(self, batch: Batch, casts: CastPlan | None = None) -> Interpreter:
        """An interpreter that is ready to run the batch, node by node."""
        return Interpreter(self.machine, self.feeds_of(batch), casts)

    def feeds_of(self, batch: Batch) -> dict[str, Value]:
        """The batch as NumPy arrays of the types that the graph declares."""

        def as_feed(name: str, value: Any) -> Value:
            if isinstance(value, list):
                return [as_feed(name, item) for item in value]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(self.graph.elements[name])
            return np.asarray(as_array(value) if isinstance(value, torch.Tensor) else value, dtype, order="C")

        return {name: as_feed(name, value) for name, value in self.adapt_inputs(batch).kwargs.items()}

    def output_of(
        self, interpreter: Interpreter, steps: Iterable[NodeStep] | None = None, watch: Watch | None = None
    ) -> dict[str, Any]:
        """Run an interpreter to its end, which may raise NodeError. `steps` are its own, as a tracer hands them on."""
        scores: dict[str, Value] = {}
        for step in interpreter if steps is None else steps:
            if watch:
                watch(step)
            if self.also_scored:
                results = zip(step.node.outputs, step.results, strict=False)
                scores |= {name: value for name, value in results if name in self.also_scored}
        return {name: as_tensors(value) for name, value in (interpreter.outputs | scores).items()}

    def execute(self, casts: CastPlan, batches: Sequence[Batch], watch: Watch | None = None) -> Execution:
        """Run all the batches with these casts, and measure nothing. It is the quickest run."""
        try:
            return Execution([self.output_of(self.interpreter(batch, casts), watch=watch) for batch in batches])
        except NodeError as error:
            return Execution([], error.raised)

    def floats_of(self, step: NodeStep) -> Iterator[tuple[str, Any]]:
        """The floating-point results of a node that has run, by name."""
        for name, values in zip(step.node.outputs, step.results, strict=False):
            if name in self.graph.floats and values is not None and values.size:
                yield name, values

    def unmeasured(self, casts: CastPlan) -> tuple[Skipped, ...]:
        """The nodes that hold a graph which cannot be looked into, and the narrow ones that no run has cleared."""
        opaque = (
            node
            for node in self.graph.nodes.values()
            if any(attribute.HasField("g") for attribute in node.proto.attribute)
        )
        reasons = dict.fromkeys(opaque, "the graph inside it ran as it is")
        reasons |= unmeasured_nodes(self.machine, casts)
        return tuple(Skipped(str(node.site), reason, unread=1) for node, reason in reasons.items())


@dataclass(frozen=True)
class OnnxCandidate:
    """An ONNX graph with some of its values rounded."""

    traceable: OnnxModel
    precision: Precision
    casts: CastPlan

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        stored_bytes = self.casts.stored_bytes(self.traceable.graph)
        for batch in batches:
            yield self._run_batch(batch, stored_bytes)

    def _run_batch(self, batch: Batch, stored_bytes: int) -> Execution:
        peaks: dict[Site, float] = {}
        work = Counter[bool]()  # by whether it is done in the narrow format

        def watch(step: NodeStep) -> None:
            work[step.node in self.casts.operands] += flops_of(step)
            for name, values in self.traceable.floats_of(step):
                if name in self.casts.results:
                    peaks[step.node.site] = max(peaks.get(step.node.site, 0.0), peak_of(values))
                elif function_of(step.node) in op_names.OVERFLOWING and values.max() == math.inf:
                    peaks[step.node.site] = math.inf
            if self.casts.may_overflow(step.node):
                for value in intermediates_of(step.node, step.operands):
                    site = step.node.site._replace(op=value.name)
                    peak = value.peak if value.peak <= self.precision.narrow.largest else math.inf
                    peaks[site] = max(peaks.get(site, 0.0), peak)

        execution = self.traceable.execute(self.casts, [batch], watch)
        return replace(execution, peaks=peaks, cost=Cost(bytes=stored_bytes, work=work.total(), wide_work=work[False]))


def as_tensors(value: Value) -> Any:
    """A copy, since the value may be an input or a constant. Text and maps are left out."""
    if isinstance(value, list):
        return list(map(as_tensors, value))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return None
    are_levels = value.dtype.kind in "iu" and value.itemsize <= 2  # of pixels or sound, and no indices
    return torch.tensor(value.astype(np.float32) if are_levels else value)
