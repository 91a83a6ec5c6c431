"""The independent full-precision run: each op's values, and how much each of them matters to the output."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from numstab_core.backends.torch.interception.intercept import Call, Interceptor, storage_of
from numstab_core.backends.torch.tree import is_real
from numstab_core.backends.torch.workload import Workload, forward, fresh
from numstab_core.execution import op_names
from numstab_core.execution.records import OpKey
from numstab_core.execution.runner import Outputs, Probe


@dataclass(eq=False)
class ReferenceValue:
    value: Tensor
    edge: GradientEdge | None = None
    gradient: Tensor | None = None  # None if no differentiable path leads to the output


class _ValueKeeper(Interceptor):
    """Keeps each op's values without copying them, until an in-place op is about to overwrite them."""

    def __init__(self, differentiate: bool) -> None:
        super().__init__()
        self.ops: dict[OpKey, ReferenceValue] = {}
        self._differentiate = differentiate
        self._by_storage: defaultdict[int, list[ReferenceValue]] = defaultdict(list)
        self._zero = torch.zeros((), requires_grad=True)

    def keep(self, tensor: Tensor) -> ReferenceValue:
        kept = ReferenceValue(tensor.detach())
        if is_real(tensor):
            self._by_storage[storage_of(tensor)].append(kept)
        return kept

    def handle(self, call: Call) -> Any:
        if call.target is not None:
            for kept in self._by_storage.pop(storage_of(call.target), []):
                kept.value = kept.value.clone()
        # An error travels on through no_grad and detach, so here the gradient does too.
        with torch.set_grad_enabled(self._differentiate):
            result = call.args[0].view_as(call.args[0]) if call.op in ("detach", "data") else call.run()
            value = call.value(result)
            if value is None or (call.is_view(value) and call.op not in op_names.CASTS):
                return result
            if self._differentiate and not value.requires_grad and not call.is_view(value):
                result = call.with_value(result, lambda tensor: tensor + self._zero)
                value = call.value(result)
                assert value is not None
        kept = self.ops[call.key] = self.keep(value)
        kept.edge = get_gradient_edge(value) if value.requires_grad else None
        return result


def record_ops(
    workload: Workload, device: torch.device, probe: Probe | None
) -> tuple[Outputs, dict[OpKey, ReferenceValue], bool]:
    """The outputs, each op's values, and whether the probe gave those gradients."""
    keeper, copy = _ValueKeeper(probe is not None), fresh(workload)
    copy.model.requires_grad_(False)
    # Saved tensors are kept in the same way, so in-place ops that autograd would refuse are fine.
    with torch.set_grad_enabled(probe is not None), saved_tensors_hooks(keeper.keep, lambda kept: kept.value):
        outputs = forward(copy, device, keeper)
        ends = [(value, gradient) for value, gradient in (probe(outputs) if probe else ()) if value.requires_grad]
    if ends and (connected := [kept for kept in keeper.ops.values() if kept.edge]):
        edges: list[Any] = [kept.edge for kept in connected]
        values, probes = zip(*ends, strict=True)
        for kept, gradient in zip(
            connected, torch.autograd.grad(values, edges, probes, allow_unused=True), strict=True
        ):
            kept.edge, kept.gradient = None, gradient
    return outputs, keeper.ops, bool(ends)
