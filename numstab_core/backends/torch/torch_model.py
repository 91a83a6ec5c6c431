"""The `Runner` for torch modules."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

import torch
from torch import nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.interception.backward import gradient_records, gradients_of
from numstab_core.backends.torch.interception.block_calls import NotRepeatableError, around_blocks
from numstab_core.backends.torch.interception.experiments import RoundOnly
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.interception.keeping import ValueKeeper
from numstab_core.backends.torch.interception.nan_tracing import OriginFinder
from numstab_core.backends.torch.interception.op_tracer import OpTracer
from numstab_core.backends.torch.interception.reference import KEPT_BYTES, Keeping, RecordedReference
from numstab_core.backends.torch.interception.watching import PeakWatcher
from numstab_core.backends.torch.lazy_tensors import LazyTensor, extremes
from numstab_core.backends.torch.memory import COPIED_BYTES, can_copy
from numstab_core.backends.torch.precision.applying import applied, batches_applied, model_applied
from numstab_core.backends.torch.precision.emulation import Decoding, UnderPrecision
from numstab_core.backends.torch.structure import numbered_classes, stored_bytes
from numstab_core.backends.torch.tree import is_real
from numstab_core.backends.torch.workload import Batch, Workload, converter, fresh, infer, private_model
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Cost, Execution, Objective, Probe, Raised, Reference
from numstab_core.engine.op_records import GradientKey, GradientRecord, OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32, TF32, Format
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.summarise import summarise
from numstab_core.results.origins import Cause, NonFiniteOrigin
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Recipe, Role

Result = TypeVar("Result")


class TorchRunner:
    """Leaves the caller's model and inputs alone. On a CPU it reads their large weights where they lie."""

    def __init__(self, workload: Workload, device: torch.device, reference_format: Format = FP32) -> None:
        self.device, self.reference_format, self.device_name = device, reference_format, str(device)
        self._wide = dtype_of(reference_format)
        self.model = private_model(workload.model, self._wide, device, defer=device.type == "cpu")
        self.batches: Sequence[Batch] = workload.batches  # the caller's, which each run copies
        self._writes_weights = False
        self.recorded: RecordedReference | None = None

    def with_batches(self, batches: Sequence[Batch]) -> Self:
        other = copy(self)
        other.batches, other.recorded = batches, None
        return other

    def _workload(self, batches: Sequence[Batch] | None = None) -> Workload:
        convert = converter(self._wide, self.device)
        copies = tuple(batch.mapped(convert) for batch in (self.batches if batches is None else batches))
        return Workload(self.model, copies, writes_weights=self._writes_weights)

    def _in_memory(self, batches: Sequence[Batch] | None = None) -> Workload:
        """With plain weights, for work that needs their gradients, or uses them many times over."""
        return replace(self._workload(batches), model=private_model(self.model, self._wide, self.device, defer=False))

    def _at_full_precision(self, work: Callable[[], Result], inputs: str = "these inputs") -> Result:
        """A model that writes to its weights, or hands them to other libraries, is given copies of them."""
        if any(isinstance(weight, LazyTensor) for weight in self.model.parameters()) and can_copy(self.model):
            with suppress(Exception):
                return work()
            self.model, self._writes_weights = self._in_memory(()).model, True
        with _explaining(f"The model fails on {inputs}"):
            return work()

    def numbered_classes(self) -> dict[str, str]:
        return numbered_classes(self.model)

    def place(self, precision: Precision) -> str:
        if self.device.type == "cuda":
            return f"on {torch.cuda.get_device_name(self.device)}"
        rules = " and CUDA's autocast rules" if precision.recipe == Recipe.AUTOCAST else ""
        if precision.narrow is TF32:
            return "on CPU, with the factors of matmuls and convolutions rounded to TF32"
        if precision.narrow is FP32:
            return "on CPU"
        return f"on CPU, with matmuls accumulated in fp32 as on a GPU{rules}"

    def run_reference(self, watcher: Interceptor | None = None) -> Iterator[Execution]:
        model = None

        def output(batch: Batch) -> Execution:
            nonlocal model
            running, model = model, None  # after a failure, another copy is made
            running = fresh(self._workload(())).model if running is None else running
            outputs = infer(replace(self._workload([batch]), model=running), self.device, watcher)
            model = running
            return Execution(outputs)

        for number, batch in enumerate(self.batches, 1):
            which = f"input {number:,} of these {len(self.batches):,}" if len(self.batches) > 1 else "these inputs"
            yield self._at_full_precision(partial(output, batch), which)

    def record_reference(self, probe: Probe, keeping: Keeping = ValueKeeper) -> Reference:
        def record(probe: Probe | None) -> RecordedReference:
            with suppress(NotRepeatableError):
                return RecordedReference(self._workload(), self.device, probe, KEPT_BYTES, keeping)
            return RecordedReference(self._workload(), self.device, probe, math.inf, keeping)

        def record_somehow() -> RecordedReference:
            # It may only be that the model cannot be differentiated, as when it calls .numpy().
            with suppress(Exception):
                return record(probe)
            return record(None)

        recorded = self.recorded = self._at_full_precision(record_somehow)
        return Reference(recorded.outputs, recorded.differentiable, self._first_non_finite)

    def _first_non_finite(self) -> NonFiniteOrigin | None:
        finders = ((batch, OriginFinder()) for batch in self.batches)
        runs = ((finder, infer(fresh(self._workload([batch])), self.device, finder)) for batch, finder in finders)
        found = [origin for finder, output in runs if (origin := finder.origin_of(output))]
        return min(found, key=lambda origin: origin.cause is Cause.FILLED, default=None)

    def run(self, precision: Precision) -> Iterator[Execution]:
        model = model_applied(self._workload(()), precision, self.device)
        for batch in self.batches:
            watcher = PeakWatcher(precision, self.device)
            batches = batches_applied(self._workload([batch]).batches, precision, self.device)
            execution = self._execute(Workload(model, batches), watcher)
            cost = Cost(stored_bytes(model), watcher.work.total(), watcher.work.total() - watcher.work[watcher.narrow])
            yield replace(execution, peaks=watcher.peaks, cost=cost)

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        assert self.recorded
        workload = self._workload()
        candidate = applied(workload, precision, self.device)
        tracer = OpTracer(precision, self.device, candidate, workload, self.recorded, self._wide, progress)
        execution = self._execute(candidate, tracer)
        infinite = tuple(_infinite_tensors(self.model, candidate.model, tracer.narrow))
        return replace(
            execution, ops=tracer.records, unmeasured=tuple(tracer.unmeasured.values()), infinite_tensors=infinite
        )

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        assert self.recorded
        workload, rounding = fresh(self._workload()), RoundOnly(precision, self.device, ops, clip)
        with around_blocks(workload.model, rounding.skipping(self.recorded.blocks, self.device)):
            return self._execute(workload, rounding)

    def _execute(self, candidate: Workload, interceptor: Interceptor) -> Execution:
        try:
            return Execution(infer(candidate, self.device, interceptor))
        except NumstabError:
            raise
        except Exception as error:
            return Execution([], _raised(error, interceptor))

    def trace_backward(self, precision: Precision, objective: Objective) -> list[GradientRecord] | Raised:
        workload = self._in_memory()
        with _explaining("The backward pass fails"):
            expected = gradients_of(workload, self.device, objective, Interceptor())
        candidate, interceptor = applied(workload, precision, self.device), UnderPrecision(precision, self.device)
        try:
            return list(gradient_records(expected, gradients_of(candidate, self.device, objective, interceptor)))
        except Exception as error:
            return _raised(error, interceptor)

    def breaks_gradient(
        self, precision: Precision, objective: Objective, key: GradientKey, ops: Sequence[OpRecord]
    ) -> bool:
        gradient = gradients_of(self._in_memory(), self.device, objective, RoundOnly(precision, self.device, ops)).get(
            key
        )
        return gradient is not None and not bool(gradient.isfinite().all())

    @contextmanager
    def workload_under(self, precision: Precision | None) -> Iterator[Workload]:
        """The candidate, or with None the reference, for calls other than its forward pass, such as `generate`."""
        small = stored_bytes(self.model) <= COPIED_BYTES and can_copy(self.model)
        workload = self._in_memory() if small else fresh(self._workload())
        if precision is None:
            yield workload
            return
        workload = applied(workload, precision, self.device)
        with Decoding(precision, self.device).watching(workload.model):
            yield workload


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(f"{problem} at full precision: {one_line(error)}") from error


def _raised(error: Exception, interceptor: Interceptor) -> Raised:
    call = interceptor.failed[0] if interceptor.failed and interceptor.failed[1] is error else None
    return Raised(
        call.key.site if call else Site(interceptor.failed_module or "", "forward"),
        one_line(error),
        call.constants if call else (),
        constant_overflows="converted to type" in str(error) and "without overflow" in str(error),
        no_kernel="not implemented for" in str(error),
    )


def _infinite_tensors(reference: nn.Module, candidate: nn.Module, narrow: torch.dtype) -> Iterator[str]:
    """Weights that the cast, or buffers that the run, left infinite."""
    originals = dict(reference.named_parameters()) | dict(reference.named_buffers())
    for name, tensor in (*candidate.named_parameters(), *candidate.named_buffers()):
        if not (is_real(tensor) and tensor.numel() and tensor.dtype == narrow and name in originals):
            continue
        if extremes(tensor).isinf().any() and extremes(originals[name]).isfinite().all():
            role = Role.WEIGHT if isinstance(tensor, nn.Parameter) else Role.BUFFER
            if not infinities_are_mask(summarise(as_array(tensor)).values, name, role, running=True):
                yield name
