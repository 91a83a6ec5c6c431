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
from numstab_core.engine.ops.op_records import GradientKey, GradientRecord
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import difference
from numstab_core.numerics.summarise import summarise

Gradients = dict[GradientKey, Tensor]


def _save(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _load_saved(saved: tuple[Tensor, int]) -> Tensor:
    tensor, version = saved
    if version_of(tensor) != version:  # torch leaves this check to whoever sets hooks
        raise RuntimeError("a tensor that the backward pass needs has been modified in place")
    return tensor


class _Collector(Interceptor):
    """Lets `inner` run the ops, and collects the gradient of each result."""

    def __init__(self, inner: Interceptor) -> None:
        super().__init__()
        self.gradients: dict[GradientKey, Tensor | None] = {}
        self._inner = inner

    def handle(self, call: Call) -> Any:
        # Saving tensors here overrides activation checkpointing, which would run the op again without `inner`.
        with saved_tensors_hooks(_save, _load_saved):
            result = self._inner.handle(call)
        value = call.value(result)
        if value is not None and value.grad_fn and not call.is_view(value):
            self.gradients[call.key] = None
            value.register_hook(partial(self.gradients.__setitem__, call.key))
        return result


def gradients_of(workload: Workload, device: torch.device, objective: Objective, inner: Interceptor) -> Gradients:
    """Runs a forward pass through `inner` and then a backward pass, on a copy, and returns all the gradients.

    They are in the order of the backward pass: the ops from last to first, then the parameters and inputs.
    """
    copy = fresh(workload)
    collector = _Collector(inner)
    if not any(parameter.requires_grad for parameter in copy.model.parameters()):
        copy.model.requires_grad_()
    leaves: dict[str, Tensor] = dict(copy.model.named_parameters())
    with torch.enable_grad():
        for index, tensor in enumerate(filter(is_real, tensors_in(copy.batches))):
            leaves[f"input {index}"] = leaf_behind(tensor)
        with switches_for(inner.precision, device) if isinstance(inner, UnderPrecision) else nullcontext():
            outputs = forward(copy, device, collector)
        total = objective(outputs)
    total.backward()
    gradients = dict(reversed(collector.gradients.items())) | {name: leaf.grad for name, leaf in leaves.items()}
    return {key: gradient for key, gradient in gradients.items() if gradient is not None}


def leaf_behind(tensor: Tensor) -> Tensor:
    """Puts an input into the autograd graph behind a leaf, since the model may not modify a leaf itself."""
    leaf = tensor.detach().clone().requires_grad_()
    tensor.copy_(leaf)
    return leaf


def gradient_records(reference: Gradients, candidate: Gradients) -> Iterator[GradientRecord]:
    """Measures each of the candidate's gradients against the reference's, where that has one of the same shape."""
    for key, gradient in candidate.items():
        if key not in reference or reference[key].shape != gradient.shape or not gradient.numel():
            continue
        expected = as_array(reference[key].to_dense()).ravel()
        actual = as_array(gradient.to_dense()).ravel()
        format = format_of_dtype(gradient.dtype)
        yield GradientRecord(
            key=key,
            shape=tuple(gradient.shape),
            format=format,
            values=summarise(actual).values,
            reference=summarise(expected).values,
            accumulated=difference(expected, actual, format),
        )
