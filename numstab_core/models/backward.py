"""The backward pass of a trace: each op's and each parameter's gradient, against the reference's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from numstab_core.models.intercept import Call, Interceptor, Key, is_real, tensors_in
from numstab_core.models.outputs import field, picked
from numstab_core.models.recipes import LowPrecision, Recipe, format_of_dtype
from numstab_core.models.subject import Subject, forward, fresh
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values

Target = Key | str  # an op's result, or a parameter or input by name


@dataclass(frozen=True)
class Gradient:
    target: Target
    shape: tuple[int, ...]
    format: Format
    values: Values
    reference: Values
    accumulated: Difference


class _Edges(Interceptor):
    """Notes where each op's result joins the autograd graph, and lets `inner` run the ops."""

    def __init__(self, inner: Interceptor) -> None:
        super().__init__()
        self.edges: dict[Target, Any] = {}
        self._inner = inner

    def handle(self, call: Call) -> Any:
        result = self._inner.handle(call)
        value = call.value(result)
        if value is not None and value.requires_grad and value.grad_fn and not call.is_view(value):
            self.edges[call.key] = get_gradient_edge(value)
        return result


def _objective(outputs: list[Any], subject: Subject) -> Tensor:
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
    copy, edges = fresh(subject), _Edges(inner)
    leaves: dict[Target, Any] = {name: p for name, p in copy.model.named_parameters() if p.requires_grad}
    autocast = isinstance(inner, LowPrecision) and recipe.name == "autocast"
    with torch.enable_grad():
        for index, tensor in enumerate(filter(is_real, tensors_in(copy.batches))):
            # Joined to the graph in place, since a leaf may not be modified by the model.
            tensor.add_(torch.zeros((), requires_grad=True))
            leaves[f"input {index}"] = get_gradient_edge(tensor)
        with torch.autocast(recipe.device.type, recipe.dtype, autocast):
            outputs = forward(copy, recipe.device, edges)
        objective = _objective(outputs, subject)
    targets = dict(reversed(edges.edges.items())) | leaves
    found = torch.autograd.grad(objective, list(targets.values()), allow_unused=True)
    return {target: gradient for target, gradient in zip(targets, found, strict=True) if gradient is not None}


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
