"""Runs a candidate with each module's input and result replaced by the reference's, so that no error builds up."""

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
from numstab_core.backends.torch.pairing.activation_cache import (
    ActivationCache,
    CallKey,
    ModuleCall,
    ModuleHooks,
    likeness_db,
    sample_of,
)
from numstab_core.backends.torch.pairing.execution_modes import AlignTensors, align_whole
from numstab_core.backends.torch.pairing.sample_index import SampleIndex
from numstab_core.backends.torch.pairing.steps import Step
from numstab_core.backends.torch.private import tree_map, version_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.module_names import lineage
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import MILDEST_FILL, shared_fill
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import SumOfSquares, ValueStatistics
from numstab_core.rules.patterns import how_it_differs

SURELY_SAME_DB = 115.0  # between two sound ways to compute a module in fp32, unless it is ill-conditioned
_ALIKE_DB = 50.0  # two tensors this near are the same one, for the sake of pairing
_RELATED_DB = 25.0  # the same, in 16 bits
_LOWEST_DB = -200.0  # for a finite error, so that it ranks above a NaN even where the reference is all zeros
_MOST_DESCRIBED = 8  # differences whose pattern is looked for, which is slow
_LIKE_SIZE = 0.9  # of the larger of two modules' parameters: the least that its twin can have
_LEAST_ENERGY, _MOST_ENERGY = 1e-20, 1e30  # between these, fp32 can sum a tensor's squares


class EarlyStopError(Exception):
    """Ends a run early, once the last module that was asked about has ended."""


CallTensor = tuple[CallKey, int | None]  # a call in the reference, and one of its results, or with None its input


@dataclass
class TensorComparison:
    """One of the candidate's tensors, compared with the reference's."""

    place: CallTensor
    difference: Difference
    how: str = ""  # a sentence on the pattern of the difference, if it has one
    maker: Any = None  # the op that made it, if ops are being followed

    @property
    def sqnr_db(self) -> float:
        if self.difference.mismatched:
            return -math.inf
        return max(sqnr_db(self.difference.signal, self.difference.noise), _LOWEST_DB)


@dataclass
class ModulePair:
    """A call of one of the candidate's modules, with its partner in the reference.

    `checks` cover what the module's own code made: its results, and the inputs that it gave to its parts.
    """

    ours: ModuleCall  # the reference's
    theirs: CallKey  # the candidate's
    module_class: str  # the candidate's
    values: ValueStatistics  # of the candidate's first result
    stands_in: bool  # the reference's result can take the place of its own as it is
    checks: dict[CallTensor, TensorComparison] = field(default_factory=dict)
    other_masks: list[str] = field(default_factory=list)  # arguments that already differ
    calls: int = 0  # of the candidate's module, which has several if it runs step by step
    harm: float = 0.0  # what its error costs the output, estimated, if gradients were given

    @property
    def worst(self) -> TensorComparison:
        return min(self.checks.values(), key=lambda check: check.sqnr_db)


@dataclass(frozen=True)
class Partners:
    """Which of the reference's modules and calls belong to which of the candidate's."""

    known: Mapping[str, str]  # modules: the candidate's name, and the reference's
    found: Mapping[CallKey, CallKey] = field(default_factory=dict)  # calls that were paired by their values
    searches: bool = False  # whether more calls are to be paired by their values
    skippable: Collection[CallKey] = ()  # the reference's calls whose results can stand in for the candidate's
    steps: Mapping[CallKey, Step] = field(default_factory=dict)  # calls that cover a part of their partner's only call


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


class _Patch(NamedTuple):
    check: TensorComparison
    replacement: Tensor  # the candidate's tensor, with the reference's values


class ActivationPatcher(ModuleHooks):
    """Compares each module's input and results with its partner's in `cache`, and goes on with the partner's.

    What a module then gets wrong is its own doing. `diff` runs a candidate under it, and reads `pairings` afterwards.
    `mask` says which tokens are no padding. With `until`, the run ends once those calls of the reference are paired.
    """

    def __init__(
        self, cache: ActivationCache, partners: Partners, mask: Tensor | None, until: Collection[CallKey] = ()
    ) -> None:
        super().__init__(cache.results_of)
        # By the reference's call, in the order of ending: innermost first.
        self.pairings: dict[CallKey, ModulePair] = {}
        self.found: dict[CallKey, CallKey] = {}  # the reference's call for each one that was paired by its values
        self.shapes: dict[str, list[torch.Size]] = defaultdict(list)  # of each module's first result, call by call
        self.maker_of: Callable[[Tensor], Any] = lambda tensor: None
        self.gradient_of: Callable[[CallKey], Tensor | None] = lambda key: None
        self._cache = cache
        self._partners = partners
        self._mask = mask
        self._awaited = set(until)
        self._needed_modules = {outer for name, _ in until for outer in lineage(name)}
        self._window: AlignTensors = align_whole
        self._checks_so_far: dict[ModuleCall, list[TensorComparison]] = {}  # of each call that is running
        self._described = 0
        self._replacements = WeakIdKeyDictionary()  # of each one: its version then, and the reference's tensor

    def passing_over(self, forward: Callable[..., Any], arguments: Batch) -> Any:
        """Runs a block for `around_blocks`. One that holds nothing in `until` only hands on the reference's result."""
        call = self.stack[-1]
        partner = self._partner(call) if self._needed_modules and self._window_of(call) is align_whole else None
        if partner is None or partner.key[0] in self._needed_modules or partner.key not in self._partners.skippable:
            return forward(*arguments.args, **arguments.kwargs)
        result = partner.results[0]
        dtype = next(filter(is_real, tensors_in(arguments)), result).dtype
        return result.to(dtype, copy=True)

    def line_up(self, window: AlignTensors) -> None:
        """Starts another pass of the candidate, which covers this window of the reference's tensors."""
        self._window = window
        self.calls.clear()

    def _window_of(self, call: ModuleCall) -> AlignTensors:
        step = self._partners.steps.get(call.key)
        return step.window if step else self._window

    def _partner(self, call: ModuleCall) -> ModuleCall | None:
        """The reference's call that is known to belong to this one, by earlier values or by name."""
        name, number = call.key
        if call.key in self._partners.found:
            return self._cache.recorded.get(self._partners.found[call.key])
        if name in self._partners.known:
            partner_number = 1 if call.key in self._partners.steps else number
            return self._cache.recorded.get((self._partners.known[name], partner_number))
        return None

    def enter(self, call: ModuleCall, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        self._checks_so_far[call] = []
        given = call.given
        if given is None:
            return None
        if self._partners.searches:
            call.given = sample_of(given)  # the module may write to it
        partner = self._partner(call)
        if partner is None or partner.given is None or len(self.stack) == 1:
            return None
        if given.is_floating_point() != partner.given.is_floating_point():
            return None
        # A pair that was found by its result may have got there from another input.
        if call.key in self._partners.found and not _are_alike(sample_of(partner.given), sample_of(given), _RELATED_DB):
            return None
        patch = self._patch((partner.key, None), partner.given, given, self._window_of(call))
        if patch is None:
            return None
        caller = self.stack[-2]
        self._checks_so_far[caller].append(patch.check)
        # Lists and dicts among the arguments stay the same objects, since the module may keep a cache in them.
        args = tuple(patch.replacement if value is given else value for value in args)
        kwargs = {name: patch.replacement if value is given else value for name, value in kwargs.items()}
        return args, kwargs

    def leave(self, call: ModuleCall, result: Any) -> Any:
        checks = self._checks_so_far.pop(call)
        if call.results:
            self.shapes[call.key[0]].append(call.results[0].shape)
        partner = self._partner(call)
        if partner is not None and not self._fits(partner, call):
            partner = None
        if partner is None and self._partners.searches:
            partner = self._partner_by_values(call)
            if partner is not None:
                self.found[call.key] = partner.key
        if partner is None:
            if self.stack:  # what it does counts as its parent's code
                self._checks_so_far[self.stack[-1]] += checks
            return None

        replacements = {}
        for index, (expected, actual) in enumerate(zip(partner.results, call.results, strict=False)):
            patch = self._patch((partner.key, index), expected, actual, self._window_of(call))
            if patch is not None:
                checks.append(patch.check)
                replacements[id(actual)] = patch.replacement
        self._note(partner, call, checks)
        step = self._partners.steps.get(call.key)
        if partner.key in self._awaited and (step is None or step.is_last):
            self._awaited.remove(partner.key)
            if not self._awaited and self._window is align_whole:
                raise EarlyStopError
        return tree_map(lambda value: replacements.get(id(value), value), result) if self.stack else None

    def _fits(self, partner: ModuleCall, call: ModuleCall) -> bool:
        """Whether the first results of the two calls can be lined up."""
        return bool(partner.results and call.results and self._window_of(call)(partner.results[0], call.results[0]))

    def _note(self, partner: ModuleCall, call: ModuleCall, checks: list[TensorComparison]) -> None:
        """Adds the checks of a call that has ended to its pairing."""
        expected, actual = partner.results[0], call.results[0]
        if partner.key not in self.pairings:
            self.pairings[partner.key] = ModulePair(
                ours=partner,
                theirs=call.key,
                module_class=call.module_class,
                values=summarise(as_array(in_memory(actual))).values,
                stands_in=partner.gives_one_tensor and call.gives_one_tensor and expected.shape == actual.shape,
            )
        pairing = self.pairings[partner.key]
        pairing.calls += 1
        for check in checks:
            earlier = pairing.checks.get(check.place)  # as when it decodes token by token
            pairing.checks[check.place] = _merged(earlier, check) if earlier else check
        for (name, shape), hidden in call.masks.items():
            if partner.masks.get((name, shape), hidden) != hidden:
                pairing.other_masks.append(name)
        gradient = self.gradient_of(partner.key)
        if gradient is not None and gradient.numel() == actual.numel():
            effects = gradient.reshape(actual.shape) * (actual - expected.view(actual.shape))
            by_channel = effects.nan_to_num(0, 0, 0).reshape(-1, *actual.shape[-1:]).sum(0)
            pairing.harm = float(by_channel.square().sum())

    def _patch(self, place: CallTensor, expected: Tensor, actual: Tensor, window: AlignTensors) -> _Patch | None:
        """Compares a tensor with the reference's, and makes its replacement. None if the two cannot be lined up."""
        version, source = self._replacements.get(actual, (None, None))
        was_only_handed_on = source is expected and version == version_of(actual)
        if was_only_handed_on and window is align_whole:
            return _Patch(TensorComparison(place, Difference()), actual)
        replacement = in_memory(actual.detach()).clone()
        parts = window(expected, replacement)
        if parts is None:
            return None
        expected_part, replaced_part = parts
        x = self._unpadded(expected_part).float().reshape(-1)
        y = self._unpadded(replaced_part).float().reshape(-1)

        fill = None
        error = _quick_difference(x, y)
        if error is None:
            format = format_of_dtype(actual.dtype) if actual.is_floating_point() else FP32
            fill = shared_fill(as_array(x), as_array(y), (FP32, format))
            error = difference(as_array(x), as_array(y), FP32, None if fill is None else ~fill)
        check = TensorComparison(place, error, maker=self.maker_of(actual))
        if check.sqnr_db < SURELY_SAME_DB and self._partners.searches and self._described < _MOST_DESCRIBED:
            shape = expected_part.shape
            check.how = how_it_differs(as_array(x).reshape(shape), as_array(y).reshape(shape))
            self._described += 1

        if fill is not None and actual.is_floating_point():
            # The reference's mask may hold a number that the candidate's type cannot.
            clamped = expected_part.clamp(min=torch.finfo(actual.dtype).min)
            expected_part = clamped.where(expected_part.isfinite(), expected_part)
        replaced_part.copy_(expected_part)
        self._replacements[replacement] = version_of(replacement), expected
        return _Patch(check, replacement)

    def _unpadded(self, tensor: Tensor) -> Tensor:
        """The tensor with zeros at the padded tokens, if it has a row for each token."""
        mask = self._mask
        if mask is None or tensor.shape[:2] != mask.shape:
            return tensor
        further_axes = (1,) * (tensor.dim() - 2)
        return tensor.masked_fill(~mask.view(mask.shape + further_axes), 0)

    @cached_property
    def _unpaired(self) -> dict[int, _UnpairedCalls]:
        """The reference's calls that no name pairs, by the size of their result."""
        paired_by_name = set(self._partners.known.values())
        calls_by_size = defaultdict(list)
        for call in self._cache.recorded.values():
            if call.results and call.key[0] not in paired_by_name:
                calls_by_size[call.results[0].numel()].append(call)
        return {size: _UnpairedCalls(calls) for size, calls in calls_by_size.items()}

    def _partner_by_values(self, call: ModuleCall) -> ModuleCall | None:
        """A call of the reference with the same result. Or else, as its faulty twin, one with the same input."""
        unpaired = self._unpaired.get(call.results[0].numel()) if call.results else None
        if unpaired is None:
            return None
        input_sample = call.given  # `enter` has left a sample there
        result_sample = sample_of(call.results[0])
        changes_nothing = _are_alike(input_sample, result_sample)
        likenesses = {}
        for other in unpaired.near(input_sample, result_sample):
            if other.call.key in self.pairings or not self._fits(other.call, call):
                continue
            if not _of_like_size(other.call, call):
                continue
            # A module that only hands its input on, as dropout does, has the same result as the one before it.
            if _are_alike(other.input_sample, other.result_sample) != changes_nothing:
                continue
            likeness = likeness_db(other.result_sample, result_sample)
            if _are_alike(other.input_sample, input_sample) or (likeness > _ALIKE_DB and not changes_nothing):
                likenesses[other.call] = min(likeness, SURELY_SAME_DB)
        return max(likenesses, key=likenesses.__getitem__, default=None)


def _merged(earlier: TensorComparison, later: TensorComparison) -> TensorComparison:
    """Two checks of parts of one tensor as one, which is described as the worse of them is."""
    worse = min(earlier, later, key=lambda check: check.sqnr_db)
    return TensorComparison(later.place, earlier.difference + later.difference, how=worse.how, maker=worse.maker)


def _quick_difference(x: Tensor, y: Tensor) -> Difference | None:
    """The difference of y from x, without relative errors. None if a value is extreme, or could be a mask's fill."""
    errors = y - x
    signal, energy, noise = (float(values.norm()) ** 2 for values in (x, y, errors))
    if not (x.min() > MILDEST_FILL and _LEAST_ENERGY < signal < _MOST_ENERGY and energy < _MOST_ENERGY):
        return None
    return Difference(
        SumOfSquares(signal), SumOfSquares(energy), SumOfSquares(noise), float(errors.abs_().max()), math.nan, math.nan
    )


def _are_alike(first: Tensor | None, second: Tensor | None, least_db: float = _ALIKE_DB) -> bool:
    if first is None or second is None:
        return False
    return first.shape == second.shape and likeness_db(first, second) > least_db


def _of_like_size(partner: ModuleCall, call: ModuleCall) -> bool:
    """Whether two modules have about as many parameters. A bias may be missing, which in a norm is half of them."""
    small, large = sorted((partner.parameters, call.parameters))
    channels = partner.results[0].shape[-1:].numel()
    is_norm_without_bias = partner.is_leaf and call.is_leaf and small == channels and large == 2 * channels
    return small >= _LIKE_SIZE * large or is_norm_without_bias
