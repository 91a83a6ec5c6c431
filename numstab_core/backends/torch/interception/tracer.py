"""The low-precision run, with each op measured against the reference and against itself at full precision."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.intercept import HALVES, Call
from numstab_core.backends.torch.interception.reference import Reference, ReferenceValue
from numstab_core.backends.torch.isolation import generator_of
from numstab_core.backends.torch.precision import autocast
from numstab_core.backends.torch.precision.emulation import LowPrecision, Recipe
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Subject
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.execution import op_names
from numstab_core.execution.records import OpKey, OpRecord
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import difference
from numstab_core.numerics.kernels.own_error import own_error
from numstab_core.numerics.summarise import summarise

_ARITHMETIC = op_names.CASTS | op_names.SUMS | {"mul", "div", "outer"}
_MASK_LIKE = -3e4  # where gradients cannot tell, values below this are taken for a mask's fill


def _tensors(subject: Subject) -> Iterator[tuple[Any, Tensor]]:
    yield from subject.model.named_parameters(remove_duplicate=False)
    yield from subject.model.named_buffers(remove_duplicate=False)
    yield from enumerate(tensors_in(subject.batches))


class Tracer(LowPrecision):
    def __init__(
        self,
        recipe: Recipe,
        low: Subject,
        unrounded: Subject,
        reference: Reference,
        wide: torch.dtype,
        progress: Progress,
    ) -> None:
        super().__init__(recipe)
        self.steps: list[OpRecord] = []
        self._reference, self._wide, self._progress = reference, wide, progress
        self._generator = generator_of(recipe.device)
        self._makers = WeakIdKeyDictionary()  # the step that made each tensor
        self._originals = WeakIdKeyDictionary()  # what each weight or input was before the cast, and its version
        originals = dict(_tensors(unrounded))
        for name, tensor in _tensors(low):
            if tensor.dtype in HALVES and name in originals and originals[name].shape == tensor.shape:
                self._originals[tensor] = originals[name], tensor._version

    def _original(self, tensor: Tensor) -> Tensor | None:
        original, version = self._originals.get(tensor, (None, None))
        return original if version == tensor._version else None

    def _exactly(self, call: Call) -> Call:
        """The call on the same activations, but with unrounded weights and at full precision."""

        def widen(tensor: Tensor) -> Tensor:
            original = self._original(tensor)
            return (tensor if original is None else original).to(self._wide, copy=tensor is call.target)

        return call.mapped(widen, self._wide)

    def handle(self, call: Call) -> Any:
        rounded = tuple(self._original(operand) is not None for operand in call.operands)
        if torch.is_autocast_enabled(self.recipe.device.type) and call.op in autocast.LOWER:
            rounded = tuple(operand.dtype not in HALVES for operand in call.operands)
        shadow = self._exactly(call) if call.in_place else None  # before its operand is overwritten
        before = (
            None if shadow is None or shadow.target is None or call.op not in op_names.SUMS else shadow.target.clone()
        )
        random_state = self._generator.get_state()
        result = super().handle(call)
        if (value := call.value(result)) is None:
            return result
        with self.without_autocast(), torch.no_grad(), _measuring(call):
            if call.is_view(value) or (call.op in op_names.CASTS and any(rounded[:1])):
                self._pass_on(call, result, any(rounded[:1]))
                return result
            exact = None
            if (value.dtype in HALVES or any(rounded)) and call.op not in op_names.RANDOM:
                shadow = shadow or self._exactly(call)
                self._generator.set_state(random_state)  # attention and RNNs have dropout inside
                with suppress(RuntimeError):  # an op that takes only the low-precision type has no error to find
                    exact = shadow.args[0] if call.op in ("half", "bfloat16") else shadow.value(shadow.run())
            step = self._measure(call, value, exact, rounded, [before] if before is not None else call.operands)
        self.steps.append(step)
        self._makers[value] = step
        self._progress(len(self.steps) / max(len(self._reference.ops), len(self.steps)), call.key.site.module)
        return result

    def _pass_on(self, call: Call, result: Any, of_weight: bool) -> None:
        """A view has its base's maker. A view or a cast of a weight is still that weight, with an original."""
        views = list(filter(is_real, tensors_in(result)))
        for view in views:
            if maker := self._makers.get(call.operands[0]):
                self._makers[view] = maker
        if of_weight:
            shadow = self._exactly(call)
            originals = shadow.operands[:1] if call.op in op_names.CASTS else filter(is_real, tensors_in(shadow.run()))
            for view, original in zip(views, originals, strict=False):
                if view.shape == original.shape:
                    self._originals[view] = original, view._version

    def _counterpart(self, call: Call, value: Tensor) -> tuple[OpKey | None, ReferenceValue | None]:
        key: OpKey | None = call.key
        # A cast or a clamp that only the low-precision run has stands for the value that went into it.
        if key not in self._reference.ops and call.op in op_names.CASTS | op_names.CLAMPS and call.operands:
            maker = self._makers.get(call.operands[0])
            key = maker.counterpart if maker else None
        held = self._reference.ops.get(key) if key else None
        return (key, held) if held and held.value.shape == value.shape else (None, None)

    def _measure(
        self, call: Call, value: Tensor, exact: Tensor | None, rounded: tuple[bool, ...], terms: list[Tensor]
    ) -> OpRecord:
        low, format = value.to(self._wide), format_of_dtype(value.dtype)
        exact = low if exact is None or exact.shape != value.shape else exact
        counterpart, held = self._counterpart(call, value)
        y, x = as_array(low).ravel(), as_array(exact).ravel()
        reference = as_array(held.value.to(self._wide)).ravel() if held else x.astype(y.dtype, copy=False)
        gradient = as_array(held.gradient).ravel() if held and held.gradient is not None else None
        # Masked and padded elements have no gradient, and would swamp every figure.
        reaches = gradient is not None and bool(gradient[:64].any() or gradient.any())
        weights = gradient if gradient is not None and reaches else (reference > _MASK_LIKE).astype(y.dtype)
        absorbed = 0.0
        if call.op in op_names.SUMS and exact is not low:
            absorbed = _absorbed_share(value, exact, terms)
        whole = (t for t in tensors_in(call.args) if not t.is_floating_point() and t.dtype != torch.bool)
        return OpRecord(
            key=call.key,
            op_type=op_names.op_type(call.op, call.module_class),
            shape=tuple(value.shape),
            format=format,
            values=summarise(y).values,
            accumulated=difference(reference, y, format, weights),
            own=own_error(y, x, reference, weights if gradient is None else gradient, format),
            sensitive=gradient is not None,
            counterpart=counterpart,
            rounded_operands=rounded,
            inputs=[maker for operand in call.operands if (maker := self._makers.get(operand))],
            constants=tuple(v for v in (*call.args, *call.kwargs.values()) if isinstance(v, float)),
            from_integers=call.op == "arange"
            or any(torch.numel(tensor) > 1 for tensor in whole if call.op in _ARITHMETIC),
            absorbed=absorbed,
        )


@contextmanager
def _measuring(call: Call) -> Iterator[None]:
    """A failure to measure an op is ours, and must not pass for the model's."""
    try:
        yield
    except Exception as error:
        site = call.key.site
        raise NumstabError(
            f"numstab cannot measure {site.op} in {site.module or 'the model'}: {one_line(error)}"
        ) from error


def _absorbed_share(value: Tensor, exact: Tensor, terms: list[Tensor]) -> float:
    """Taken on the first few thousand elements, as it only chooses the words of a finding."""
    y, x = (tensor.reshape(-1)[:4096] for tensor in (value, exact))
    inexact = y != x
    kept = [(term.reshape(-1)[:4096] == y) & inexact for term in terms if term.shape == value.shape]
    return max((int(same.sum()) for same in kept), default=0) / max(int(inexact.sum()), 1)
