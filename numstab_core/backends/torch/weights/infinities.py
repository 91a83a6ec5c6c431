"""Finds the weights and buffers that do not fit a 16-bit format, whether or not any input uses them."""

from collections.abc import Container

from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.tree import is_real
from numstab_core.backends.torch.weights.lazy_tensors import extremes, storage_of
from numstab_core.engine.precision import Precision
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.summarise import summarise
from numstab_core.results.vocabulary import Role


def infinite_tensors(
    candidate: nn.Module,
    precision: Precision,
    original: nn.Module,
    stored_in: Format | None,
    autocast: Container[int] = (),
) -> dict[str, bool]:
    """The weights and buffers that a cast or a run has left infinite, each with whether the original had it so.

    `autocast` has the storages of those that are cast only on their way into an op.
    """
    originals: dict[str, Tensor] = dict(original.named_parameters()) | dict(original.named_buffers())
    narrow = dtype_of(precision.narrow)
    found = {}
    for name, held in (*candidate.named_parameters(), *candidate.named_buffers()):
        tensor = held.detach().to(narrow) if is_real(held) and storage_of(held) in autocast else held
        is_narrow = is_real(tensor) and tensor.dtype == narrow
        if not (is_narrow and tensor.numel() and name in originals and extremes(tensor).isinf().any()):
            continue
        # An infinity in fp32 was put there on purpose. One that came in 16 bits is the work of an earlier cast.
        came_in_16_bits = (stored_in.bits if stored_in else 8 * originals[name].itemsize) == 16
        came_infinite = not extremes(originals[name]).isfinite().all()
        if came_infinite and not came_in_16_bits:
            continue
        role = Role.WEIGHT if isinstance(held, nn.Parameter) else Role.BUFFER
        if not infinities_are_mask(summarise(as_array(tensor)).values, name, role, running=True):
            found[name] = came_infinite
    return found
