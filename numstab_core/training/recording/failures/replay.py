"""Runs a step again on a copy of the model, and op by op if it was not finite. Until then, it only keeps references."""

import math
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from numstab_core.backends.torch.interception.nan_tracing import NanTracer
from numstab_core.backends.torch.isolation import generator_of
from numstab_core.backends.torch.private import eagerly
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch, copied
from numstab_core.base.errors import one_line
from numstab_core.results.outputs.origins import Cause, NonFiniteOrigin
from numstab_core.tensors.naming import without_wrappers

_UPSTREAM = 1e-3  # the size of a made-up gradient, which must not overflow by itself


class ReplayError(Exception):
    """A call could not be run again. Its text is the first line of the error behind that."""


@dataclass(frozen=True)
class CallConditions:
    """What a call depends on beside its model and its inputs: the random states, and autocast."""

    random_states: dict[torch.device, Tensor]
    autocast: torch.dtype | None

    @staticmethod
    def now(device: torch.device) -> "CallConditions":
        has_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        states = {owner: generator_of(owner).get_state() for owner in (torch.device("cpu"), device)}
        return CallConditions(states, torch.get_autocast_dtype(device.type) if has_autocast else None)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block under these conditions, and leave the random states as they were before it."""
        device = list(self.random_states)[-1]
        current = CallConditions.now(device)
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        try:
            self.put_back_states()
            with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False):
                yield
        finally:
            current.put_back_states()
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002

    def put_back_states(self) -> None:
        for device, state in self.random_states.items():
            generator_of(device).set_state(state)


@dataclass(frozen=True)
class ModelCall:
    """A call that the training loop made, of the model or of one of its parts, with all that is needed to repeat it."""

    name: str
    module: nn.Module
    inputs: Batch
    conditions: CallConditions

    def non_finite_input(self) -> tuple[str, float] | None:
        """Return the name and the value of the first input that holds a NaN or +inf.

        A -inf may be a mask's, and a tensor that has a graph comes from another call, so neither counts.
        """
        positional = [(f"input {number}", value) for number, value in enumerate(self.inputs.args, 1)]
        for name, value in (*positional, *self.inputs.kwargs.items()):
            for tensor in tensors_in(value):
                if is_real(tensor) and tensor.grad_fn is None and tensor.numel():
                    peak = float(tensor.detach().max())
                    if math.isnan(peak) or peak == math.inf:
                        return name, peak
        return None

    def origin(self, backward: bool) -> NonFiniteOrigin | None:
        """Run the call again, and return the op that gives the first NaN or infinity of its forward or backward pass.

        Returns None if the fault does not come back, or if the weights are sharded, so that one rank cannot run alone.
        Raises ReplayError for any failure: the user's model can raise anything, and so can a device that is full.
        """
        if _is_sharded(self.module):
            return None
        try:
            with replaying():
                origin = self._replay(backward)
        except Exception as error:
            raise ReplayError(one_line(error)) from error
        if origin is None:
            return None
        module = without_wrappers(f"{origin.site.module}.").removesuffix(".")
        return replace(origin, site=origin.site._replace(module=module))

    def copy_of_module(self) -> nn.Module:
        """Copy the module and its buffers. Its weights share their memory with the original's."""
        return copied(self.module, torch.clone, lambda weight: weight)

    def run(self, model: nn.Module, watching: AbstractContextManager[Any] | None = None) -> Any:
        """Repeat the call on a copy of the module."""
        inputs = self.inputs.mapped(lambda tensor: tensor.detach().clone())
        with self.conditions.restored(), watching or nullcontext():
            return model(*inputs.args, **inputs.kwargs)

    def _replay(self, backward: bool) -> NonFiniteOrigin | None:
        model = self.copy_of_module()
        finder = NanTracer()
        output = self.run(model, finder.watching(model, self.name))
        if not backward:
            origin = finder.origin_of(output)
            has_only_a_mask = all((value < math.inf).all() for value in real_outputs(output))
            return None if origin and origin.cause is Cause.FILLED and has_only_a_mask else origin
        with replace(self.conditions, autocast=None).restored():
            _run_backward(output, model)
        return finder.in_backward


def real_outputs(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if is_real(tensor) and not tensor.is_nested]


def main_output(values: list[Tensor]) -> Tensor | None:
    """Return the first of a module's outputs that is no scalar, since a scalar is probably a loss."""
    return next((value for value in values if value.dim()), values[0] if values else None)


@contextmanager
def replaying() -> Iterator[None]:
    """Run a block eagerly and with gradients, whatever the training loop is in the middle of."""
    with torch.enable_grad(), eagerly(), _without_checkpoints():
        yield


@contextmanager
def _without_checkpoints() -> Iterator[None]:
    """Make reentrant activation checkpoints call their function directly.

    They would build their graph during the backward pass, where no op is watched.
    """

    def call_directly(function: Any, _keeps_random_state: bool, *args: Any) -> Any:
        return function(*args)

    checkpoint: Any = CheckpointFunction
    earlier_override = vars(checkpoint).get("apply")  # torch's own is inherited from autograd.Function
    checkpoint.apply = call_directly
    try:
        yield
    finally:
        if earlier_override is None:
            del checkpoint.apply
        else:
            checkpoint.apply = earlier_override


def _is_sharded(model: nn.Module) -> bool:
    """Whether running the model needs the other ranks."""
    parts = (*model.modules(), *model.parameters())
    return any(
        isinstance(part, nn.SyncBatchNorm) or "distributed" in type(part).__module__ or hasattr(part, "ds_tensor")
        for part in parts
    )


def _run_backward(output: Any, model: nn.Module) -> None:
    """Run a backward pass from the model's own loss if it gives one, and else from a made-up gradient.

    A derivative that is not finite shows under any gradient.
    """
    outputs = [tensor for tensor in tensors_in(output) if is_real(tensor) and tensor.requires_grad]
    roots = [tensor for tensor in outputs if not tensor.dim()] or outputs
    upstream = [torch.full_like(tensor, _UPSTREAM if tensor.dim() else 1.0) for tensor in roots]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.autograd.grad(roots, trained, upstream, allow_unused=True)
