"""Tests a suspicion by running the reference again, with only the chosen ops rounded."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.precision.emulation import Recipe
from numstab_core.execution.records import OpRecord


class Rounding(Interceptor):
    def __init__(self, recipe: Recipe, steps: Iterable[OpRecord], clip: bool = False) -> None:
        super().__init__()
        self._recipe, self._clip = recipe, clip
        self._steps = {step.counterpart: step for step in steps if step.counterpart}

    def _round(self, tensor: Tensor, may_overflow: bool = True) -> Tensor:
        """With the gradient of the identity."""
        exact = tensor.detach()
        rounded = exact.to(self._recipe.dtype).to(tensor.dtype)
        if may_overflow and self._clip:
            rounded = rounded.clamp(-self._recipe.format.largest, self._recipe.format.largest)
        elif not may_overflow and rounded.min() == -torch.inf:
            # The reference's masks hold its own finfo.min, which the real run never saw.
            rounded = torch.where(rounded.isinf(), exact, rounded)
        if torch.is_grad_enabled() and tensor.requires_grad:
            return tensor + (rounded - exact).nan_to_num(0, torch.inf, -torch.inf)
        return rounded

    def handle(self, call: Call) -> Any:
        if (step := self._steps.get(call.key)) is None:
            return call.run()
        if call.rounds_inside and step.format == self._recipe.format:
            low, wide = call.mapped(lambda t: t.to(self._recipe.dtype)), call.operands[0].dtype
            return low.with_value(low.run(), lambda value: value.to(wide))
        if step.key == call.key and any(step.rounded_operands):
            flags = iter(step.rounded_operands)
            call = call.mapped(lambda t: self._round(t) if next(flags, False) and t is not call.target else t)
        result = call.run()
        if step.format != self._recipe.format:
            return result
        overflows = bool(step.own.overflow or step.own.hidden_overflow)
        return call.with_value(result, lambda value: self._round(value, overflows))
