"""Runs a module in the types that it came in, as for one that was cast or fixed before numstab got it."""

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import DTYPES_OF_16_BITS, format_of_dtype
from numstab_core.backends.torch.failures import execute
from numstab_core.backends.torch.memory import can_copy
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.weights.lazy_tensors import FEWEST_LAZY_ELEMENTS, ON_THE_CPU, Placement, in_memory
from numstab_core.backends.torch.workload import Batch, Workload, converter, copied, lazy_copy
from numstab_core.engine.precision import IN_FP32, Precision, SiteFormats
from numstab_core.numerics.formats import FP32
from numstab_core.results.vocabulary import Recipe


def _floating_weights(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]


def _narrow_dtype(module: nn.Module) -> torch.dtype | None:
    """The type of its largest 16-bit weight."""
    narrow = [weight for weight in module.parameters() if weight.dtype in DTYPES_OF_16_BITS]
    return max(narrow, key=Tensor.numel).dtype if narrow else None


def precision_as_typed(module: nn.Module) -> Precision:
    """The Precision under which each weight stays in its own type."""
    narrow = _narrow_dtype(module)
    if narrow is None and all(weight.dtype == torch.float32 for weight in _floating_weights(module)):
        return IN_FP32
    dtypes = {tensor.dtype for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()}
    return Precision(
        format=FP32.name if narrow is None else format_of_dtype(narrow).name,
        model=SiteFormats(weights=None, sums=FP32.name),
        recipe=Recipe.CAST if len(dtypes) == 1 else Recipe.LOAD,
    )


def typed_copy(module: nn.Module, placement: Placement = ON_THE_CPU) -> nn.Module:
    """A copy with each weight in its own type, whose large weights take no memory."""
    return lazy_copy(module, None, placement).requires_grad_(False)


def with_lost_bits_redrawn(module: nn.Module) -> nn.Module:
    """A copy whose 16-bit values are redrawn in fp32. Large weights stay, if there is no room to copy them."""
    generator = torch.Generator().manual_seed(0)
    has_room = can_copy(module)

    def copy(tensor: Tensor) -> Tensor:
        if tensor.dtype not in DTYPES_OF_16_BITS or not (has_room or tensor.numel() < FEWEST_LAZY_ELEMENTS):
            return tensor
        return redrawn(in_memory(tensor).float(), tensor.dtype, generator)

    return copied(module, copy)


def redrawn(values: Tensor, rounded_to: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value moved at random within half a step, as it may have been before it was rounded.

    Zeros and powers of two stay, since masks and exact constants are made of them.
    """
    limits = torch.finfo(rounded_to)
    steps = values.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * limits.eps
    moves = (torch.rand(values.shape, generator=generator).to(values.device) - 0.5) * steps
    stays = (values == 0) | (values.frexp().mantissa.abs() == 0.5) | ~values.isfinite()
    return torch.where(stays, values, values + moves)


def runs_on(module: nn.Module, batch: Batch, device: torch.device) -> bool:
    """Whether the module, in its own types, takes the batch without a cast of its floating-point inputs."""
    workload = Workload(typed_copy(module, Placement(device)), (batch.mapped(converter(None, device)),))
    return not execute(workload, device, UnderPrecision(precision_as_typed(module), device)).raised


def input_dtype(module: nn.Module) -> torch.dtype:
    """The type of the module's first weight, which is the one that its inputs are likely to meet."""
    weights = _floating_weights(module)
    return weights[0].dtype if weights else torch.float32
