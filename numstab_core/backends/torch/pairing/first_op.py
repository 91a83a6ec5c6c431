"""Runs a model in fp32 whatever its code asks for, and follows its ops to the first that another model lacks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.devices import DTYPES_OF_16_BITS
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.pairing.activation_cache import likeness_db, sample_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.engine.module_names import inside
from numstab_core.results.sites import Site


@dataclass(eq=False)
class RecordedOp:
    """One op that ran inside a followed module, with enough of its result to find the same values elsewhere."""

    site: Site
    constants: tuple[float, ...]
    settings: tuple[str, ...]  # its other plain arguments, and the shape of its result
    samples: list[tuple[int, Tensor]]  # of its result and of the views that were taken of that, each with its size
    inputs: list["RecordedOp"]
    number: int  # in the order of execution


class ForceWide(Interceptor):
    """Runs every op in the `wide` type, even where the model's code asks for 16 bits.

    Any difference that is left between two models is then one of mathematics. It also records the ops inside the
    modules `followed`, for `first_without_a_twin`.
    """

    def __init__(self, wide: torch.dtype, followed: Collection[str] = ()) -> None:
        super().__init__()
        self.has_narrowed = False  # whether the model's code has asked for 16 bits
        self.autocast: torch.dtype | None = None  # if the model turns that on
        self.ops: list[RecordedOp] = []
        self.makers = WeakIdKeyDictionary()  # from a tensor to the recorded op that made it
        self._wide = wide
        self._followed = followed

    def handle(self, call: Call) -> Any:
        arguments = (*call.args, *call.kwargs.values())
        names_narrow_type = any(value in DTYPES_OF_16_BITS for value in arguments if isinstance(value, torch.dtype))
        is_narrow_cast = call.op in ("half", "bfloat16")
        narrows = (
            names_narrow_type or is_narrow_cast or any(operand.dtype in DTYPES_OF_16_BITS for operand in call.operands)
        )
        self.has_narrowed |= narrows or torch.is_autocast_enabled("cpu")
        if narrows and not call.in_place:
            call = call.mapped(self._widened, dict.fromkeys(DTYPES_OF_16_BITS, self._wide))
        if torch.is_autocast_enabled("cpu"):
            self.autocast = torch.get_autocast_dtype("cpu")
            with torch.autocast("cpu", enabled=False):
                result = call.run()
        elif is_narrow_cast:
            result = call.args[0].to(self._wide)
        else:
            result = call.run()
        if any(inside(call.key.site.module, name) for name in self._followed):
            self._record(call, result)
        return result

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._wide) if tensor.dtype in DTYPES_OF_16_BITS else tensor

    def _record(self, call: Call, result: Any) -> None:
        """Record the call. A view is no op of its own, so its values count as those of its source's op."""
        value = call.value(result)
        if value is None:
            return
        inputs = [self.makers[operand] for operand in call.operands if operand in self.makers]
        if not call.is_view(value):
            op = RecordedOp(
                site=call.key.site,
                constants=call.constants,
                settings=(*_settings(call), f"a result of {list(value.shape)}"),
                samples=[],
                inputs=inputs,
                number=len(self.ops),
            )
            self.ops.append(op)
        elif inputs:
            op = inputs[0]
        else:
            return
        for tensor in {value, *filter(is_real, tensors_in(result))}:
            self.makers[tensor] = op
            op.samples.append((tensor.numel(), sample_of(tensor)))


def _settings(call: Call) -> list[str]:
    """The call's integer and string arguments, as text."""
    plain = (int, str)
    named = [f"{name}={value!r:.40}" for name, value in call.kwargs.items() if isinstance(value, plain)]
    return [f"{value!r:.40}" for value in call.args if isinstance(value, plain)] + named


def first_without_a_twin(last: RecordedOp | None, others: Iterable[RecordedOp], same_db: float) -> RecordedOp | None:
    """Walk back from `last` through the ops that have no twin among `others`, and return the earliest of them.

    An op's twin is one on the other side whose values agree with its own to `same_db`.
    """
    others_by_size: dict[int, list[Tensor]] = {}
    for other in others:
        for size, sample in other.samples:
            others_by_size.setdefault(size, []).append(sample)

    def has_twin(op: RecordedOp) -> bool:
        return any(
            likeness_db(other_sample, sample) >= same_db
            for size, sample in op.samples
            for other_sample in others_by_size.get(size, ())
        )

    without_twin = []
    visited = set()
    pending = [last] if last else []
    while pending:
        op = pending.pop()
        if op in visited:
            continue
        visited.add(op)
        if not has_twin(op):
            without_twin.append(op)
            pending += op.inputs
    return min(without_twin, key=lambda op: op.number, default=None)
