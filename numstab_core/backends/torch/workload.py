"""A model with its inputs, and private copies of both, so that the caller's are never touched."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numstab_core.backends.torch.copying import copy_of
from numstab_core.backends.torch.interception.attention_dropout import UnfusedAttentionDropout
from numstab_core.backends.torch.interception.full_precision import DrawsInFloat32, HeldWide
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.isolation import reseed, seeded
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import (
    FEWEST_LAZY_ELEMENTS,
    ON_THE_CPU,
    LazyTensor,
    Placement,
    in_memory,
    lazy_tensor,
)
from numstab_core.base.errors import NumstabError, one_line


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mapped(self, change: Callable[[Tensor], Tensor], shared: Mapping[int, Any] | None = None) -> "Batch":
        """A deep copy in which each tensor, inside whatever object, has gone through `change`.

        `shared` holds objects, by their ids, that are not to be copied.
        """
        try:
            with _Copying(change):
                return copy.deepcopy(self, dict(shared or {}))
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


CallModel = Callable[[nn.Module, Batch], Any]  # gives a model's output for a batch


def call_plainly(model: nn.Module, batch: Batch) -> Any:
    return model(*batch.args, **batch.kwargs)


@dataclass(frozen=True)
class Workload:
    """A module with the batches that it is to run."""

    model: nn.Module
    batches: tuple[Batch, ...]
    _: KW_ONLY
    writes_weights: bool = False  # so that each run needs its own
    held_in: torch.dtype | None = None  # every op runs in this type or a wider one, whatever the module's code asks for
    call: CallModel = call_plainly


def copied(
    model: nn.Module, change: Callable[[Tensor], Tensor], parameters: Callable[[Tensor], Tensor] | None = None
) -> nn.Module:
    """A deep copy whose parameters and buffers go through `change`, or the former through `parameters`. Ties hold."""
    changed = {id(buffer): change(buffer.detach()) for buffer in model.buffers()}
    changed |= {id(p): nn.Parameter((parameters or change)(p.detach()), p.requires_grad) for p in model.parameters()}
    return copy_of(model, changed)


def converter(dtype: torch.dtype | None, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Copies a tensor to the device; a floating-point one also to the dtype, if one is given."""

    def convert(tensor: Tensor) -> Tensor:
        plain: Tensor = in_memory(tensor.detach())
        return plain.to(device, dtype if dtype and tensor.is_floating_point() else tensor.dtype, copy=True)

    return convert


def private_model(model: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """A copy in `dtype`, with weights of its own."""
    return _fitted_to_device(copied(model, converter(dtype, device)), device)


def lazy_copy(model: nn.Module, dtype: torch.dtype | None, placement: Placement = ON_THE_CPU) -> nn.Module:
    """A copy in `dtype`, or with each tensor in its own type, whose large weights take no memory."""
    device = placement.device
    own = copied(model, converter(dtype, device), lambda weight: lazy_tensor(weight, dtype or weight.dtype, placement))
    return _fitted_to_device(own, device)


def _fitted_to_device(own: nn.Module, device: torch.device) -> nn.Module:
    """Changes a copy of a model, whose weights are on the device already, so that it runs and has gradients there."""
    for module in own.modules():
        # `Module.to` leaves plain attributes where they are, so their owner has put them on its own device.
        plain = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        vars(module).update({name: value.to(device) for name, value in plain.items()})
        if isinstance(module, nn.RNNBase) and not module.training and device.type != "cpu":
            module.train().dropout = 0.0  # the same function, but cuDNN has a backward pass only in training mode
    return own


def fresh(workload: Workload) -> Workload:
    """A copy for one run. Large parameters are shared with `workload`, itself a copy, unless runs write to them."""

    def for_this_run(weight: Tensor) -> Tensor:
        is_shared = isinstance(weight, LazyTensor) or (
            weight.numel() >= FEWEST_LAZY_ELEMENTS and not workload.writes_weights
        )
        return weight if is_shared else weight.clone()

    batches = tuple(batch.mapped(torch.clone) for batch in workload.batches)
    return replace(workload, model=copied(workload.model, torch.clone, for_this_run), batches=batches)


def infer(workload: Workload, device: torch.device, interceptor: Interceptor | None = None) -> list[Any]:
    """Run `forward` without building a graph, unless the model differentiates inside its own forward pass."""
    workload.model.requires_grad_(False)
    with torch.enable_grad():
        return forward(workload, device, interceptor)


def forward(workload: Workload, device: torch.device, interceptor: Interceptor | None = None) -> list[Any]:
    """Run the batches, and return the output of each. Those are on the CPU, where they are scored."""
    outputs = []
    watching = interceptor.watching(workload.model) if interceptor else nullcontext()
    with drawing(workload, device), watching, in_its_arithmetic(workload):
        for batch in workload.batches:
            reseed(device)  # so that a batch is the same alone as among others
            outputs.append(workload.call(workload.model, batch))
    return outputs if device.type == "cpu" else list(Batch(tuple(outputs), {}).mapped(Tensor.cpu).args)


@contextmanager
def drawing(workload: Workload, device: torch.device) -> Iterator[None]:
    """The context of every run of a workload. Each draws the same random numbers, in whatever type."""
    tensors = (*workload.model.parameters(), *tensors_in(workload.batches))
    has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors)
    with (
        seeded(device),
        DrawsInFloat32() if has_float64 else nullcontext(),
        UnfusedAttentionDropout() if device.type == "cuda" else nullcontext(),
    ):
        yield


def in_its_arithmetic(workload: Workload) -> AbstractContextManager[Any]:
    """A context in which a reference stays at full precision, though its code or its hooks cast.

    Enter it after any interceptor, whose own rounding it must not undo.
    """
    return HeldWide(workload.held_in) if workload.held_in else nullcontext()
