"""Runs a model with each module's input and result put right, so that what a module gets wrong is its own doing."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.lazy_tensors import in_memory
from numstab_core.backends.torch.pairing.activation_cache import (
    ActivationCache,
    CallKey,
    ModuleCall,
    ModuleHooks,
    likeness_db,
    sample_of,
)
from numstab_core.backends.torch.pairing.execution_modes import Window, whole
from numstab_core.backends.torch.pairing.sample_index import SampleIndex
from numstab_core.backends.torch.private import tree_map, version_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.module_names import lineage
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import MILDEST_FILL, shared_fill
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Squares, Values
from numstab_core.rules.patterns import how_it_differs

SURELY_SAME_DB = 115.0  # between two sound ways to compute a module in fp32, unless it is ill-conditioned
_ALIKE_DB = 50.0  # two tensors this near are the same one, for the sake of pairing
_RELATED_DB = 25.0  # the same, in 16 bits
_MOST_DESCRIBED = 8


class EnoughError(Exception):
    """Ends a run once the last module that was asked about has."""


Place = tuple[CallKey, int | None]  # a call in the reference, and one of its results, or with None its input


@dataclass
class Check:
    """One tensor against the reference's."""

    place: Place
    difference: Difference
    how: str = ""
    maker: Any = None  # the op that made it, if ops are being followed

    @property
    def sqnr_db(self) -> float:
        found = self.difference
        return -math.inf if found.mismatched else max(sqnr_db(found.signal, found.noise), -200.0)


@dataclass
class Pairing:
    """A call of the candidate's with its partner, and what its own code gave: its results, and its parts' inputs."""

    ours: ModuleCall  # the reference's
    theirs: CallKey
    module_class: str
    values: Values
    stands_in: bool  # the reference's result can take the place of its own as it is
    checks: dict[Place, Check] = field(default_factory=dict)
    other_masks: list[str] = field(default_factory=list)  # arguments that already differ
    harm: float = 0.0

    @property
    def worst(self) -> Check:
        return min(self.checks.values(), key=lambda check: check.sqnr_db)


@dataclass(frozen=True)
class Partners:
    known: Mapping[str, str]  # modules: the candidate's name, and the reference's
    found: Mapping[CallKey, CallKey] = field(default_factory=dict)  # calls that were paired by their values
    searches: bool = False  # for more of those
    skippable: Collection[CallKey] = ()  # the reference's calls whose results can stand in for the candidate's


class _SampledCall(NamedTuple):
    call: ModuleCall
    input_sample: Tensor | None
    result_sample: Tensor


class _UnpairedCalls:
    """Calls of the reference that no name pairs, to be looked up by their values."""

    def __init__(self, calls: list[ModuleCall]) -> None:
        self._calls: list[_SampledCall] = []
        inputs, results = {}, {}
        for number, call in enumerate(calls):
            if call.given is not None:
                inputs[number] = sample_of(call.given)
            results[number] = sample_of(call.results[0])
            self._calls.append(_SampledCall(call, inputs.get(number), results[number]))
        self._inputs = SampleIndex(inputs, _ALIKE_DB)
        self._results = SampleIndex(results, _ALIKE_DB)

    def near(self, input_sample: Tensor | None, result_sample: Tensor) -> list[_SampledCall]:
        """The calls that may have had this input or this result, in the order in which they ended."""
        numbers = self._results.near(result_sample)
        if input_sample is not None:
            numbers |= self._inputs.near(input_sample)
        return [self._calls[number] for number in sorted(numbers)]


class ActivationPatcher(ModuleHooks):
    """`pairings` are by the reference's call, and in the order in which they end, which is innermost first."""

    def __init__(
        self, tape: ActivationCache, partners: Partners, mask: Tensor | None, until: Collection[CallKey] = ()
    ) -> None:
        super().__init__(tape.results_of)
        self.pairings: dict[CallKey, Pairing] = {}
        self.found: dict[CallKey, CallKey] = {}
        self.maker_of: Callable[[Tensor], Any] = lambda tensor: None
        self.gradient_of: Callable[[CallKey], Tensor | None] = lambda key: None
        self._tape, self._partners, self._mask, self._until = tape, partners, mask, set(until)
        self._window: Window = whole
        self._pending: dict[ModuleCall, list[Check]] = {}
        self._described = 0
        self._needed = {outer for name, _ in until for outer in lineage(name)}
        self._put_right = WeakIdKeyDictionary()  # each tensor's version then, and what it was made equal to

    def passing_over(self, forward: Callable[..., Any], arguments: Batch) -> Any:
        """For `around_blocks`. A block that holds nothing that was asked about only hands on the reference's result."""
        ours = self._partner(self.stack[-1]) if self._needed and self._window is whole else None
        if ours is None or ours.key[0] in self._needed or ours.key not in self._partners.skippable:
            return forward(*arguments.args, **arguments.kwargs)
        return ours.results[0].to(next(filter(is_real, tensors_in(arguments)), ours.results[0]).dtype, copy=True)

    def line_up(self, window: Window) -> None:
        self._window = window
        self.calls.clear()

    def _partner(self, call: ModuleCall) -> ModuleCall | None:
        name, number = call.key
        key = (self._partners.known[name], number) if name in self._partners.known else None
        return self._tape.recorded.get(self._partners.found.get(call.key) or key or ("", 0))

    def enter(self, call: ModuleCall, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._pending[call], given, ours = [], call.given, self._partner(call)
        if given is not None and self._partners.searches:
            call.given = sample_of(given)  # the module may write to it
        if given is None or ours is None or ours.given is None or len(self.stack) == 1:
            return None
        # A pair that was found by its result may have got there from another input.
        is_meant = call.key not in self._partners.found or _are_alike(
            sample_of(ours.given), sample_of(given), _RELATED_DB
        )
        if not is_meant or given.is_floating_point() != ours.given.is_floating_point():
            return None
        if not (checked := self._checked((ours.key, None), ours.given, given)):
            return None
        self._pending[self.stack[-2]].append(checked[0])
        return tree_map(lambda value: checked[1] if value is given else value, (args, kwargs))  # type: ignore[no-any-return]

    def leave(self, call: ModuleCall, result: Any) -> Any:
        pending, ours = self._pending.pop(call), self._partner(call)
        if not self._fits(ours, call) and self._partners.searches and (ours := self._by_values(call)):
            self.found[call.key] = ours.key
        if ours is None or not self._fits(ours, call):
            if self.stack:  # what it does counts as its parent's code
                self._pending[self.stack[-1]] += pending
            return None
        right = {}
        for place, (expected, own) in enumerate(zip(ours.results, call.results, strict=False)):
            if checked := self._checked((ours.key, place), expected, own):
                pending.append(checked[0])
                right[id(own)] = checked[1]
        self._note(ours, call, pending)
        if ours.key in self._until:
            self._until.remove(ours.key)
            if not self._until and self._window is whole:
                raise EnoughError
        return tree_map(lambda value: right.get(id(value), value), result) if self.stack else None

    def _fits(self, ours: ModuleCall | None, call: ModuleCall) -> bool:
        return bool(ours and ours.results and call.results and self._window(ours.results[0], call.results[0]))

    def _note(self, ours: ModuleCall, call: ModuleCall, checks: list[Check]) -> None:
        own = call.results[0]
        if (pairing := self.pairings.get(ours.key)) is None:
            values = summarise(as_array(in_memory(own))).values
            stands_in = ours.gives_one_tensor and call.gives_one_tensor and ours.results[0].shape == own.shape
            pairing = self.pairings[ours.key] = Pairing(ours, call.key, call.module_class, values, stands_in)
        for check in checks:
            if earlier := pairing.checks.get(check.place):  # as when it decodes token by token
                worse = min(earlier, check, key=lambda each: each.sqnr_db)
                check = Check(check.place, earlier.difference + check.difference, worse.how, worse.maker)
            pairing.checks[check.place] = check
        pairing.other_masks += [key[0] for key, count in call.masks.items() if ours.masks.get(key, count) != count]
        if (gradient := self.gradient_of(ours.key)) is not None and gradient.numel() == own.numel():
            stakes = gradient.reshape(own.shape) * (own - ours.results[0].view(own.shape))
            pairing.harm = float(stakes.nan_to_num(0, 0, 0).reshape(-1, *own.shape[-1:]).sum(0).square().sum())

    def _checked(self, place: Place, expected: Tensor, found: Tensor) -> tuple[Check, Tensor] | None:
        """With the tensor put right."""
        version, source = self._put_right.get(found, (None, None))
        if source is expected and version == version_of(found) and self._window is whole:  # it was only handed on
            return Check(place, Difference()), found
        right = in_memory(found.detach()).clone()
        if (parts := self._window(expected, right)) is None:
            return None
        x, y = (self._unpadded(part).float().reshape(-1) for part in parts)
        found_difference, fill = _quick_difference(x, y), None
        if found_difference is None:
            fill = shared_fill(
                as_array(x), as_array(y), (FP32, format_of_dtype(found.dtype) if found.is_floating_point() else FP32)
            )
            found_difference = difference(as_array(x), as_array(y), FP32, None if fill is None else ~fill)
        check = Check(place, found_difference, maker=self.maker_of(found))
        if check.sqnr_db < SURELY_SAME_DB and self._partners.searches and self._described < _MOST_DESCRIBED:
            check.how = how_it_differs(*(as_array(each).reshape(parts[0].shape) for each in (x, y)))
            self._described += 1
        # The reference's mask may hold a number that the candidate's type cannot.
        lowest = None if fill is None or not found.is_floating_point() else torch.finfo(found.dtype).min
        parts[1].copy_(parts[0] if lowest is None else parts[0].clamp(min=lowest).where(parts[0].isfinite(), parts[0]))
        self._put_right[right] = version_of(right), expected
        return check, right

    def _unpadded(self, tensor: Tensor) -> Tensor:
        mask = self._mask
        if mask is None or tensor.shape[:2] != mask.shape:
            return tensor
        return tensor.masked_fill(~mask.view(*mask.shape, *[1] * (tensor.dim() - 2)), 0)

    @cached_property
    def _unpaired(self) -> dict[int, _UnpairedCalls]:
        """The reference's calls that no name pairs, by the size of their result."""
        paired_by_name = set(self._partners.known.values())
        calls_by_size = defaultdict(list)
        for call in self._tape.recorded.values():
            if call.results and call.key[0] not in paired_by_name:
                calls_by_size[call.results[0].numel()].append(call)
        return {size: _UnpairedCalls(calls) for size, calls in calls_by_size.items()}

    def _by_values(self, call: ModuleCall) -> ModuleCall | None:
        """One with the same result. Or else, as its faulty twin, one of its kind and size with the same input."""
        if not call.results or call.results[0].numel() not in self._unpaired:
            return None
        result, ranked = sample_of(call.results[0]), []
        for ours, given, expected in self._unpaired[call.results[0].numel()].near(call.given, result):
            if ours.key in self.pairings or not self._fits(ours, call) or not _of_like_size(ours, call):
                continue
            likeness, same_input = likeness_db(expected, result), _are_alike(given, call.given)
            passes_on = _are_alike(given, expected), _are_alike(call.given, result)
            if passes_on[0] == passes_on[1] and (same_input or (likeness > _ALIKE_DB and not passes_on[0])):
                ranked.append((likeness, ours))
        return max(ranked, key=lambda each: min(each[0], SURELY_SAME_DB))[1] if ranked else None


def _quick_difference(x: Tensor, y: Tensor) -> Difference | None:
    """None unless all values are of an ordinary size, and so no mask's fill. It leaves out the relative errors."""
    errors, low = y - x, x.min()
    signal, energy, noise = (float(each.norm()) ** 2 for each in (x, y, errors))
    if not (low > MILDEST_FILL and 1e-20 < signal < 1e30 and energy < 1e30):
        return None
    return Difference(Squares(signal), Squares(energy), Squares(noise), float(errors.abs_().max()), math.nan, math.nan)


def _are_alike(first: Tensor | None, second: Tensor | None, least_db: float = _ALIKE_DB) -> bool:
    if first is None or second is None:
        return False
    return first.shape == second.shape and likeness_db(first, second) > least_db


def _of_like_size(ours: ModuleCall, theirs: ModuleCall) -> bool:
    """A bias may be missing, which in a norm is half of its parameters."""
    small, large = sorted((ours.parameters, theirs.parameters))
    is_norm = ours.is_leaf and theirs.is_leaf and large == 2 * small == 2 * ours.results[0].shape[-1:].numel()
    return small >= 0.9 * large or is_norm
