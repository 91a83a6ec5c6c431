"""The `Runner` for torch modules."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import torch
from torch import nn

from numstab_core.backends.torch.devices import check_fits, dtype_of
from numstab_core.backends.torch.interception.backward import gradient_records, gradients_of
from numstab_core.backends.torch.interception.counting import WorkCounter
from numstab_core.backends.torch.interception.experiments import Rounding
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.interception.reference import ReferenceValue, record_ops
from numstab_core.backends.torch.interception.tracer import Tracer
from numstab_core.backends.torch.precision.applying import applied
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.structure import numbered_classes, stored_bytes
from numstab_core.backends.torch.tree import is_real
from numstab_core.backends.torch.workload import Batch, Workload, converter, copied, fresh, infer
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.execution.precision import Precision
from numstab_core.execution.records import GradientKey, GradientRecord, OpKey, OpRecord
from numstab_core.execution.runner import Cost, Execution, Objective, Probe, Raised, Reference
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.masks import infinities_are_mask, is_finite_or_masked
from numstab_core.numerics.summarise import summarise
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Recipe, Role


class TorchRunner:
    """`workload` must be numstab's own, on the device and in the reference's format: see `on_copy`."""

    def __init__(self, workload: Workload, device: torch.device, reference_format: Format = FP32) -> None:
        self.workload, self.device, self.reference_format = workload, device, reference_format
        self.batches, self.device_name = workload.batches, str(device)
        self._reference: dict[OpKey, ReferenceValue] = {}

    @classmethod
    def on_copy(cls, workload: Workload, label: str, device: torch.device, reference_format: Format) -> Self:
        """Leaves the caller's model and inputs alone. Refuses one that cannot fit."""
        check_fits(label, sum(parameter.numel() for parameter in workload.model.parameters()), reference_format, device)
        model = copied(workload.model, converter(dtype_of(reference_format), device))
        return cls(Workload(model, ()), device, reference_format).with_batches(workload.batches)

    def with_batches(self, batches: Sequence[Batch]) -> Self:
        """A runner of the same model on other inputs."""
        convert = converter(dtype_of(self.reference_format), self.device)
        workload = replace(self.workload, batches=tuple(batch.mapped(convert) for batch in batches))
        return type(self)(workload, self.device, self.reference_format)

    def numbered_classes(self) -> dict[str, str]:
        return numbered_classes(self.workload.model)

    def place(self, precision: Precision) -> str:
        if self.device.type == "cuda":
            return f"on {torch.cuda.get_device_name(self.device)}"
        rules = " and CUDA's autocast rules" if precision.recipe == Recipe.AUTOCAST else ""
        return f"on CPU, with matmuls accumulated in fp32 as on a GPU{rules}"

    def run_reference(self) -> Reference:
        with _at_full_precision("The model fails on these inputs"):
            return Reference(infer(fresh(self.workload), self.device))

    def record_reference(self, probe: Probe) -> Reference:
        try:
            outputs, self._reference, differentiable = record_ops(self.workload, self.device, probe)
        except Exception:  # it may only be that the model cannot be differentiated, as when it calls .numpy()
            with _at_full_precision("The model fails on these inputs"):
                outputs, self._reference, differentiable = record_ops(self.workload, self.device, None)
        return Reference(outputs, differentiable, self._first_non_finite)

    def _first_non_finite(self) -> Site | None:
        highest = {key: float(kept.value.max()) for key, kept in self._reference.items()}
        spoilt = [key.site for key, value in highest.items() if not is_finite_or_masked(value)]
        # A tensor of nothing but -inf may be a mask in the making, so a NaN or a +inf goes first.
        return next((key.site for key, value in highest.items() if not value < math.inf), next(iter(spoilt), None))

    def run(self, precision: Precision) -> Execution:
        candidate, counter = applied(self.workload, precision, self.device), WorkCounter(precision, self.device)
        execution = self._execute(candidate, counter)
        return replace(execution, cost=Cost(stored_bytes(candidate.model), counter.wide_share))

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        candidate, wide = applied(self.workload, precision, self.device), dtype_of(self.reference_format)
        tracer = Tracer(precision, self.device, candidate, fresh(self.workload), self._reference, wide, progress)
        execution = self._execute(candidate, tracer)
        infinite = tuple(_infinite_tensors(self.workload.model, candidate.model, tracer.narrow))
        return replace(execution, ops=tracer.records, infinite_tensors=infinite)

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        return self._execute(fresh(self.workload), Rounding(precision.narrow, ops, clip))

    def _execute(self, candidate: Workload, interceptor: Interceptor) -> Execution:
        try:
            return Execution(infer(candidate, self.device, interceptor))
        except NumstabError:
            raise
        except Exception as error:
            return Execution([], _raised(error, interceptor))

    def trace_backward(self, precision: Precision, objective: Objective) -> list[GradientRecord] | Raised:
        with _at_full_precision("The backward pass fails"):
            expected = gradients_of(self.workload, self.device, objective, Interceptor())
        candidate, interceptor = applied(self.workload, precision, self.device), UnderPrecision(precision, self.device)
        try:
            return list(gradient_records(expected, gradients_of(candidate, self.device, objective, interceptor)))
        except Exception as error:
            return _raised(error, interceptor)

    def breaks_gradient(
        self, precision: Precision, objective: Objective, key: GradientKey, ops: Sequence[OpRecord]
    ) -> bool:
        gradient = gradients_of(self.workload, self.device, objective, Rounding(precision.narrow, ops)).get(key)
        return gradient is not None and not bool(gradient.isfinite().all())

    @contextmanager
    def model_under(self, precision: Precision | None) -> Iterator[nn.Module]:
        """The candidate, or with None the reference, for calls other than its forward pass, such as `generate`."""
        model = (applied(self.workload, precision, self.device) if precision else fresh(self.workload)).model
        with (UnderPrecision(precision, self.device) if precision else Interceptor()).watching(model):
            yield model


@contextmanager
def _at_full_precision(problem: str) -> Iterator[None]:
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
        if any(end.isinf() for end in tensor.detach().aminmax()) and originals[name].isfinite().all():
            role = Role.WEIGHT if isinstance(tensor, nn.Parameter) else Role.BUFFER
            if not infinities_are_mask(summarise(as_array(tensor)).values, name, role, running=True):
                yield name
