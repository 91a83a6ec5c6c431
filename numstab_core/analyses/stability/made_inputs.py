"""Random and pathological inputs, shaped like a model's own."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.numerics.masks import names_a_mask

# The constant that fills each pathological input, by that input's label.
PATHOLOGICAL = {f"all {value:g}": value for value in (0.0, 1e6, -1e6, 1e-6, -1e-6)}


def made_inputs(template: Batch, settings: StabilitySettings) -> dict[str, Batch]:
    """Make the inputs that the settings ask for, shaped like `template`, and return them by label.

    Floating-point tensors are replaced, and `input_ids` are drawn again. Masks and other whole numbers stay.
    """
    generator = torch.Generator().manual_seed(settings.seed)
    masks = {id(value) for name, value in template.kwargs.items() if names_a_mask(name)}

    def is_data(tensor: Tensor) -> bool:
        return is_real(tensor) and id(tensor) not in masks

    def randomised(tensor: Tensor) -> Tensor:
        if not is_data(tensor):
            return tensor
        return (2 * torch.rand(tensor.shape, generator=generator) - 1) * settings.input_range

    def filled(tensor: Tensor, value: float) -> Tensor:
        return torch.full_like(tensor, value) if is_data(tensor) else tensor

    token_ids = template.kwargs.get("input_ids")
    batches = {}
    for number in range(1, settings.random_inputs + 1):
        batch = template.mapped(randomised)
        if isinstance(token_ids, Tensor):
            random_ids = torch.randint(int(token_ids.max()) + 1, token_ids.shape, generator=generator)
            batch = replace(batch, kwargs=batch.kwargs | {"input_ids": random_ids})
        batches[f"random {number}"] = batch
    if settings.pathological and any(map(is_data, tensors_in(template))):
        for label, value in PATHOLOGICAL.items():
            batches[label] = template.mapped(partial(filled, value=value))
    return batches
