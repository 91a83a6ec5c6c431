"""Runs a module in the types that it came in, as for one that was cast or fixed before numstab got it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of, format_of_dtype
from numstab_core.backends.torch.lazy_tensors import lazy_tensor
from numstab_core.backends.torch.private import has_input_hooks
from numstab_core.backends.torch.workload import converter, copied
from numstab_core.engine.precision import IN_FP32, Precision, SiteFormats
from numstab_core.numerics.formats import FP32, Format
from numstab_core.results.vocabulary import Recipe

_16_BITS = (torch.float16, torch.bfloat16)


def _floating_weights(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.is_floating_point()]


def has_16_bit_weights(module: nn.Module) -> bool:
    return any(weight.dtype in _16_BITS for weight in module.parameters())


def is_in_mixed_types(module: nn.Module, format: Format) -> bool:
    """Whether its 16-bit weights are in `format`, while some of its weights or buffers are wider."""
    dtypes = {tensor.dtype for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()}
    return len(dtypes) > 1 and _narrow_dtype(module) == dtype_of(format)


def _narrow_dtype(module: nn.Module) -> torch.dtype | None:
    """The type of its largest 16-bit weight."""
    narrow = [weight for weight in module.parameters() if weight.dtype in _16_BITS]
    return max(narrow, key=Tensor.numel).dtype if narrow else None


def precision_as_typed(module: nn.Module) -> Precision:
    """The Precision under which each weight stays in its own type."""
    narrow = _narrow_dtype(module)
    if narrow is None and all(weight.dtype == torch.float32 for weight in _floating_weights(module)):
        return IN_FP32
    format = FP32 if narrow is None else format_of_dtype(narrow)
    return Precision(format.name, SiteFormats(weights=None, sums=FP32.name), recipe=Recipe.LOAD)


def typed_copy(module: nn.Module, device: torch.device) -> nn.Module:
    """A copy with each weight in its own type. On a CPU, its large weights take no memory."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        return converter(tensor.dtype, device)(tensor)

    def share_weight(weight: Tensor) -> Tensor:
        return lazy_tensor(weight, weight.dtype)

    return copied(module, copy_tensor, share_weight if device.type == "cpu" else None).requires_grad_(False)


def inputs_as_typed(module: nn.Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that copies an input in the type that the module takes.

    That is the type of its first weight, unless the caller's input is in its 16-bit type already, or the module casts
    its inputs by itself, as a fixed one does.
    """
    weights = _floating_weights(module)
    dtype = weights[0].dtype if weights and not has_input_hooks(module) else torch.float32
    narrow = _narrow_dtype(module)

    def convert(tensor: Tensor) -> Tensor:
        return converter(tensor.dtype if tensor.dtype == narrow else dtype, device)(tensor)

    return convert
