"""Runs a model with autograd on, and measures the gradient that reaches each layer."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numstab_core.analyses.stability.stability_case import StabilityCase
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.interception.backward import leaf_behind
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Workload, forward, fresh
from numstab_core.numerics.masks import is_additive_mask, names_a_mask

_FIRST_UPDATE_SIZE = 0.01  # the spread of the values that stand in for a zero weight after its first update


class ForwardPass(NamedTuple):
    """A model's outputs, with the tensors that their gradients can be taken for."""

    outputs: list[Any]
    leaves: list[tuple[str, Tensor]]  # each parameter with its layer, and each input as the layer "input"


class GradientNorm(NamedTuple):
    """The gradient of all of a layer's parameters together."""

    norm: float
    elements: int


def forward_with_graph(workload: Workload, interceptor: Interceptor | None = None) -> ForwardPass:
    """Run a fresh copy with gradients required of its parameters and floating-point inputs, other than masks."""
    leaves: list[tuple[str, Tensor]] = [
        (_layer_of(name), parameter.requires_grad_())
        for name, parameter in workload.model.named_parameters()
        if is_real(parameter)
    ]
    named_masks = {id(value) for name, value in workload.batches[0].kwargs.items() if names_a_mask(name)}
    inputs = [
        tensor
        for tensor in tensors_in(workload.batches)
        if is_real(tensor) and id(tensor) not in named_masks and not is_additive_mask(tensor)
    ]
    with torch.enable_grad():
        leaves += [("input", leaf_behind(tensor)) for tensor in inputs]
        return ForwardPass(forward(workload, CPU, interceptor), leaves)


def layer_gradients(case: StabilityCase, forward_pass: ForwardPass) -> dict[str, GradientNorm]:
    """The gradient of each layer that gets one.

    A weight that starts at zero, as LoRA's B does, hides the layers before it only until its first update. So where a
    gradient is zero, it is measured again with such weights moved.
    """
    gradients = _backward(case, forward_pass)
    without_gradient = [layer for layer, gradient in gradients.items() if not gradient.norm]
    if not without_gradient:
        return gradients
    updated = fresh(case.workload)
    zero_weights = _zero_weights_that_learn(updated, gradients)
    if not zero_weights:
        return gradients
    for weight in zero_weights:
        weight.data = _FIRST_UPDATE_SIZE * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    after_update = _backward(case, forward_with_graph(updated))
    return gradients | {layer: after_update[layer] for layer in without_gradient if layer in after_update}


def _backward(case: StabilityCase, forward_pass: ForwardPass) -> dict[str, GradientNorm]:
    outputs, leaves = forward_pass
    with torch.enable_grad():
        loss = case.loss(outputs[0]).mean() if case.loss else case.task.objective(outputs, case.workload.batches)
    leaf_gradients = torch.autograd.grad(loss, [leaf for _, leaf in leaves], allow_unused=True)

    by_layer: dict[str, GradientNorm] = {}
    for (layer, leaf), gradient in zip(leaves, leaf_gradients, strict=True):
        if gradient is None:
            continue
        so_far = by_layer.get(layer, GradientNorm(norm=0.0, elements=0))
        norm = float(gradient.to_dense().norm(dtype=torch.float64))
        by_layer[layer] = GradientNorm(math.hypot(so_far.norm, norm), so_far.elements + max(leaf.numel(), 1))
    return by_layer


def _zero_weights_that_learn(workload: Workload, gradients: dict[str, GradientNorm]) -> list[Tensor]:
    learning_layers = {layer for layer, gradient in gradients.items() if gradient.norm}
    return [
        parameter
        for name, parameter in workload.model.named_parameters()
        if not parameter.any() and "bias" not in name and _layer_of(name) in learning_layers
    ]


def _layer_of(parameter_name: str) -> str:
    return parameter_name.rpartition(".")[0]
