"""What each group of layers costs in each format, and the best mix for a budget. Nothing here loads torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.results.outputs.outcome import Outcome, OutputFigures
from numstab_core.results.outputs.output_error import error_of
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatCosts, FormatIndices, frontier_of, with_rest

_NEAR_IN_SIZE = 0.01  # a bisection for the smallest mix stops there


@dataclass(frozen=True)
class LayerGroup:
    """Layers that must share a format, with their size and harm in each."""

    weights: int  # how many they have
    sizes: dict[str, int]  # in bytes, in each format that they can be written in, and under KEEP as they are
    harms: dict[str, float]  # estimated, in each of those formats; empty before they are scored
    written_as: dict[str, str] = field(default_factory=dict)  # what stands in for each that does not fit their rows
    # The time that they take in each format: in llama.cpp, or as a share of a graph's time in fp32.
    times: dict[str, float] = field(default_factory=dict)

    @property
    def takes_a_format(self) -> bool:
        return len(self.sizes) > 1


@dataclass(frozen=True)
class LayerScores:
    """The size and the estimated harm of each group of a model's layers in each format.

    The Quantizer makes it. `quantize` and the dashboard then search it for any budget, without running the model.
    """

    settings: QuantizeSettings
    groups: dict[str, LayerGroup]
    other_bytes: int  # of all else in the files of weights
    stored_bytes: int  # of the model as it is
    dtype: str  # that all else is stored and computed in
    stored_dtype: str
    floor: float = 0.0  # the harm of computing in `dtype`, measured
    logits: bool = True  # whether harm is KL, or else the error's energy over the output's
    notes: tuple[str, ...] = ()
    all_weights: int = 0  # of the whole model
    named_sizes: dict[str, int] = field(default_factory=dict)  # of llama-quantize's files, such as Q4_K_M, in bytes
    named_times: dict[str, float] = field(default_factory=dict)  # that the groups take in those files

    @property
    def weights(self) -> int:
        """How many weights can be quantised."""
        return sum(group.weights for group in self.groups.values() if group.takes_a_format)

    @property
    def fixed_bytes(self) -> int:
        """The size of all that cannot be quantised."""
        return self.other_bytes + sum(group.sizes[KEEP] for group in self.groups.values() if not group.takes_a_format)

    def bits_of(self, size: float) -> float:
        """The bits for each weight that can be quantised, in files that take `size` bytes."""
        return 8 * (size - self.fixed_bytes) / self.weights

    def formats_in(self, mix: Mix) -> dict[str, str]:
        """The format that each group is written in."""
        return {name: group.written_as.get(mix.formats[name], mix.formats[name]) for name, group in self.groups.items()}

    def in_bytes(self, budget: Budget) -> Budget:
        """The budget, with the size that it names if it names one."""
        return replace(budget, size=self.named_sizes[budget.like]) if budget.like else budget

    def covers(self, wanted: QuantizeSettings) -> bool:
        """Whether these scores are enough for a search with other settings, so that nothing must be scored again."""
        has_all_formats = wanted.schemes.keys() <= self.settings.schemes.keys()
        same_dtype = self.stored_dtype == "bf16" or wanted.needs_bf16 == self.settings.needs_bf16
        same_otherwise = replace(wanted, formats=()) == replace(self.settings, formats=())
        return has_all_formats and same_dtype and same_otherwise

    def harm_in(self, measured: OutputFigures) -> float:
        """A written model's error in these scores' terms. An output that only may be logits has a KL too."""
        return error_of(measured, by_kl=self.logits)

    def correction(self, estimated: float, measured: float) -> float:
        """The factor on all estimates that makes one mix's estimated harm equal to its measured harm."""
        if min(estimated, measured) > self.floor:
            return (measured - self.floor) / (estimated - self.floor)
        return 1.0

    def search(self, formats: Sequence[str], correction: float = 1.0) -> MixSearch:
        """Prepare a search for the best mix of these formats, with each estimated harm multiplied by `correction`."""
        costs = self._costs(formats, correction)
        quantised_formats = costs.formats[1:]
        # A format can be used throughout only if each group either takes it or may stay as it is.
        may_stay = costs.offered[:, 0]
        usable_throughout = [
            name for column, name in enumerate(quantised_formats, 1) if (costs.offered[:, column] | may_stay).all()
        ]
        return MixSearch(costs, frontier_of(costs, quantised_formats), mix_from=usable_throughout, pin_problems=[])

    def _costs(self, formats: Sequence[str], correction: float) -> FormatCosts:
        """The search's table: a row for each group and one for REST, and a column for KEEP and for each format."""
        columns = [KEEP, *(name for name in formats if name != KEEP)]
        groups = self.groups.values()
        sizes = np.array([[group.sizes.get(name, 0) for name in columns] for group in groups])
        errors = correction * np.array([[group.harms.get(name, 0.0) for name in columns] for group in groups])
        offered = np.array([[name in group.sizes for name in columns] for group in groups])
        errors[~offered] = math.inf
        takes_no_format = ~offered[:, 1:].any(1)
        offered[:, 0] = (KEEP in formats) | takes_no_format
        costs = FormatCosts(
            names=list(self.groups),
            formats=columns,
            sizes=sizes,
            errors=errors,
            offered=offered,
            pins=np.full(len(groups), -1),
            stored_bytes=self.stored_bytes,
            values=self.weights,
            basis="kl" if self.logits else "output",
        )
        return with_rest(costs, self.other_bytes, self.floor)

    def time_of(self, choice: FormatIndices, search: MixSearch) -> float:
        """The estimated time of a choice of formats, in the unit of the groups' `times`."""
        return float(self._times(search)[np.arange(len(choice)), choice].sum())

    def _times(self, search: MixSearch) -> NDArray[np.float64]:
        """A table of times that matches the search's costs."""
        columns = search.costs.formats
        times = [[group.times.get(name, 0.0) for name in columns] for group in self.groups.values()]
        return np.array([*times, [0.0] * len(columns)])  # the last is REST

    def size_for(self, budget: Budget) -> int:
        """The most bytes that a budget allows. Without any budget there is one format, and 0 picks it."""
        if budget.bits:
            return int(self.fixed_bytes + budget.bits * self.weights / 8)
        return budget.size or (self.stored_bytes if budget.max_time else 0)

    def within(self, search: MixSearch, budget: Budget) -> Mix:
        """The best mix for the budget. If none meets its size or its error, the one that is returned says so."""
        if budget.max_error is not None:
            return self.within_harm(search, budget.max_error, budget.max_time)
        if budget.like:
            size, time = self.named_sizes[budget.like], self.named_times[budget.like]
            return search.within_size_and_time(size, self._times(search), time)
        size = self.size_for(budget)
        if budget.max_time:
            mix = search.within_size_and_time(size, self._times(search), budget.max_time)
        else:
            mix = search.within_size(size)
        if budget.bits:  # NVFP4's 4.5 bits are a hair more
            return replace(mix, met=round(self.bits_of(mix.bytes), 2) <= budget.bits)
        return mix

    def within_harm(self, search: MixSearch, harm: float, max_time: float | None) -> Mix:
        """The smallest mix whose estimated harm is at most this, among those that are fast enough if any is."""
        smallest = search.within_error(search.costs.shown(harm))
        if not max_time or self.time_of(smallest.choice, search) <= max_time:
            return smallest
        times = self._times(search)
        too_small, size = smallest.bytes - 1, max(self.stored_bytes, smallest.bytes)
        best = search.within_size_and_time(size, times, max_time)
        while best.error <= harm and size - too_small > _NEAR_IN_SIZE * size:
            middle = (too_small + size) // 2
            mix = search.within_size_and_time(middle, times, max_time)
            if mix.error <= harm and self.time_of(mix.choice, search) <= max_time:
                best, size = mix, middle
            else:
                too_small = middle
        return replace(best, met=best.error <= harm)

    def check_reachable(self, formats: Sequence[str], budget: Budget) -> None:
        """Raise NumstabError if no mix is small enough for the budget. It needs no harms, so it can precede scoring."""
        budget = replace(budget, max_time=None)
        smallest = self.within(self.search(formats), budget)
        if (budget.bits or budget.size or budget.like) and not smallest.met:
            raise NumstabError(
                f"No mix of these formats fits {budget}. The smallest takes {size_text(smallest.bytes)}, of which "
                f"{size_text(self.fixed_bytes)} is not quantised, and has {self.bits_of(smallest.bytes):.2f} bits per "
                f"quantised weight. {' '.join(self.notes)}".rstrip()
            )


def harm_of(outcome: Outcome) -> float:
    """A measured error in the terms of the scores: the KL for logits, and else the rest of the harm."""
    if outcome.scored and outcome.extent.are_logits:
        return outcome.kl or 0.0
    return replace(outcome, kl_is_harm=False).harm
