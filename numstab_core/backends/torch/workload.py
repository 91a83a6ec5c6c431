"""A model with its inputs, and private copies of both, so that the caller's are never touched."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numstab_core.backends.torch.float64 import DrawsInFloat32
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.isolation import copy_of, seeded
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.base.errors import NumstabError, one_line


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """A deep copy in which each tensor, inside whatever object, has gone through `change`."""
        try:
            with _Copying(change):
                return copy.deepcopy(self)
        except Exception as error:
            raise NumstabError(
                f"The inputs cannot be copied, and numstab only works on copies: {one_line(error)}"
            ) from error


class _Copying(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return self._change(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batches: tuple[Batch, ...]


def copied(
    model: nn.Module, change: Callable[[Tensor], Tensor], parameters: Callable[[Tensor], Tensor] | None = None
) -> nn.Module:
    """A deep copy whose parameters and buffers go through `change`, or the former through `parameters`. Ties hold."""
    changed = {id(buffer): change(buffer.detach()) for buffer in model.buffers()}
    changed |= {id(p): nn.Parameter((parameters or change)(p.detach()), p.requires_grad) for p in model.parameters()}
    return copy_of(model, changed)


def converter(dtype: torch.dtype, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Copies a tensor to the device; a floating-point one also to the dtype."""
    return lambda tensor: tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def fresh(workload: Workload) -> Workload:
    """A copy for one run. Its buffers and inputs are its own; parameters are shared with `workload`, itself a copy."""
    model = copied(workload.model, torch.clone, lambda parameter: parameter)
    return Workload(model, tuple(batch.mapped(torch.clone) for batch in workload.batches))


def infer(workload: Workload, device: torch.device, interceptor: Interceptor | None = None) -> list[Any]:
    """`forward` with no graph, unless the model asks for one to differentiate inside its own forward pass."""
    workload.model.requires_grad_(False)
    with torch.enable_grad():
        return forward(workload, device, interceptor)


def forward(workload: Workload, device: torch.device, interceptor: Interceptor | None = None) -> list[Any]:
    """Each batch's output."""
    wide = any(
        tensor.dtype == torch.float64 for tensor in (*workload.model.parameters(), *tensors_in(workload.batches))
    )
    draws = DrawsInFloat32() if wide else nullcontext()
    with seeded(device), draws, interceptor.watching(workload.model) if interceptor else nullcontext():
        return [workload.model(*batch.args, **batch.kwargs) for batch in workload.batches]
