"""Runs a model in fp32 whatever its code asks for, and follows its ops to the first that another model lacks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.pairing.activation_cache import likeness_db, sample_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.engine.module_names import inside
from numstab_core.results.sites import Site

_NARROW = (torch.float16, torch.bfloat16)


@dataclass(eq=False)
class Op:
    site: Site
    constants: tuple[float, ...]
    settings: tuple[str, ...]  # its other plain arguments, and the shape of its result
    samples: list[tuple[int, Tensor]]  # of its result and of the views that were taken of that, each with its size
    inputs: list["Op"]
    number: int


class ForceWide(Interceptor):
    """Without 16 bits, what is left of a difference is mathematics. The ops inside `followed` are kept."""

    def __init__(self, wide: torch.dtype, followed: Collection[str] = ()) -> None:
        super().__init__()
        self.has_narrowed = False
        self.autocast: torch.dtype | None = None  # if the model turns that on
        self.ops: list[Op] = []
        self.makers = WeakIdKeyDictionary()
        self._wide, self._followed = wide, followed

    def handle(self, call: Call) -> Any:
        named = any(value in _NARROW for value in (*call.args, *call.kwargs.values()) if isinstance(value, torch.dtype))
        narrows = named or call.op in ("half", "bfloat16") or any(each.dtype in _NARROW for each in call.operands)
        self.has_narrowed |= narrows or torch.is_autocast_enabled("cpu")
        if narrows and not call.in_place:
            call = call.mapped(
                lambda t: t.to(self._wide) if t.dtype in _NARROW else t, dict.fromkeys(_NARROW, self._wide)
            )
        if torch.is_autocast_enabled("cpu"):
            self.autocast = torch.get_autocast_dtype("cpu")
            with torch.autocast("cpu", enabled=False):
                result = call.run()
        else:
            result = call.args[0].to(self._wide) if call.op in ("half", "bfloat16") else call.run()
        if any(inside(call.key.site.module, name) for name in self._followed):
            self._follow(call, result)
        return result

    def _follow(self, call: Call, result: Any) -> None:
        if (value := call.value(result)) is None:
            return
        inputs = [maker for operand in call.operands if (maker := self.makers.get(operand))]
        if not call.is_view(value):
            inputs = [
                Op(
                    call.key.site,
                    call.constants,
                    (*_settings(call), f"a result of {list(value.shape)}"),
                    [],
                    inputs,
                    len(self.ops),
                )
            ]
            self.ops += inputs
        for tensor in {value, *filter(is_real, tensors_in(result))} if inputs else ():
            self.makers[tensor] = inputs[0]
            inputs[0].samples.append((tensor.numel(), sample_of(tensor)))


def _settings(call: Call) -> list[str]:
    plain = (int, str)
    named = [f"{name}={value!r:.40}" for name, value in call.kwargs.items() if isinstance(value, plain)]
    return [f"{value!r:.40}" for value in call.args if isinstance(value, plain)] + named


def first_without_a_twin(last: Op | None, others: Iterable[Op], same_db: float) -> Op | None:
    """Of the ops that lead to `last`, the earliest whose values no op of the other side has, nor any op between."""
    by_size: dict[int, list[Tensor]] = {}
    for size, sample in (each for op in others for each in op.samples):
        by_size.setdefault(size, []).append(sample)
    lone, seen, pending = [], set(), [last] if last else []
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            if not any(
                likeness_db(other, own) >= same_db for size, own in op.samples for other in by_size.get(size, ())
            ):
                lone.append(op)
                pending += op.inputs
    return min(lone, key=lambda op: op.number, default=None)
