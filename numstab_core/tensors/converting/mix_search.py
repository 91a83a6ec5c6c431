"""The search for a mix of formats within a budget, from a scan's table to the format of each tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.tensors.converting import tradeoffs
from numstab_core.tensors.converting.format_patterns import KEEP, parse_patterns
from numstab_core.tensors.converting.tradeoffs import FormatCosts, FormatIndices, Frontier

_SUM_TOLERANCE = 1e-9  # of a sum of errors
_PRICE_POWERS = (-6.0, 10.0)  # of two: the range in which the price of all the time lies, over all the error
_BISECTIONS = 8


@dataclass(frozen=True)
class Mix:
    """A format for each tensor, with the size and the error that they add up to."""

    choice: FormatIndices
    formats: dict[str, str]  # by tensor, as `convert` takes them
    bytes: int
    error: float
    met: bool  # the budget. If not, this is the mix that comes nearest.


@dataclass(frozen=True)
class MixSearch:
    """Holds the frontier of best mixes, so that any number of budgets cost next to nothing."""

    costs: FormatCosts
    frontier: Frontier
    mix_from: list[str]
    pin_problems: list[str]

    def within_size(self, size: float) -> Mix:
        """The mix with the least error that fits in `size` bytes."""
        choice = tradeoffs.within_size(self.costs, self.frontier, self.mix_from, size)
        mix_size, _ = self.costs.of(choice)
        return self._mix(choice, met=mix_size <= size)

    def within_size_and_time(self, size: float, times: NDArray[np.float64], limit: float) -> Mix:
        """As `within_size`, among the mixes whose `times`, by tensor and format, add up to `limit` at most.

        Time gets a price in error, and bisection finds the lowest price that is enough. If none is, time is ignored.
        """

        def is_fast(mix: Mix) -> bool:
            return bool(times[np.arange(len(times)), mix.choice].sum() <= limit)

        best = self.within_size(size)
        if is_fast(best):
            return best
        # A choice that is too slow in any mix would drive the price up for all the other tensors.
        fastest = np.where(self.costs.offered, times, np.inf).min(1, keepdims=True)
        if fastest.sum() > limit:
            return best
        offered = self.costs.offered & (times - fastest <= limit - fastest.sum())
        errors = np.where(offered, self.costs.errors, np.inf)
        low, high = _PRICE_POWERS
        unit = (best.error or 1.0) / limit
        for _ in range(_BISECTIONS):
            power = (low + high) / 2
            costs = replace(self.costs, errors=errors + unit * 2**power * times, offered=offered)
            priced = replace(self, costs=costs, frontier=tradeoffs.frontier_of(costs, costs.formats[1:]))
            mix = priced.within_size(size)
            if is_fast(mix):
                best, high = self._mix(mix.choice, mix.met), power
            else:
                low = power
        return best

    def within_error(self, limit: float) -> Mix:
        """The smallest mix that is exact enough. `limit` is a KL or an SQNR in dB, as `costs.basis` says."""
        error = self.costs.error_at(limit)
        choice = tradeoffs.within_error(self.costs, self.frontier, self.mix_from, error)
        _, mix_error = self.costs.of(choice)
        return self._mix(choice, met=mix_error <= error * (1 + _SUM_TOLERANCE))

    def single_formats(self) -> list[Mix]:
        """For each format, the mix that uses it wherever it is offered."""
        return [self._mix(tradeoffs.uniform(self.costs, format), met=True) for format in self.costs.formats[1:]]

    def _mix(self, choice: FormatIndices, met: bool) -> Mix:
        formats = {name: self.costs.formats[index] for name, index in zip(self.costs.names, choice, strict=True)}
        size, error = self.costs.of(choice)
        return Mix(choice=choice, formats=formats, bytes=size, error=error, met=met)


def parse_pins(lines: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """The formats by name or pattern, and a sentence on each line that was left out."""
    pins: dict[str, str] = {}
    problems = []
    for line in lines:
        try:
            for pattern, format in parse_patterns([line]).items():
                if pins.setdefault(pattern, format) != format:
                    problems.append(f"The pin of {pattern} to {format} has no effect: an earlier line comes first.")
        except NumstabError as error:
            problems.append(f"{error} This pin was left out.")
    return pins, problems


def formats_needed(chosen: Iterable[str], pins: Mapping[str, str]) -> list[str]:
    """What a scan must cover for a search among these formats, with these pins."""
    return [name for name in dict.fromkeys([*chosen, *pins.values()]) if name != KEEP]


def search_mixes(
    costs: FormatCosts, mix_from: Iterable[str], pins: Mapping[str, str], other_bytes: int = 0
) -> MixSearch:
    """Find the best mixes of the `mix_from` formats, in a file that has `other_bytes` beside these tensors.

    `pins` maps names or patterns to formats. A pin that cannot hold is left out, and named.
    """
    usable, problems = tradeoffs.usable_pins(costs, pins)
    costs = tradeoffs.pinned(costs, usable)
    if other_bytes:
        costs = tradeoffs.with_rest(costs, other_bytes)
    known = [name for name in mix_from if name in costs.formats]
    return MixSearch(costs, tradeoffs.frontier_of(costs, known), known, problems)
