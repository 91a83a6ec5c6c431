"""Tests a suspicion by running the reference again, with only the chosen ops rounded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.interception.block_calls import BlockCall
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.isolation import generator_of, tf32_set
from numstab_core.backends.torch.lazy_tensors import extremes
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.precision.operand_rounding import LayerRounder
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import TF32
from numstab_core.results.vocabulary import Recipe


class RoundOnly(Interceptor):
    def __init__(self, precision: Precision, device: torch.device, ops: Iterable[OpRecord], clip: bool = False) -> None:
        super().__init__()
        self._precision, self._clip = precision, clip
        self._format, self._dtype = precision.narrow, dtype_of(precision.narrow)
        self._ops = {op.counterpart: op for op in ops if op.counterpart}
        self._real = UnderPrecision(replace(precision, recipe=Recipe.CAST), device)
        self._changed_batch = 0  # the last in which an op was rounded, counted from 1
        self._layers: LayerRounder | None = None

    @contextmanager
    def watching(self, model: nn.Module, prefix: str = "") -> Iterator[None]:
        quantised = {op.layer.name for op in self._ops.values() if op.layer}
        layers = {name: formats for name, formats in self._precision.layers.items() if name in quantised}
        caches = {name: formats for name, formats in self._precision.caches.items() if name in quantised}
        self._layers = (
            LayerRounder(replace(self._precision, layers=layers, caches=caches), model) if quantised else None
        )
        with super().watching(model, prefix):
            yield

    def skipping(self, blocks: Iterable[BlockCall], device: torch.device) -> Callable[[Callable[..., Any], Batch], Any]:
        """For `around_blocks`. Before a batch's first rounded op, a block only hands on the reference's result."""
        unchanged = (block for block in blocks if block.can_be_skipped and block.keys.isdisjoint(self._ops))
        ends = {block.before.position.modules[-1]: block.after for block in unchanged}

        def run(forward: Callable[..., Any], arguments: Batch) -> Any:
            here = self.position
            if here.batch == self._changed_batch or (end := ends.get(here.modules[-1])) is None:
                return forward(*arguments.args, **arguments.kwargs)
            with self.paused():
                self.position = end.position
                generator_of(device).set_state(end.random_state)
                return end.values.mapped(lambda tensor: tensor.detach().clone()).args[0]

        return run

    def _round(self, tensor: Tensor, may_overflow: bool = True) -> Tensor:
        """With the gradient of the identity."""
        exact = tensor.detach()
        rounded = exact.to(self._dtype).to(tensor.dtype)
        if may_overflow and self._clip:
            rounded = rounded.clamp(-self._format.largest, self._format.largest)
        elif not may_overflow and extremes(rounded)[0] == -torch.inf:
            # The reference's masks hold its own finfo.min, which the real run never saw.
            rounded = torch.where(rounded.isinf(), exact, rounded)
        if torch.is_grad_enabled() and tensor.requires_grad:
            return tensor + (rounded - exact).nan_to_num(0, torch.inf, -torch.inf)
        return rounded

    def handle(self, call: Call) -> Any:
        quantised = self._layers.rounded(call) if self._layers else None
        if (op := self._ops.get(call.key)) is None:
            return call.run()
        self._changed_batch = self._calls[""]
        call = (quantised.call if quantised else call).with_constants(op.epsilons)
        if self._format is TF32:
            with tf32_set(True):
                return self._real.execute(call.mapped(Tensor.float)) if op.inexact else call.run()
        if op.format == self._format and op.key == call.key and call.operands and _rounds_many_times(call, op):
            return self._replayed(call)
        if op.key == call.key and any(op.rounded_operands):
            flags = iter(op.rounded_operands)
            call = call.mapped(lambda t: self._round(t) if next(flags, False) and t is not call.target else t)
        result = call.run()
        if op.format != self._format:
            return result
        return call.with_value(result, lambda value: self._round(value, op.overflowed))

    def _replayed(self, call: Call) -> Any:
        """With the candidate's own kernel."""
        low, wide = call.mapped(lambda tensor: tensor.to(self._dtype)), call.operands[0].dtype
        result = self._real.execute(low)
        if call.target is not None and low.target is not None:
            return call.target.copy_(low.target)
        return low.with_value(result, lambda value: value.to(wide))


def _rounds_many_times(call: Call, op: OpRecord) -> bool:
    """A chain of kernels does, and so does any op that has lost far more than one rounding of its result explains."""
    own, step = op.own, 2.0**-op.format.precision
    is_lossy = own.noise > own.signal * step**2 and not (own.underflow_harm > own.harm / 2 or op.overflowed)
    return call.rounds_inside or (is_lossy and not any(op.rounded_operands))
