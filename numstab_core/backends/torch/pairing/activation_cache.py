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

from numstab_core.backends.torch.private import version_of
from numstab_core.backends.torch.spill import SpillingStore
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.engine import name_guesses
from numstab_core.numerics.masks import could_be_fill

CallKey = tuple[str, int]  # a module's name, and the number of its call from 1
Pause = Callable[[], AbstractContextManager[Any]]
_SAMPLED = 509  # a prime, so that no row's length lines up with it
_LARGEST_SAMPLED = 1e30  # anything beyond it is a mask's fill, or is not finite
_STAND_IN = 0.5  # for those. Any ordinary number would do.


def sample_of(tensor: Tensor) -> Tensor:
    """A few evenly spaced values of a tensor, by which it can be known again.

    A mask's fill counts as one and the same value, whatever its type.
    """
    flat: Tensor = in_memory(tensor.detach()).reshape(-1)
    if len(flat) > _SAMPLED:
        flat = flat[torch.arange(_SAMPLED) * len(flat) // _SAMPLED]
    values = flat.double()
    return values.masked_fill(~(values.abs() < _LARGEST_SAMPLED), _STAND_IN)


def likeness_db(first: Tensor, second: Tensor) -> float:
    """The SQNR of the second sample against the first."""
    noise = float((first - second).square().sum())
    return float(10 * (first.square().sum() / noise).log10()) if noise else torch.inf


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A module's first tensor argument. None if there is none, or it is sparse, empty or complex."""
    first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if first is None or first.layout != torch.strided or not first.numel() or first.is_complex():
        return None
    return first


def masked_counts(kwargs: dict[str, Any]) -> dict[tuple[str, torch.Size], int]:
    """How many positions each mask among the arguments hides, by the mask's name and shape."""
    counts = {}
    for name, value in kwargs.items():
        if name_guesses.is_mask_input(name) and isinstance(value, Tensor):
            hidden = could_be_fill(value) if value.is_floating_point() else value == 0
            counts[name, value.shape] = int(hidden.sum())
    return counts


@dataclass(eq=False)
class ModuleCall:
    """One call of a module: what the module is, what it was given, and once it has ended, what it gave."""

    key: CallKey
    module_class: str
    parameters: int  # the number of their elements, in its parts too
    is_leaf: bool
    given: Tensor | None  # its first tensor argument
    masks: dict[tuple[str, torch.Size], int]  # from `masked_counts`
    results: list[Tensor] = field(default_factory=list)
    gives_one_tensor: bool = False


class ModuleHooks:
    """The base of what watches a model module by module. Subclasses see each call in `enter` and `leave`.

    `results_of` picks the tensors that count from the output of the model itself.
    """

    def __init__(self, results_of: Callable[[Any], list[Tensor]]) -> None:
        self.results_of = results_of
        self.calls: Counter[str] = Counter()  # how often each module has been called
        self.stack: list[ModuleCall] = []  # the calls that are running, the outermost first

    def enter(self, call: ModuleCall, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Is called as a module begins. It may return other arguments for the module."""
        return None

    def leave(self, call: ModuleCall, result: Any) -> Any:
        """Is called as a module ends. It may return another result for the module."""
        return None

    @contextmanager
    def attached(self, model: nn.Module, pause: Pause = nullcontext) -> Iterator[None]:
        """Hooks into every module for a while. `pause` hides the hooks' work from an interceptor.

        These hooks lie outside the model's own, which so count as its code.
        """

        def before(name: str, size: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
            with pause():
                self.calls[name] += 1
                call = ModuleCall(
                    key=(name, self.calls[name]),
                    module_class=type(module).__name__,
                    parameters=size,
                    is_leaf=next(module.children(), None) is None,
                    given=main_input(args, kwargs),
                    masks=masked_counts(kwargs),
                )
                self.stack.append(call)
                return self.enter(call, args, kwargs)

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
    """Records the main input and the results of each of the reference's modules, for an ActivationPatcher."""

    def __init__(self, results_of: Callable[[Any], list[Tensor]]) -> None:
        super().__init__(results_of)
        self.recorded: dict[CallKey, ModuleCall] = {}  # in the order in which they end
        self._spill = SpillingStore()
        self._copies = WeakIdKeyDictionary()  # of each tensor: its version when it was copied, and the copy

    def _keep(self, tensor: Tensor) -> Tensor:
        """A copy of the tensor. One that goes unchanged from module to module is copied only once."""
        version, copy = self._copies.get(tensor, (None, None))
        if version != version_of(tensor):
            copy = self._spill.keep(in_memory(tensor))
            self._copies[tensor] = version_of(tensor), copy
        assert isinstance(copy, Tensor)
        return copy

    def enter(self, call: ModuleCall, args: Any, kwargs: Any) -> None:
        if call.given is not None:
            call.given = self._keep(call.given)

    def leave(self, call: ModuleCall, result: Any) -> None:
        call.results = list(map(self._keep, call.results))
        self.recorded[call.key] = call
