"""Tests a suspicion by running the reference again, with only the chosen ops rounded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.interception.recorded.block_calls import BlockCall
from numstab_core.backends.torch.isolation import generator_of, tf32_set
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.precision.operand_rounding import LayerRounder
from numstab_core.backends.torch.weights.lazy_tensors import extremes
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.ops.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import TF32
from numstab_core.results.vocabulary import Recipe


class RoundOnly(Interceptor):
    """Runs the reference with only these ops rounded, as the candidate rounded them. Blame's experiments use it.

    With `clip`, a result that would overflow is held at the format's largest value.
    """

    def __init__(self, precision: Precision, device: torch.device, ops: Iterable[OpRecord], clip: bool = False) -> None:
        super().__init__()
        self._precision = precision
        self._clip = clip
        self._format = precision.narrow
        self._dtype = dtype_of(precision.narrow)
        self._ops = {op.counterpart: op for op in ops if op.counterpart}
        self._emulation = UnderPrecision(replace(precision, recipe=Recipe.CAST), device)
        self._changed_batch = 0  # the last in which an op was rounded, counted from 1
        self._layers: LayerRounder | None = None

    @contextmanager
    def watching(self, model: nn.Module, prefix: str = "") -> Iterator[None]:
        quantised = {op.layer.name for op in self._ops.values() if op.layer}
        self._layers = None
        if quantised:
            layers = {name: formats for name, formats in self._precision.layers.items() if name in quantised}
            caches = {name: formats for name, formats in self._precision.caches.items() if name in quantised}
            self._layers = LayerRounder(replace(self._precision, layers=layers, caches=caches), model)
        with super().watching(model, prefix):
            yield

    def skipping(self, blocks: Iterable[BlockCall], device: torch.device) -> Callable[[Callable[..., Any], Batch], Any]:
        """A function for `around_blocks` that skips the blocks before a batch's first rounded op.

        Such a block only hands on the result that it had in the reference.
        """
        unchanged = (block for block in blocks if block.can_be_skipped and block.keys.isdisjoint(self._ops))
        ends = {block.before.position.modules[-1]: block.after for block in unchanged}

        def run(forward: Callable[..., Any], arguments: Batch) -> Any:
            position = self.position
            end = ends.get(position.modules[-1])
            if end is None or position.batch == self._changed_batch:
                return forward(*arguments.args, **arguments.kwargs)
            with self.paused():
                self.position = end.position
                generator_of(device).set_state(end.random_state)
                return end.values.mapped(lambda tensor: tensor.detach().clone()).args[0]

        return run

    def _round(self, tensor: Tensor, may_overflow: bool = True) -> Tensor:
        """Rounds a tensor to the format and widens it again, with the gradient of the identity."""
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
        op = self._ops.get(call.key)
        if op is None:
            return call.run()
        self._changed_batch = self._calls[""]
        call = (quantised.call if quantised else call).with_constants(op.epsilons)
        if self._format is TF32:
            with tf32_set(True):
                return self._emulation.execute(call.mapped(Tensor.float)) if op.inexact else call.run()
        if op.format == self._format and op.key == call.key and call.operands and _rounds_many_times(call, op):
            return self._run_in_format(call)
        if op.key == call.key and any(op.rounded_operands):
            call = self._with_rounded_operands(call, op.rounded_operands)
        result = call.run()
        if op.format != self._format:
            return result
        return call.with_value(result, lambda value: self._round(value, op.overflowed))

    def _with_rounded_operands(self, call: Call, are_rounded: tuple[bool, ...]) -> Call:
        flags = iter(are_rounded)

        def rounded_if_flagged(operand: Tensor) -> Tensor:
            is_rounded = next(flags, False)
            return self._round(operand) if is_rounded and operand is not call.target else operand

        return call.mapped(rounded_if_flagged)

    def _run_in_format(self, call: Call) -> Any:
        """Runs the op with the candidate's own kernel, and widens its result again."""
        wide = call.operands[0].dtype
        narrow_call = call.mapped(lambda tensor: tensor.to(self._dtype))
        result = self._emulation.execute(narrow_call)
        if call.target is not None and narrow_call.target is not None:
            return call.target.copy_(narrow_call.target)
        return narrow_call.with_value(
            result, lambda value: self._round(value.to(wide)) if self._clip else value.to(wide)
        )


def _rounds_many_times(call: Call, op: OpRecord) -> bool:
    """Whether rounding the op's result once would not reproduce its error.

    That holds for a chain of kernels, for an op on which the devices differ, and for any op that has lost far more than
    one rounding explains.
    """
    if call.rounds_inside or op.kernel:
        return True
    error = op.own
    step = 2.0**-op.format.precision
    has_other_cause = error.underflow_harm > error.harm / 2 or op.overflowed or any(op.rounded_operands)
    return error.noise > error.signal * step**2 and not has_other_cause
