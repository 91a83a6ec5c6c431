"""How much error a fix may leave."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from numstab_core.analyses.defaults import MAX_KL, MIN_SQNR_DB
from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import with_changes
from numstab_core.results.outputs.outcome import Outcome, SampleCount
from numstab_core.results.outputs.slices import OutputSlice
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.slices import share_of_limit, worst_slice
from numstab_core.rules.task_measures import share_of_limits

# As between the usual budget for the whole output, and the usual limit for its worst example.
_WORST_BELOW_MEAN_DB = 5
_WORST_OVER_MEAN_KL = 5
_ONE_IN_TWENTY = 1.645  # standard deviations
_FEWEST_FOR_A_SPREAD = 3  # inputs


@dataclass(frozen=True)
class ErrorBudget:
    """The limits that a fix must keep. Each of the first two is None where it does not apply to the output."""

    max_kl: float | None
    min_sqnr_db: float | None
    thresholds: Thresholds = field(default_factory=Thresholds)  # by which the fixed model must be judged safe

    def used(self, outcome: Outcome) -> float:
        """The share of the budget that this error takes. Slices and the task's measures have their risky limits."""
        of_slices = (share_of_limit(part, self.thresholds) for part in outcome.slices)
        return max([self._used_by_the_whole(outcome), *of_slices])

    def used_on_a_hard_input(self, sqnrs_db: Sequence[float]) -> float:
        """The share of the SQNR's budget that one new input in twenty would exceed, from the SQNR of each input so far.

        It is a prediction bound. The last factor is near enough to what Student's t adds for few inputs.
        """
        finite = [sqnr for sqnr in sqnrs_db if math.isfinite(sqnr)]
        count = len(finite)
        if self.min_sqnr_db is None or count < _FEWEST_FOR_A_SPREAD:
            return 0.0
        margin = _ONE_IN_TWENTY * statistics.stdev(finite) * math.sqrt(1 + 1 / count) * count / (count - 1)
        return 10 ** min((self.min_sqnr_db - statistics.fmean(finite) + margin) / 10, 300)

    def hidden_slice(self, outcome: Outcome) -> OutputSlice | None:
        """The slice that is furthest past its limit, if the whole output is nearer to its own."""
        part = worst_slice(outcome.slices, self.thresholds)
        if part and share_of_limit(part, self.thresholds) > max(self._used_by_the_whole(outcome), 1):
            return part
        return None

    def _used_by_the_whole(self, outcome: Outcome) -> float:
        if not outcome.scored:
            return math.inf
        shares = [share_of_limits(outcome.metrics, self.thresholds)]
        if self.max_kl is not None and outcome.kl:
            max_kl = min(self.max_kl, self.thresholds.risky_kl, self.thresholds.unsafe_kl)
            shares.append(outcome.kl / max_kl if max_kl else math.inf)
        if self.min_sqnr_db is not None:
            shortfall_db = (
                max(self.min_sqnr_db, self.thresholds.risky_sqnr_db, self.thresholds.unsafe_sqnr_db) - outcome.sqnr_db
            )
            shares.append(10 ** min(shortfall_db / 10, 300))
        return max(shares)


@dataclass(frozen=True)
class BudgetOptions:
    """A budget as it is asked for, before the model's output is known. Making one checks it."""

    max_kl: float = MAX_KL
    min_sqnr_db: float | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)  # those that the user has set

    def __post_init__(self) -> None:
        given = {"max_kl": self.max_kl} | ({} if self.min_sqnr_db is None else {"min_sqnr_db": self.min_sqnr_db})
        for name, value in given.items():
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise NumstabError(f"{name} must be a number above 0, not {value!r}.")
        with_changes(Thresholds(), self.thresholds)

    def for_output(self, extent: SampleCount) -> ErrorBudget:
        """The budget with the parts that apply to such an output."""
        max_kl = self.max_kl if extent.rows else None
        min_sqnr_db = self.min_sqnr_db or (MIN_SQNR_DB if extent.by_sqnr else None)
        return ErrorBudget(max_kl, min_sqnr_db, with_changes(_loosened_for(max_kl, min_sqnr_db), self.thresholds))


def _loosened_for(max_kl: float | None, min_sqnr_db: float | None) -> Thresholds:
    """The usual thresholds, moved as far as it takes for an error within a looser budget to count as safe."""
    thresholds = Thresholds()
    if max_kl is not None and max_kl > thresholds.risky_kl:
        risky = _WORST_OVER_MEAN_KL * max_kl
        thresholds = replace(thresholds, risky_kl=risky, unsafe_kl=thresholds.unsafe_kl * risky / thresholds.risky_kl)
    if min_sqnr_db is not None:
        risky = max(min(thresholds.risky_sqnr_db, min_sqnr_db - _WORST_BELOW_MEAN_DB), 0)
        thresholds = replace(thresholds, risky_sqnr_db=risky, unsafe_sqnr_db=min(thresholds.unsafe_sqnr_db, risky))
    return thresholds
