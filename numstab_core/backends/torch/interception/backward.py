"""A backward pass that keeps each op's and each parameter's gradient."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.precision.emulation import UnderPrecision, switches_for
from numstab_core.backends.torch.private import version_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Workload, forward, fresh
from numstab_core.engine.executable import Objective
from numstab_core.engine.op_records import GradientKey, GradientRecord
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import difference
from numstab_core.numerics.summarise import summarise

Gradients = dict[GradientKey, Tensor]


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _fetch(kept: tuple[Tensor, int]) -> Tensor:
    if version_of(kept[0]) != kept[1]:  # torch leaves this check to whoever sets hooks
        raise RuntimeError("a tensor that the backward pass needs has been modified in place")
    return kept[0]


class _Collector(Interceptor):
    """Lets `inner` run the ops, and collects the gradient of each result."""

    def __init__(self, inner: Interceptor) -> None:
        super().__init__()
        self.gradients: dict[GradientKey, Tensor | None] = {}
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


def gradients_of(workload: Workload, device: torch.device, objective: Objective, inner: Interceptor) -> Gradients:
    """In the order of the backward pass: the ops from last to first, then the parameters and inputs."""
    copy, collector = fresh(workload), _Collector(inner)
    if not any(parameter.requires_grad for parameter in copy.model.parameters()):
        copy.model.requires_grad_()
    leaves: dict[str, Tensor] = dict(copy.model.named_parameters())
    with torch.enable_grad():
        for index, tensor in enumerate(filter(is_real, tensors_in(copy.batches))):
            leaves[f"input {index}"] = joined(tensor)
        with switches_for(inner.precision, device) if isinstance(inner, UnderPrecision) else nullcontext():
            outputs = forward(copy, device, collector)
        total = objective(outputs)
    total.backward()
    found = dict(reversed(collector.gradients.items())) | {name: leaf.grad for name, leaf in leaves.items()}
    return {key: gradient for key, gradient in found.items() if gradient is not None}


def joined(tensor: Tensor) -> Tensor:
    """Puts an input into the autograd graph behind a leaf, since the model may not modify a leaf itself."""
    leaf = tensor.detach().clone().requires_grad_()
    tensor.copy_(leaf)
    return leaf


def gradient_records(reference: Gradients, candidate: Gradients) -> Iterator[GradientRecord]:
    for key, gradient in candidate.items():
        if key in reference and reference[key].shape == gradient.shape and gradient.numel():
            x, y = (as_array(each.to_dense()).ravel() for each in (reference[key], gradient))
            shape, format = tuple(gradient.shape), format_of_dtype(gradient.dtype)
            yield GradientRecord(key, shape, format, summarise(y).values, summarise(x).values, difference(x, y, format))
