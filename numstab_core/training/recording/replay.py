"""Runs a step that was not finite again, op by op, on a copy of the model. A healthy step only keeps references."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from numstab_core.backends.torch.interception.nan_tracing import OriginFinder
from numstab_core.backends.torch.isolation import generator_of
from numstab_core.backends.torch.private import eagerly
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch, copied
from numstab_core.base.errors import one_line
from numstab_core.results.origins import NonFiniteOrigin
from numstab_core.tensors.comparing.matching import without_wrappers

_UPSTREAM = 1e-3  # the size of a made-up gradient, which must not overflow by itself


class ReplayError(Exception):
    """A call could not be run again. Its text is the first line of the error behind that."""


@dataclass(frozen=True)
class Conditions:
    """What a call depends on beside its model and its inputs."""

    random_states: dict[torch.device, Tensor]
    autocast: torch.dtype | None

    @staticmethod
    def now(device: torch.device) -> "Conditions":
        is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        states = {each: generator_of(each).get_state() for each in (torch.device("cpu"), device)}
        return Conditions(states, torch.get_autocast_dtype(device.type) if is_on else None)

    @contextmanager
    def restored(self) -> Iterator[None]:
        device = list(self.random_states)[-1]
        current = Conditions.now(device)
        try:
            self.put_back_states()
            with torch.autocast(device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False):
                yield
        finally:
            current.put_back_states()

    def put_back_states(self) -> None:
        for device, state in self.random_states.items():
            generator_of(device).set_state(state)


@dataclass(frozen=True)
class ModelCall:
    """One that the training loop made: of the model, or of one of its parts."""

    name: str
    module: nn.Module
    inputs: Batch
    conditions: Conditions

    def spoilt_input(self) -> tuple[str, float] | None:
        """A -inf may be a mask's, and what has a graph comes from another call."""
        named = [*((f"input {n + 1}", x) for n, x in enumerate(self.inputs.args)), *self.inputs.kwargs.items()]
        data = ((name, x) for name, value in named for x in tensors_in(value) if is_real(x) and x.grad_fn is None)
        peaks = ((name, float(x.detach().max())) for name, x in data if x.numel())
        return next(((name, peak) for name, peak in peaks if not peak < math.inf), None)

    def origin(self, backward: bool) -> NonFiniteOrigin | None:
        """Run the call again, and return the op that gives the first NaN or infinity of its forward or backward pass.

        Returns None if the fault does not come back, or if the weights are sharded, so that one rank cannot run alone.
        Raises ReplayError for any failure: the user's model can raise anything, and so can a device that is full.
        """
        if _is_sharded(self.module):
            return None
        try:
            with torch.enable_grad(), eagerly(), _without_checkpoints():
                origin = self._replay(backward)
        except Exception as error:
            raise ReplayError(one_line(error)) from error
        if origin is None:
            return None
        module = without_wrappers(f"{origin.site.module}.").removesuffix(".")
        return replace(origin, site=origin.site._replace(module=module))

    def _replay(self, backward: bool) -> NonFiniteOrigin | None:
        model = copied(self.module, torch.clone, lambda weight: weight)
        inputs = self.inputs.mapped(lambda tensor: tensor.detach().clone())
        finder = OriginFinder()
        with self.conditions.restored(), finder.watching(model, self.name):
            output = model(*inputs.args, **inputs.kwargs)
        if not backward:
            return finder.origin_of(output)
        with replace(self.conditions, autocast=None).restored():
            _send_back(output, model)
        return finder.in_backward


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
    parts = (*model.modules(), *model.parameters())
    return any(isinstance(each, nn.SyncBatchNorm) or "distributed" in type(each).__module__ for each in parts)


def _send_back(output: Any, model: nn.Module) -> None:
    """From the model's own loss, if it gives one. A derivative that is not finite shows under any gradient."""
    ends = [tensor for tensor in tensors_in(output) if is_real(tensor) and tensor.requires_grad]
    ends = [tensor for tensor in ends if not tensor.dim()] or ends
    sent = [torch.full_like(tensor, _UPSTREAM if tensor.dim() else 1.0) for tensor in ends]
    torch.autograd.grad(ends, [each for each in model.parameters() if each.requires_grad], sent, allow_unused=True)
