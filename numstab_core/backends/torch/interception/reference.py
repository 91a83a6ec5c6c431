"""The independent full-precision run: each op's values, and how much each of them matters to the output."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from numstab_core.backends.torch.interception.intercept import Call, Interceptor, storage_of
from numstab_core.backends.torch.tree import is_real
from numstab_core.backends.torch.workload import Subject, forward, fresh
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.execution import op_names
from numstab_core.execution.records import OpKey
from numstab_core.models.tasks.scoring import Scorer, picked


@dataclass(eq=False)
class ReferenceValue:
    value: Tensor
    edge: GradientEdge | None = None
    gradient: Tensor | None = None  # None if no differentiable path leads to the output


@dataclass(frozen=True)
class Reference:
    ops: dict[OpKey, ReferenceValue]
    judge: Scorer
    differentiable: bool


class _Recorder(Interceptor):
    """Keeps each op's values without copying them, until an in-place op is about to overwrite them."""

    def __init__(self, differentiate: bool) -> None:
        super().__init__()
        self.ops: dict[OpKey, ReferenceValue] = {}
        self._differentiate = differentiate
        self._by_storage: defaultdict[int, list[ReferenceValue]] = defaultdict(list)
        self._zero = torch.zeros((), requires_grad=True)

    def hold(self, tensor: Tensor) -> ReferenceValue:
        held = ReferenceValue(tensor.detach())
        if is_real(tensor):
            self._by_storage[storage_of(tensor)].append(held)
        return held

    def handle(self, call: Call) -> Any:
        if call.target is not None:
            for held in self._by_storage.pop(storage_of(call.target), []):
                held.value = held.value.clone()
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
        held = self.ops[call.key] = self.hold(value)
        held.edge = get_gradient_edge(value) if value.requires_grad else None
        return result


def _record(subject: Subject, device: torch.device, differentiate: bool) -> Reference:
    recorder, copy = _Recorder(differentiate), fresh(subject)
    copy.model.requires_grad_(False)
    # Saved tensors are held in the same way, so in-place ops that autograd would refuse are fine.
    with torch.set_grad_enabled(differentiate), saved_tensors_hooks(recorder.hold, lambda held: held.value):
        outputs = forward(copy, device, recorder)
        values = picked(outputs, subject.batches)
    judge = Scorer(outputs, subject.batches)
    connected = [held for held in recorder.ops.values() if held.edge]
    ends = [(value, probe) for value, probe in zip(values, judge.probe(), strict=True) if value.requires_grad]
    if ends and connected:
        edges: list[Any] = [held.edge for held in connected]
        gradients = torch.autograd.grad(
            [end for end, _ in ends], edges, [probe for _, probe in ends], allow_unused=True
        )
        for held, gradient in zip(connected, gradients, strict=True):
            held.edge, held.gradient = None, gradient
    return Reference(recorder.ops, judge, bool(ends))


def record_reference(subject: Subject, device: torch.device) -> Reference:
    try:
        return _record(subject, device, differentiate=True)
    except Exception:  # it may only be that the model cannot be differentiated, as when it calls .numpy()
        try:
            return _record(subject, device, differentiate=False)
        except NumstabError:
            raise
        except Exception as error:
            raise NumstabError(f"The model fails on these inputs at full precision: {one_line(error)}") from error
