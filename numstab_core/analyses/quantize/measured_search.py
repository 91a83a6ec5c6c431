"""Searches for a mix by its estimated harms, and corrects those with what the mixes that it tries really do."""

import math
from dataclasses import dataclass, replace

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantizer import Quantizer
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.precision import Precision
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.tensors.converting.mix_search import Mix

_MOST_TRIES = 4  # mixes that are measured for one aim
_NEAR_ENOUGH = 0.85  # of the aim
_CAUTION = 0.95  # each further try aims this much lower, so that the tries end below the aim


@dataclass(frozen=True, eq=False)
class MeasuredMix:
    mix: Mix  # with its estimate before any correction
    precision: Precision
    outcome: Outcome  # on the held-out inputs
    time: float | None  # of a graph, as a share of its time in fp32


class MeasuredSearch:
    """Finds the mix for a budget. It rounds and measures each mix only once, however often it is asked."""

    def __init__(self, quantizer: Quantizer, scores: LayerScores, progress: Progress) -> None:
        self._quantizer = quantizer
        self._scores = scores
        self._progress = progress
        self._by_estimates = scores.search(quantizer.settings.formats)
        self._measured: dict[bytes, MeasuredMix] = {}

    def for_budget(self, budget: Budget, aim: float) -> MeasuredMix:
        """The best mix that was measured to be fast enough, or else the fastest. `aim` is a share of its error."""
        tried = [self._for_size_or_error(budget, aim)]
        if not budget.max_time:
            return tried[0]
        while (time := tried[-1].time) and time > budget.max_time:
            if len(tried) == _MOST_TRIES:
                return self._fastest(tried, budget)
            estimated = self._scores.time_of(tried[-1].mix.choice, self._by_estimates)
            tighter = replace(budget, max_time=_CAUTION * estimated * budget.max_time / time)
            tried.append(self._for_size_or_error(tighter, aim))
        return tried[-1]

    def _fastest(self, tried: list[MeasuredMix], budget: Budget) -> MeasuredMix:
        """Of these mixes and the fastest single format, which can beat them since its kernels pass integers on."""
        search = self._by_estimates
        single = min(search.single_formats(), key=lambda mix: self._scores.time_of(mix.choice, search))

        def misses_the_rest(measured: MeasuredMix) -> bool:
            if budget.max_error:
                return budget.error_in(measured.outcome) > budget.max_error
            return measured.mix.bytes > self._scores.size_for(budget)

        quantised = [measured for measured in (*tried, self._measure(single)) if measured.precision.layers]
        return min(quantised or tried, key=lambda measured: (misses_the_rest(measured), measured.time or math.inf))

    def _for_size_or_error(self, budget: Budget, aim: float) -> MeasuredMix:
        if budget.max_error:
            return self._for_error(budget, aim * budget.max_error)
        return self._measure(self._scores.within(self._by_estimates, budget))

    def _for_error(self, budget: Budget, aim: float) -> MeasuredMix:
        """The smallest mix that was measured to be within the aim, or else the most exact one."""
        errors: dict[MeasuredMix, float] = {}

        def try_estimate(harm: float) -> MeasuredMix:
            tried = self._measure(self._scores.within_harm(self._by_estimates, max(harm, 0), budget.max_time))
            errors[tried] = budget.error_in(tried.outcome)
            return tried

        floor = self._scores.floor
        correction = 1.0
        for attempt in range(_MOST_TRIES):
            tried = try_estimate(floor + _CAUTION**attempt * (aim - floor) / correction)
            if _NEAR_ENOUGH * aim <= errors[tried] <= aim:
                break
            correction = min(self._scores.correction(tried.mix.error, errors[tried]), 1e6)

        # If none was within the aim, halve the estimated error until one is, or until no mix is more exact.
        while min(errors.values()) > aim:
            lowest = min(tried.mix.error for tried in errors)
            if try_estimate(floor + (lowest - floor) / 2).mix.error >= lowest:
                return min(errors, key=errors.__getitem__)
        return min((tried for tried in errors if errors[tried] <= aim), key=lambda tried: tried.mix.bytes)

    def _measure(self, mix: Mix) -> MeasuredMix:
        key = mix.choice.tobytes()
        if key not in self._measured:
            left = 0.3 ** len(self._measured)  # of the progress bar. Later mixes share most of their layers.
            stage = stage_progress(self._progress, 1 - left, 1 - 0.3 * left)
            precision = self._quantizer.rounded(mix.formats, stage)
            stage(1, "Measuring the mix on held-out inputs")
            outcome = self._quantizer.measure(precision)
            time = self._quantizer.time_of(precision) if outcome.scored else None
            self._measured[key] = MeasuredMix(mix, precision, outcome, time)
        return self._measured[key]
