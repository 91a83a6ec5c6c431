"""A torch module's recorded run at full precision, and the traces and experiments that are measured against it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from numstab_core.backends.torch.failures import at_full_precision, execute, raised_in
from numstab_core.backends.torch.interception.backward import gradient_records, gradients_of
from numstab_core.backends.torch.interception.experiments import RoundOnly
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.interception.nan_tracing import NanTracer
from numstab_core.backends.torch.interception.op_tracer import OpTracer
from numstab_core.backends.torch.interception.recorded.block_calls import NotRepeatableError, around_blocks
from numstab_core.backends.torch.interception.recorded.reference import KEPT_BYTES, Keeping, RecordedReference
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.weights.infinities import infinite_tensors
from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.backends.torch.workload import Batch, Workload, copied, fresh, infer
from numstab_core.base.errors import one_line
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Execution, Objective, Probe, Raised
from numstab_core.engine.ops.op_records import GradientKey, GradientRecord, OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.results.outputs.origins import Cause, NonFiniteOrigin

if TYPE_CHECKING:
    from numstab_core.backends.torch.torch_model import TorchModel


class TorchRecording:
    """The engine's `BackwardRecording` for torch. Making one runs the batches forwards and backwards."""

    def __init__(self, model: "TorchModel", batches: Sequence[Batch], probe: Probe, keeping: Keeping) -> None:
        self._model = model
        self._batches = batches
        self._device = model.device
        self.why_no_gradients = ""
        try:
            self.reference = self._record(probe, keeping)
        except RuntimeError as error:  # autograd's, as when the model calls .numpy(). Any other comes again below.
            self.why_no_gradients = f"differentiating the model raises {one_line(error).rstrip('.')}"
        if self.why_no_gradients:
            self.reference = self._record(None, keeping)
        elif not self.reference.differentiable:
            self.why_no_gradients = "the model's output has no gradient"
        self.outputs = self.reference.outputs

    def _record(self, probe: Probe | None, keeping: Keeping) -> RecordedReference:
        """Keep all blocks' values in memory only if the blocks cannot be run again when their values are needed."""
        try:
            return RecordedReference(self._workload(), self._device, probe, KEPT_BYTES, keeping)
        except NotRepeatableError:
            pass
        return RecordedReference(self._workload(), self._device, probe, math.inf, keeping)

    def _workload(self) -> Workload:
        return self._model.workload(self._batches)

    def first_non_finite(self) -> NonFiniteOrigin | None:
        origins = []
        for batch in self._batches:
            finder = NanTracer()
            outputs = infer(fresh(self._model.workload([batch])), self._device, finder)
            origin = finder.origin_of(outputs)
            if origin:
                origins.append(origin)
        return min(origins, key=lambda origin: origin.cause is Cause.FILLED, default=None)

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        candidate = self._model.under(precision)
        workload = Workload(candidate.build_module(), candidate.batches_for(self._batches))
        arithmetic = self._model.arithmetic_of(precision)
        tracer = OpTracer(
            arithmetic, self._device, workload, self._workload(), self.reference, self._model.wide_dtype, progress
        )
        execution = execute(workload, self._device, tracer)
        original, stored_in = self._model.module, self._model.stored_in
        return replace(
            execution,
            weight_use=tracer.usage.result(),
            ops=tracer.records,
            unmeasured=tuple(tracer.unmeasured.values()),
            infinite_tensors=infinite_tensors(workload.model, precision, original, stored_in, tracer.autocast_storages),
        )

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        workload = fresh(self._workload())
        rounding = RoundOnly(self._model.arithmetic_of(precision), self._device, ops, clip)
        with around_blocks(workload.model, rounding.skipping(self.reference.blocks, self._device)):
            return execute(workload, self._device, rounding)

    def trace_backward(self, precision: Precision, objective: Objective) -> list[GradientRecord] | Raised:
        full_precision = self._model.workload_in_memory(self._batches)
        with at_full_precision("The backward pass fails"):
            expected = gradients_of(full_precision, self._device, objective, Interceptor())
        candidate = self._model.under(precision)
        module = candidate.build_module(full_precision)
        if precision.keeps_own_types:  # gradients need weights that are in memory
            module = copied(module, in_memory)
        workload = Workload(module, candidate.batches_for(self._batches))
        interceptor = UnderPrecision(self._model.arithmetic_of(precision), self._device)
        try:
            return list(gradient_records(expected, gradients_of(workload, self._device, objective, interceptor)))
        except Exception as error:  # the model's own, which becomes a finding
            return raised_in(error, interceptor)

    def breaks_gradient(
        self, precision: Precision, objective: Objective, key: GradientKey, ops: Sequence[OpRecord]
    ) -> bool:
        workload = self._model.workload_in_memory(self._batches)
        rounding = RoundOnly(self._model.arithmetic_of(precision), self._device, ops)
        gradients = gradients_of(workload, self._device, objective, rounding)
        return key in gradients and not bool(gradients[key].isfinite().all())
