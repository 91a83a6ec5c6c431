"""Runs a step that was not finite again, op by op, on a copy of the model. A healthy step only keeps references."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from numstab_core.backends.torch.interception.nan_tracing import OriginFinder
from numstab_core.backends.torch.isolation import generator_of
from numstab_core.backends.torch.private import eagerly
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch, copied
from numstab_core.results.origins import NonFiniteOrigin
from numstab_core.tensors.comparing.matching import without_wrappers

_UPSTREAM = 1e-3  # the size of a made-up gradient, which must not overflow by itself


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
        """None if it cannot be run alone, as when its weights are sharded, or if the fault does not come back."""
        if _is_sharded(self.module):
            return None
        with suppress(Exception), torch.enable_grad(), eagerly(), _without_checkpoints():
            model, finder = copied(self.module, torch.clone, lambda weight: weight), OriginFinder()
            inputs = self.inputs.mapped(lambda tensor: tensor.detach().clone())
            with self.conditions.restored(), finder.watching(model, self.name):
                output = model(*inputs.args, **inputs.kwargs)
            with replace(self.conditions, autocast=None).restored():
                if backward:
                    _send_back(output, model)
            if found := finder.in_backward if backward else finder.origin_of(output):
                return replace(found, site=found.site._replace(module=without_wrappers(f"{found.site.module}.")[:-1]))
        return None


def _without_checkpoints() -> AbstractContextManager[Any]:
    """The reentrant kind builds its graph during the backward pass, where no op is watched."""
    return patch.object(CheckpointFunction, "apply", lambda function, _keeps_random_state, *args: function(*args))


def _is_sharded(model: nn.Module) -> bool:
    parts = (*model.modules(), *model.parameters())
    return any(isinstance(each, nn.SyncBatchNorm) or "distributed" in type(each).__module__ for each in parts)


def _send_back(output: Any, model: nn.Module) -> None:
    """From the model's own loss, if it gives one. A derivative that is not finite shows under any gradient."""
    ends = [tensor for tensor in tensors_in(output) if is_real(tensor) and tensor.requires_grad]
    ends = [tensor for tensor in ends if not tensor.dim()] or ends
    sent = [torch.full_like(tensor, _UPSTREAM if tensor.dim() else 1.0) for tensor in ends]
    torch.autograd.grad(ends, [each for each in model.parameters() if each.requires_grad], sent, allow_unused=True)
