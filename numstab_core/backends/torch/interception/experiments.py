"""Tests a suspicion by running the reference again, with only the chosen ops rounded."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.execution.records import OpRecord
from numstab_core.numerics.formats import Format


class Rounding(Interceptor):
    def __init__(self, format: Format, ops: Iterable[OpRecord], clip: bool = False) -> None:
        super().__init__()
        self._format, self._dtype, self._clip = format, dtype_of(format), clip
        self._ops = {op.counterpart: op for op in ops if op.counterpart}

    def _round(self, tensor: Tensor, may_overflow: bool = True) -> Tensor:
        """With the gradient of the identity."""
        exact = tensor.detach()
        rounded = exact.to(self._dtype).to(tensor.dtype)
        if may_overflow and self._clip:
            rounded = rounded.clamp(-self._format.largest, self._format.largest)
        elif not may_overflow and rounded.min() == -torch.inf:
            # The reference's masks hold its own finfo.min, which the real run never saw.
            rounded = torch.where(rounded.isinf(), exact, rounded)
        if torch.is_grad_enabled() and tensor.requires_grad:
            return tensor + (rounded - exact).nan_to_num(0, torch.inf, -torch.inf)
        return rounded

    def handle(self, call: Call) -> Any:
        if (op := self._ops.get(call.key)) is None:
            return call.run()
        if call.rounds_inside and op.format == self._format:
            low, wide = call.mapped(lambda t: t.to(self._dtype)), call.operands[0].dtype
            return low.with_value(low.run(), lambda value: value.to(wide))
        if op.key == call.key and any(op.rounded_operands):
            flags = iter(op.rounded_operands)
            call = call.mapped(lambda t: self._round(t) if next(flags, False) and t is not call.target else t)
        result = call.run()
        if op.format != self._format:
            return result
        return call.with_value(result, lambda value: self._round(value, op.overflowed))
