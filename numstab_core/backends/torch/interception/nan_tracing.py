"""Follows each NaN and infinity of one run back to the op that made it, and tries that op in float64 to learn why."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.private import is_collective
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.engine.ops import op_names
from numstab_core.results.outputs.origins import Cause, NonFiniteOrigin
from numstab_core.results.sites import Site

_TO_FLOAT64 = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)
_REMEMBERED = 32  # ops, among which the one that made a zero is looked for
_MOST_STEPS_BACK = 4  # from an op that fails on a zero, to the op whose rounding made that zero


class _Badness(IntEnum):
    """How bad a tensor's worst value is. Masks hold -inf on purpose, so that is the mildest."""

    FINITE = 0
    NEGATIVE_INFINITY = 1
    POSITIVE_INFINITY = 2
    NAN = 3


class _Taint(NamedTuple):
    """What is known of a tensor that is not finite."""

    badness: _Badness
    made_at: int  # the number of the result in which its NaN or infinity first appeared
    origin: NonFiniteOrigin


def _badness(tensor: Tensor) -> _Badness:
    if not tensor.numel() or bool(tensor.isfinite().all()):
        return _Badness.FINITE
    if tensor.isnan().any():
        return _Badness.NAN
    return _Badness.POSITIVE_INFINITY if tensor.isposinf().any() else _Badness.NEGATIVE_INFINITY


def _worst(values: Iterable[Any]) -> _Badness:
    return max(map(_badness, filter(is_real, values)), default=_Badness.FINITE)


class NanTracer(Interceptor):
    """Watches a run, without changing it, to find the op that made a NaN or an infinity.

    After a forward pass, ask for the `origin_of` its output. After a backward pass, `in_backward` has the origin of
    the first gradient that was not finite. The training recorder replays a failed step under it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.in_backward: NonFiniteOrigin | None = None
        self._taints = WeakIdKeyDictionary()  # a _Taint for each tensor that is not finite
        self._recent: deque[tuple[Call, Tensor]] = deque(maxlen=_REMEMBERED)
        self._results_seen = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if is_collective(func):
            raise RuntimeError("the other ranks would not join in")
        return super().__torch_function__(func, types, args, kwargs)

    def origin_of(self, output: Any) -> NonFiniteOrigin | None:
        """Where the output's worst value came from, or the earliest of several. None if the output is finite."""
        taints: list[_Taint] = [self._taints[tensor] for tensor in tensors_in(output) if tensor in self._taints]
        if not taints:
            return None
        return max(taints, key=lambda taint: (taint.badness, -taint.made_at)).origin

    def handle(self, call: Call) -> Any:
        before = call.detached()
        # Of several tainted operands the worst counts, and of those the latest, since a mask is made early.
        taints = [self._taints[operand] for operand in call.operands if operand in self._taints]
        inherited = max(taints, key=lambda taint: (taint.badness, taint.made_at), default=None)
        result = call.run()
        values = [call.target] if call.target is not None else list(filter(is_real, tensors_in(result)))
        with torch.no_grad(), torch.autocast(values[0].device.type if values else "cpu", enabled=False):
            for value in values:
                self._note(before, value, inherited)
                if value.grad_fn is not None:
                    value.grad_fn.register_hook(partial(self._check_gradients, before))
        return result

    def _note(self, call: Call, value: Tensor, inherited: _Taint | None) -> None:
        self._results_seen += 1
        badness = _badness(value)
        if badness is _Badness.FINITE:
            self._taints.pop(value, None)
        else:
            self._taints[value] = self._taint_of(call, value, badness, inherited)
        self._recent.append((call, value.detach()))

    def _taint_of(self, call: Call, value: Tensor, badness: _Badness, inherited: _Taint | None) -> _Taint:
        """Decides whether a result that is not finite is the op's own doing, or comes from the operand `inherited`."""
        if inherited and inherited.badness > _Badness.NEGATIVE_INFINITY:
            return inherited._replace(badness=badness)
        origin = self._origin_in(call, value, badness)
        if origin is None:
            if inherited:
                return inherited._replace(badness=badness)
            origin = NonFiniteOrigin(call.key.site, Cause.GIVEN)
        elif inherited and origin.cause is Cause.MASKED and inherited.origin.cause is not Cause.FILLED:
            # A -inf that an op then cannot take is its own fault only if nothing but a mask put it there.
            origin = inherited.origin
        return _Taint(badness, self._results_seen, origin)

    def _origin_in(self, call: Call, value: Tensor, badness: _Badness) -> NonFiniteOrigin | None:
        """Why this op gave a result that is not finite. None if it only hands on what it was given."""
        site = call.key.site
        format = format_of_dtype(value.dtype).name
        worst_operand = _worst(call.operands)
        if worst_operand > _Badness.NEGATIVE_INFINITY:
            return None
        true = _in_float64(call, value)
        if true is not None:
            overflowed = ~value.isfinite() & true.isfinite()
            if overflowed.any():
                if call.op in op_names.GROWING:
                    overflowed |= true.isposinf()
                return NonFiniteOrigin(site, Cause.OVERFLOW, format, value=float(true[overflowed].abs().max()))
        if worst_operand is _Badness.NEGATIVE_INFINITY:
            return NonFiniteOrigin(site, Cause.MASKED, format) if badness > worst_operand else None
        if any(map(math.isnan, call.constants)):
            return NonFiniteOrigin(site, Cause.CONSTANT, format)
        if not all(map(math.isfinite, call.constants)):
            return NonFiniteOrigin(site, Cause.FILLED, format)
        if true is not None and true.isinf().any() and call.op in op_names.GROWING:
            return NonFiniteOrigin(site, Cause.OVERFLOW, format, value=math.inf)
        return self._outside_its_domain(call, format, [~value.isfinite()])

    def _outside_its_domain(self, call: Call, format: str, failures: list[Tensor]) -> NonFiniteOrigin:
        """The origin for an op that cannot take one of its operand's values, with that value.

        `failures` say which elements of the op's results, or of its gradients, are not finite.
        """
        divisor = call.argument(1, "other") if call.op in op_names.DIVISIONS else None
        if isinstance(divisor, int | float) and divisor == 0:
            return NonFiniteOrigin(call.key.site, Cause.DOMAIN, format, value=0.0)
        operands = call.operands[-1:] if call.op in op_names.DIVISIONS else call.operands[:1]
        if not operands or not operands[0].numel():
            return NonFiniteOrigin(call.key.site, Cause.DOMAIN, format)
        operand = operands[0]
        failed = next((mask for mask in failures if mask.shape == operand.shape), None)
        if failed is None:  # the elements cannot be matched up, so the one nearest to 0 is suspected
            flat = operand.flatten()
            value = float(flat[flat.abs().argmin()])
        else:
            value = float(operand[failed][0])
        rounded_in = self._rounded_to(operand, value) if abs(value) in (0, 1) else None
        return NonFiniteOrigin(call.key.site, Cause.DOMAIN, format, value=value, rounded_in=rounded_in)

    def _rounded_to(self, operand: Tensor, value: float) -> Site | None:
        """The earlier op that rounded the operand to exactly this value, where float64 gives another."""
        for _ in range(_MOST_STEPS_BACK):
            maker = next((call for call, result in reversed(self._recent) if result.is_set_to(operand)), None)
            if maker is None or not maker.operands:
                return None
            true = _in_float64(maker, operand)
            if true is not None and ((operand == value) & (true != value)).any():
                return maker.key.site
            operand = maker.operands[0]
        return None

    def _check_gradients(self, call: Call, sent: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        """A backward hook. It notes the first op that receives finite gradients and sends on others."""
        if self.in_backward is not None or _worst(sent) is _Badness.FINITE or _worst(received) > _Badness.FINITE:
            return
        failures = [~gradient.isfinite() for gradient in filter(is_real, sent) if _badness(gradient) > _Badness.FINITE]
        origin = self._outside_its_domain(call, format_of_dtype(received[0].dtype).name, failures)
        self.in_backward = replace(origin, cause=Cause.SLOPE)


def _in_float64(call: Call, like: Tensor) -> Tensor | None:
    """The op's result in float64, with the shape of `like`. None if the op, or the device, has no such form."""
    if call.op in op_names.RANDOM:
        return None
    try:
        wide = call.mapped(lambda tensor: tensor.to(torch.float64, copy=True), _TO_FLOAT64)
        true = wide.operands[0] if call.op in op_names.CASTS and wide.operands else wide.value(wide.run())
    except (RuntimeError, TypeError, ValueError):  # how torch refuses a type, or a size that does not fit in memory
        return None
    return true if true is not None and true.shape == like.shape else None
