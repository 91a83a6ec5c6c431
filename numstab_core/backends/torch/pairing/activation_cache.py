"""What went into and came out of each of the reference's modules."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.lazy_tensors import in_memory
from numstab_core.backends.torch.private import version_of
from numstab_core.backends.torch.spill import Spill
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.numerics.masks import could_be_fill

CallKey = tuple[str, int]  # a module's name, and the number of its call from 1
Pause = Callable[[], AbstractContextManager[Any]]
_SAMPLED = 509  # a prime, so that no row's length lines up with it


def sample_of(tensor: Tensor) -> Tensor:
    """A few of its values, by which it can be known again. A mask's fill counts as one value, whatever its type."""
    flat: Tensor = in_memory(tensor.detach()).reshape(-1)
    places = torch.arange(_SAMPLED) * len(flat) // _SAMPLED if len(flat) > _SAMPLED else slice(None)
    values = flat[places].double()
    return values.masked_fill(~(values.abs() < 1e30), 0.5)


def likeness_db(first: Tensor, second: Tensor) -> float:
    """The SQNR between two samples."""
    noise = float((first - second).square().sum())
    return float(10 * (first.square().sum() / noise).log10()) if noise else torch.inf


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    return (
        first
        if first is not None and first.layout == torch.strided and first.numel() and not first.is_complex()
        else None
    )


def masked_counts(kwargs: dict[str, Any]) -> dict[tuple[str, torch.Size], int]:
    """How many places each mask among the arguments closes."""
    masks = ((name, value) for name, value in kwargs.items() if "mask" in name and isinstance(value, Tensor))
    return {(n, m.shape): int((could_be_fill(m) if m.is_floating_point() else m == 0).sum()) for n, m in masks}


@dataclass(eq=False)
class ModuleCall:
    key: CallKey
    module_class: str
    parameters: int
    is_leaf: bool
    given: Tensor | None  # its first tensor argument
    masks: dict[tuple[str, torch.Size], int]
    results: list[Tensor] = field(default_factory=list)
    gives_one_tensor: bool = False


class ModuleHooks:
    """Subclasses see each call of a module begin and end, and may change its arguments and its result."""

    def __init__(self, results_of: Callable[[Any], list[Tensor]]) -> None:
        self.results_of, self.calls = results_of, Counter[str]()
        self.stack: list[ModuleCall] = []

    def enter(self, call: ModuleCall, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return None

    def leave(self, call: ModuleCall, result: Any) -> Any:
        return None

    @contextmanager
    def attached(self, model: nn.Module, pause: Pause = nullcontext) -> Iterator[None]:
        """Outside the model's own hooks, which so count as its code. `pause` hides this work from an interceptor."""

        def before(name: str, size: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
            with pause():
                self.calls[name] += 1
                about = type(module).__name__, size, not any(True for _ in module.children())
                self.stack.append(
                    ModuleCall((name, self.calls[name]), *about, main_input(args, kwargs), masked_counts(kwargs))
                )
                return self.enter(self.stack[-1], args, kwargs)

        def after(_module: nn.Module, _args: Any, result: Any) -> Any:
            with pause():
                call = self.stack.pop()
                call.results = self.results_of(result) if not self.stack else _results(result)
                call.gives_one_tensor = isinstance(result, Tensor)
                return self.leave(call, result)

        with ExitStack() as stack:
            with pause():
                sizes = {name: sum(map(Tensor.numel, module.parameters())) for name, module in model.named_modules()}
            for name, module in model.named_modules():
                hook = partial(before, name, sizes[name])
                stack.enter_context(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
            yield


def _results(result: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(result) if is_real(tensor) and tensor.numel()]


class ActivationCache(ModuleHooks):
    def __init__(self, results_of: Callable[[Any], list[Tensor]]) -> None:
        super().__init__(results_of)
        self.recorded: dict[CallKey, ModuleCall] = {}  # in the order in which they end
        self._spill, self._kept = Spill(), WeakIdKeyDictionary()

    def _keep(self, tensor: Tensor) -> Tensor:
        version, kept = self._kept.get(tensor, (None, None))
        if version != version_of(tensor):
            _, kept = self._kept[tensor] = version_of(tensor), self._spill.keep(in_memory(tensor))
        assert isinstance(kept, Tensor)
        return kept

    def enter(self, call: ModuleCall, args: Any, kwargs: Any) -> None:
        call.given = None if call.given is None else self._keep(call.given)

    def leave(self, call: ModuleCall, result: Any) -> None:
        call.results, self.recorded[call.key] = list(map(self._keep, call.results)), call
