"""One of a diff's two torch models, ready to be run with hooks on its modules."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.interception.recorded.block_calls import around_blocks
from numstab_core.backends.torch.isolation import reseed
from numstab_core.backends.torch.pairing.activation_cache import ModuleHooks
from numstab_core.backends.torch.pairing.activation_patching import ActivationPatcher, EarlyStopError
from numstab_core.backends.torch.pairing.execution_modes import ExecutionMode, run_plainly
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.torch_model import TorchCandidate
from numstab_core.backends.torch.workload import (
    Batch,
    Workload,
    converter,
    drawing,
    in_its_arithmetic,
    lazy_copy,
)
from numstab_core.engine.precision import IN_FP32, Precision


@dataclass(frozen=True)
class HookedModel:
    """A copy of a model with its one batch. The comparison of modules runs it many times, with different hooks."""

    module: nn.Module
    batch: Batch  # in the types that the module takes
    original_batch: Batch
    precision: Precision = IN_FP32  # that the module has been put under
    mode: ExecutionMode = run_plainly
    autocast: torch.dtype | None = None  # as a model's own code would turn it on
    held_in: torch.dtype | None = None  # as in a Workload

    @staticmethod
    def of(candidate: TorchCandidate, batch: Batch, mode: ExecutionMode = run_plainly) -> "HookedModel":
        return HookedModel(
            module=candidate.build_module().requires_grad_(False),
            batch=candidate.batches_for([batch])[0],
            original_batch=candidate.model.adapt_inputs(batch),
            precision=candidate.model.arithmetic_of(candidate.precision),
            mode=mode,
        )

    def widened(self, dtype: torch.dtype = torch.float32) -> "HookedModel":
        """A copy that computes in `dtype`, with the weights as this one has rounded them."""
        module = lazy_copy(self.module, dtype)
        batch = self.original_batch.mapped(converter(dtype, CPU))
        return replace(self, module=module, batch=batch, precision=IN_FP32, autocast=None)

    def run(self, hooks: ModuleHooks, interceptor: Interceptor | None = None) -> None:
        """Run the batch until its end, or until the hooks have seen enough."""
        if interceptor is None and self.precision != IN_FP32:
            interceptor = UnderPrecision(self.precision, CPU)
        batch = self.batch.mapped(torch.clone)
        workload = Workload(self.module, (batch,), held_in=self.held_in)
        line_up: Callable[[Any], None] = hooks.line_up if isinstance(hooks, ActivationPatcher) else lambda window: None
        with ExitStack() as stack, suppress(EarlyStopError):
            stack.enter_context(drawing(workload, CPU))
            if interceptor:
                stack.enter_context(interceptor.watching(self.module))
            if self.autocast:
                stack.enter_context(torch.autocast("cpu", self.autocast))
            stack.enter_context(hooks.attached(self.module, interceptor.paused if interceptor else nullcontext))
            if isinstance(hooks, ActivationPatcher):
                stack.enter_context(around_blocks(self.module, hooks.passing_over))
            stack.enter_context(in_its_arithmetic(workload))
            reseed(CPU)
            self.mode(self.module, batch, line_up)
