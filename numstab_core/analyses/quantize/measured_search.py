"""Searches for a mix by its estimated harms, and corrects those with what the mixes that it tries really do."""

from dataclasses import dataclass

from numstab_core.analyses.quantize.quantize_options import Budget
from numstab_core.analyses.quantize.quantizer import Quantizer
from numstab_core.analyses.quantize.scores import LayerScores, harm_of
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.precision import Precision
from numstab_core.results.outcome import Outcome
from numstab_core.tensors.converting.mix_search import Mix

_MOST_TRIES = 4  # mixes that are measured for one aim
_NEAR_ENOUGH = 0.85  # of the aim
_CAUTION = 0.95  # each further try aims this much lower, so that the tries end below the aim


@dataclass(frozen=True)
class MeasuredMix:
    mix: Mix  # with its estimate before any correction
    precision: Precision
    outcome: Outcome  # on the held-out inputs

    @property
    def harm(self) -> float:
        return harm_of(self.outcome)


class MeasuredSearch:
    """Finds the mix for a budget. It rounds and measures each mix only once, however often it is asked."""

    def __init__(self, quantizer: Quantizer, scores: LayerScores, progress: Progress) -> None:
        self._quantizer = quantizer
        self._scores = scores
        self._progress = progress
        self._by_estimates = scores.search(quantizer.settings.formats)
        self._measured: dict[bytes, MeasuredMix] = {}

    def for_size(self, budget: Budget) -> MeasuredMix:
        return self._measure(self._scores.within(self._by_estimates, budget))

    def for_kl(self, aim: float) -> MeasuredMix:
        """The smallest mix that was measured to be within the aim, or else the most exact one."""
        floor = self._scores.floor
        correction = 1.0
        for attempt in range(_MOST_TRIES):
            tried = self._within_estimate(floor + _CAUTION**attempt * (aim - floor) / correction)
            if _NEAR_ENOUGH * aim <= tried.harm <= aim:
                break
            correction = min(self._scores.correction(tried.mix.error, tried.harm), 1e6)

        # If none was within the aim, halve the estimated error until one is, or until no mix is more exact.
        while all(tried.harm > aim for tried in self._measured.values()):
            lowest = min(tried.mix.error for tried in self._measured.values())
            if self._within_estimate(floor + (lowest - floor) / 2).mix.error >= lowest:
                return min(self._measured.values(), key=lambda tried: tried.harm)
        within = [tried for tried in self._measured.values() if tried.harm <= aim]
        return min(within, key=lambda tried: tried.mix.bytes)

    def _within_estimate(self, harm: float) -> MeasuredMix:
        return self._measure(self._by_estimates.within_error(harm))

    def _measure(self, mix: Mix) -> MeasuredMix:
        key = mix.choice.tobytes()
        if key not in self._measured:
            left = 0.3 ** len(self._measured)  # of the progress bar. Later mixes share most of their layers.
            stage = stage_progress(self._progress, 1 - left, 1 - 0.3 * left)
            precision = self._quantizer.rounded(mix.formats, stage)
            stage(1, "Measuring the mix on held-out inputs")
            outcome = self._quantizer.measure(precision)
            self._measured[key] = MeasuredMix(mix, precision, outcome)
        return self._measured[key]
