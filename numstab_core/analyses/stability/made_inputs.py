"""Random and pathological inputs, shaped like a model's own."""

from dataclasses import replace

import torch
from torch import Tensor

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.numerics.masks import names_a_mask

PATHOLOGICAL = {f"all {value:g}": value for value in (0.0, 1e6, -1e6, 1e-6, -1e-6)}


def made_inputs(like: Batch, settings: StabilitySettings) -> dict[str, Batch]:
    """Floating-point tensors are replaced, and `input_ids` drawn again. Masks and other whole numbers stay."""
    generator = torch.Generator().manual_seed(settings.seed)
    kept = {id(value) for name, value in like.kwargs.items() if names_a_mask(name)}

    def is_data(tensor: Tensor) -> bool:
        return is_real(tensor) and id(tensor) not in kept

    def random(tensor: Tensor) -> Tensor:
        return (
            (2 * torch.rand(tensor.shape, generator=generator) - 1) * settings.input_range
            if is_data(tensor)
            else tensor
        )

    batches = {}
    for number in range(1, settings.random_inputs + 1):
        batch = like.mapped(random)
        if isinstance(ids := like.kwargs.get("input_ids"), Tensor):
            drawn = torch.randint(int(ids.max()) + 1, ids.shape, generator=generator)
            batch = replace(batch, kwargs=batch.kwargs | {"input_ids": drawn})
        batches[f"random {number}"] = batch
    if settings.pathological and any(map(is_data, tensors_in(like))):
        for label, value in PATHOLOGICAL.items():
            batches[label] = like.mapped(lambda t, fill=value: torch.full_like(t, fill) if is_data(t) else t)  # type: ignore[misc]
    return batches
