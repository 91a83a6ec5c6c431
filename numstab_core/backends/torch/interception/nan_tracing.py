"""Follows each NaN and infinity of one run back to the op that made it, and tries that op in float64 to learn why."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.private import is_collective
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.engine import op_names
from numstab_core.results.origins import Cause, NonFiniteOrigin

_NARROW = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)
_REMEMBERED = 32  # ops, among which the one that made a zero is looked for
_MOST_STEPS_BACK = 4
_FINITE, _BELOW, _ABOVE, _NAN = range(4)  # how bad a tensor's worst value is. Masks hold -inf on purpose.


def _badness(tensor: Tensor) -> int:
    if not tensor.numel() or bool(tensor.isfinite().all()):
        return _FINITE
    return _NAN if tensor.isnan().any() else _ABOVE if tensor.isposinf().any() else _BELOW


class OriginFinder(Interceptor):
    """Changes no op. After a run, `origin_of` its output; after a backward pass, `in_backward`."""

    def __init__(self) -> None:
        super().__init__()
        self.in_backward: NonFiniteOrigin | None = None
        self._origins = WeakIdKeyDictionary()  # of each tensor that is not finite: how bad, when, and from where
        self._recent: deque[tuple[Call, Tensor]] = deque(maxlen=_REMEMBERED)
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if is_collective(func):
            raise RuntimeError("the other ranks would not join in")
        return super().__torch_function__(func, types, args, kwargs)

    def origin_of(self, output: Any) -> NonFiniteOrigin | None:
        found = [self._origins[tensor] for tensor in tensors_in(output) if tensor in self._origins]
        return max(found, key=lambda each: (each[0], -each[1]))[2] if found else None

    def handle(self, call: Call) -> Any:
        before = call.detached()
        # Of several spoilt operands the worst counts, and of those the latest, since a mask is made early.
        inherited = max(
            (self._origins[x] for x in call.operands if x in self._origins), key=lambda e: e[:2], default=None
        )
        result = call.run()
        values = [call.target] if call.target is not None else list(filter(is_real, tensors_in(result)))
        with torch.no_grad(), torch.autocast(values[0].device.type if values else "cpu", enabled=False):
            for value in values:
                self._note(before, value, inherited)
                if value.grad_fn is not None:
                    value.grad_fn.register_hook(partial(self._on_the_way_back, before))
        return result

    def _note(self, call: Call, value: Tensor, inherited: tuple[int, int, NonFiniteOrigin] | None) -> None:
        self._count += 1
        if not (badness := _badness(value)):
            self._origins.pop(value, None)
        else:
            own = None if inherited and inherited[0] > _BELOW else self._own_origin(call, value, badness)
            found = own or (inherited[2] if inherited else NonFiniteOrigin(call.key.site, Cause.GIVEN))
            # A -inf that an op then cannot take is its own fault only if nothing but a mask put it there.
            if inherited and own and own.cause is Cause.MASKED and inherited[2].cause is not Cause.FILLED:
                found = inherited[2]
            self._origins[value] = badness, self._count if own or not inherited else inherited[1], found
        self._recent.append((call, value.detach()))

    def _own_origin(self, call: Call, value: Tensor, badness: int) -> NonFiniteOrigin | None:
        """None if it only hands on what it was given."""
        site, format, given = (
            call.key.site,
            format_of_dtype(value.dtype).name,
            max(map(_badness, call.operands), default=0),
        )
        if given > _BELOW:
            return None
        if (true := _in_float64(call, value)) is not None and (beyond := ~value.isfinite() & true.isfinite()).any():
            beyond |= true.isposinf() & (call.op in op_names.GROWING)
            return NonFiniteOrigin(site, Cause.OVERFLOW, format, float(true[beyond].abs().max()))
        if given:
            return NonFiniteOrigin(site, Cause.MASKED, format) if badness > _BELOW else None
        if not all(map(math.isfinite, call.constants)):
            return NonFiniteOrigin(site, Cause.FILLED, format)
        if true is not None and true.isinf().any() and call.op in op_names.GROWING:
            return NonFiniteOrigin(site, Cause.OVERFLOW, format, math.inf)
        return self._outside_its_domain(call, format, lambda x: ~value.isfinite() if x.shape == value.shape else None)

    def _outside_its_domain(
        self, call: Call, format: str, spoilt: Callable[[Tensor], Tensor | None]
    ) -> NonFiniteOrigin:
        operands = call.operands[-1:] if call.op in op_names.DIVISIONS else call.operands[:1]
        if not operands or not operands[0].numel():
            return NonFiniteOrigin(call.key.site, Cause.DOMAIN, format)
        operand = operands[0]
        where = spoilt(operand)
        near = operand.flatten() if where is None or not where.any() else operand[where]
        value = float(near[near.abs().argmin()] if where is None else near[0])
        maker = self._rounded_to(operand, value) if abs(value) in (0, 1) else None
        return NonFiniteOrigin(call.key.site, Cause.DOMAIN, format, value, maker)

    def _rounded_to(self, operand: Tensor, value: float) -> Any:
        """The op before it that gave exactly this value, where float64 gives another."""
        for _ in range(_MOST_STEPS_BACK):
            makers = (call for call, made in reversed(self._recent) if made.is_set_to(operand))
            if (call := next(makers, None)) is None or not call.operands:
                return None
            if (true := _in_float64(call, operand)) is not None and ((operand == value) & (true != value)).any():
                return call.key.site
            operand = call.operands[0]
        return None

    def _on_the_way_back(self, call: Call, sent: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        def worst(gradients: tuple[Any, ...]) -> int:
            return max(map(_badness, filter(is_real, gradients)), default=_FINITE)

        if self.in_backward is None and worst(sent) and not worst(received):
            spoilt = [~each.isfinite() for each in sent if is_real(each) and _badness(each)]
            found = self._outside_its_domain(
                call,
                format_of_dtype(received[0].dtype).name,
                lambda x: next((s for s in spoilt if s.shape == x.shape), None),
            )
            self.in_backward = replace(found, cause=Cause.SLOPE)


def _in_float64(call: Call, like: Tensor) -> Tensor | None:
    """None if the op, or the device, has no such form."""
    if call.op in op_names.RANDOM:
        return None
    try:
        wide = call.mapped(lambda tensor: tensor.to(torch.float64, copy=True), _NARROW)
        true = wide.operands[0] if call.op in op_names.CASTS and wide.operands else wide.value(wide.run())
    except (RuntimeError, TypeError, ValueError):  # how torch refuses a type, or a size that does not fit in memory
        return None
    return true if true is not None and true.shape == like.shape else None
