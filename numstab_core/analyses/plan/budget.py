"""How much error a fix may leave."""

import math
from dataclasses import dataclass

from numstab_core.analyses.defaults import MIN_SQNR_DB
from numstab_core.base.errors import NumstabError
from numstab_core.results.outcome import Outcome, SampleCount
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Status
from numstab_core.rules.task_measures import share_of_limits


@dataclass(frozen=True)
class ErrorBudget:
    max_kl: float | None
    min_sqnr_db: float | None

    def used(self, run: Outcome) -> float:
        """The share of it that this run's error takes. The task's own measures must also stay short of risky."""
        if run.status != Status.SCORED:
            return math.inf
        by_kl = 0.0 if self.max_kl is None else (run.kl or 0.0) / self.max_kl
        by_sqnr = 0.0 if self.min_sqnr_db is None else 10 ** min((self.min_sqnr_db - run.sqnr_db) / 10, 300)
        return max(by_kl, by_sqnr, share_of_limits(run.metrics, self._for_worst_cases()))

    def _for_worst_cases(self) -> Thresholds:
        """A budget that is looser than the usual limits loosens those of the worst tokens and batches too."""
        usual = Thresholds()
        return Thresholds(
            unsafe_kl=usual.unsafe_kl * max((self.max_kl or 0) / usual.risky_kl, 1),
            risky_sqnr_db=max(min(usual.risky_sqnr_db, (self.min_sqnr_db or math.inf) - 5), 0),
        )


def budget_for(extent: SampleCount, max_kl: float, min_sqnr_db: float | None) -> ErrorBudget:
    """With the parts that apply to such an output."""
    return ErrorBudget(max_kl if extent.rows else None, min_sqnr_db or (MIN_SQNR_DB if extent.by_sqnr else None))


def check_budget(max_kl: float, min_sqnr_db: float | None) -> None:
    for name, value in (("max_kl", max_kl), ("min_sqnr_db", 1 if min_sqnr_db is None else min_sqnr_db)):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise NumstabError(f"{name} must be a number above 0, not {value!r}.")
