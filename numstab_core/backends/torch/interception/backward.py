"""The backward pass of a trace: each op's and each parameter's gradient, against the reference's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.precision.emulation import LowPrecision, Recipe
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Subject, forward, fresh
from numstab_core.execution.records import OpKey
from numstab_core.models.tasks.scoring import field, picked
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values

Target = OpKey | str  # an op's result, or a parameter or input by name


@dataclass(frozen=True)
class Gradient:
    target: Target
    shape: tuple[int, ...]
    format: Format
    values: Values
    reference: Values
    accumulated: Difference


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _fetch(kept: tuple[Tensor, int]) -> Tensor:
    if kept[0]._version != kept[1]:  # torch leaves this check to whoever sets hooks
        raise RuntimeError("a tensor that the backward pass needs has been modified in place")
    return kept[0]


class _Collector(Interceptor):
    """Lets `inner` run the ops, and collects the gradient of each result."""

    def __init__(self, inner: Interceptor) -> None:
        super().__init__()
        self.gradients: dict[Target, Tensor | None] = {}
        self._inner = inner

    def handle(self, call: Call) -> Any:
        # Saving tensors here overrides activation checkpointing, which would run the op again without `inner`.
        with saved_tensors_hooks(_keep, _fetch):
            result = self._inner.handle(call)
        value = call.value(result)
        if value is not None and value.grad_fn and not call.is_view(value):
            self.gradients[call.key] = None
            value.register_hook(partial(self.gradients.__setitem__, call.key))
        return result


def objective(outputs: list[Any], subject: Subject) -> Tensor:
    """The model's own loss, or else the output's product with a fixed random direction of unit length."""
    losses = [field(output, "loss") for output in outputs]
    if all(loss is not None for loss in losses):
        return torch.stack([loss.float().mean() for loss in losses if loss is not None]).mean()
    values, generator = picked(outputs, subject.batches), torch.Generator().manual_seed(0)
    size = sum(value.numel() for value in values)
    if size == 1:
        return values[0].sum()
    directions = (torch.randn(value.shape, generator=generator).to(value.device) / math.sqrt(size) for value in values)
    return torch.stack([(value * direction).sum() for value, direction in zip(values, directions, strict=True)]).sum()


def gradients_of(subject: Subject, recipe: Recipe, inner: Interceptor) -> dict[Target, Tensor]:
    """In the order of the backward pass: the ops from last to first, then the parameters and inputs."""
    copy, collector = fresh(subject), _Collector(inner)
    if not any(parameter.requires_grad for parameter in copy.model.parameters()):
        copy.model.requires_grad_()
    leaves: dict[str, Tensor] = dict(copy.model.named_parameters())
    autocast = isinstance(inner, LowPrecision) and recipe.name == "autocast"
    with torch.enable_grad():
        for index, tensor in enumerate(filter(is_real, tensors_in(copy.batches))):
            leaves[f"input {index}"] = joined(tensor)
        with torch.autocast(recipe.device.type, recipe.dtype, autocast):
            outputs = forward(copy, recipe.device, collector)
        total = objective(outputs, subject)
    total.backward()
    found = dict(reversed(collector.gradients.items())) | {name: leaf.grad for name, leaf in leaves.items()}
    return {target: gradient for target, gradient in found.items() if gradient is not None}


def joined(tensor: Tensor) -> Tensor:
    """Puts an input into the autograd graph behind a leaf, since the model may not modify a leaf itself."""
    leaf = tensor.detach().clone().requires_grad_()
    tensor.copy_(leaf)
    return leaf


def compare_gradients(reference: dict[Target, Tensor], low: dict[Target, Tensor]) -> Iterator[Gradient]:
    for target, gradient in low.items():
        if target in reference and reference[target].shape == gradient.shape and gradient.numel():
            x, y = (as_array(g.to_dense()).ravel() for g in (reference[target], gradient))
            format = format_of_dtype(gradient.dtype)
            yield Gradient(
                target,
                tuple(gradient.shape),
                format,
                summarise(y).values,
                summarise(x).values,
                difference(x, y, format),
            )
