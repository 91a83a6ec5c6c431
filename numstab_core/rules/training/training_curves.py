"""A run's curves as the rules look at them, and what is usual in them."""

from functools import cached_property

import numpy as np
import pandas as pd

from numstab_core.results.training.curves import failures, first_failure
from numstab_core.rules.rule import Location

# What is usual at a step is the median of up to 50 before it, which no short spike can move. It takes 8 to say.
_WINDOW = 50
SHORTEST_WINDOW = 8
CONVERGED = 0.01  # of the early loss
LASTING = 3  # steps after the first. A hard batch is over with its step, while harm to the weights stays.


class TrainingCurves:
    """A run's curves, with a row for each step, and the subsets of those rows that the rules look at."""

    location = Location()

    def __init__(self, curves: pd.DataFrame) -> None:
        self.curves = curves
        self.failed = failures(curves)
        self.skipped = curves[curves["skipped"] & curves["fault"].notna()].drop(self.failed.index, errors="ignore")
        self.scaled = curves[curves["loss_scale"].notna()]
        # If it never recovers, what follows the first NaN says nothing more.
        failure = first_failure(curves)
        if failure is not None and not np.isfinite(curves["loss"].iloc[-1]):
            curves = curves[curves["step"] < failure]
        self.with_norm = curves[np.isfinite(curves["grad_norm"])]
        self.with_loss = curves[np.isfinite(curves["loss"])]

    @cached_property
    def early_norm(self) -> float:
        """The median gradient norm of the first steps, or 0 if there is none to go by."""
        norm = self.with_norm["grad_norm"]
        return float(norm.iloc[: min(SHORTEST_WINDOW, len(norm) // 2)].median()) if len(norm) > 1 else 0.0

    @cached_property
    def early_loss(self) -> float:
        """The size of the loss at the start: the larger of the first loss, and the median of the first steps."""
        loss = self.with_loss["loss"].abs().iloc[:SHORTEST_WINDOW]
        return float(max(loss.iloc[0], loss.median())) if len(loss) else 0.0

    @cached_property
    def has_converged(self) -> bool:
        late = self.with_loss["loss"].iloc[-SHORTEST_WINDOW:]
        return bool(len(late) and abs(late.median()) < CONVERGED * self.early_loss)

    @property
    def is_at_rest(self) -> bool:
        """Whether there is little left to learn. A loss with noise in it stays high, but its gradient does not."""
        late_norm = self.with_norm["grad_norm"].iloc[-SHORTEST_WINDOW:].median()
        return self.has_converged or bool(late_norm < 1e-3 * self.early_norm)


def usual_before(values: "pd.Series[float]", quantile: float = 0.5) -> "pd.Series[float]":
    """Return, for each step, a quantile of the values at the steps before it."""
    return values.rolling(_WINDOW, SHORTEST_WINDOW).quantile(quantile).shift()


def lasts(steps: "pd.Series[int]", is_high: "pd.Series[bool]") -> "pd.Series[bool]":
    """Mark the high steps that belong to a lasting, unbroken stretch of them."""
    stretches = steps.where(is_high).groupby((~is_high).cumsum())
    return is_high & (stretches.transform("max") - stretches.transform("min") >= LASTING)


def last_rows(steps: pd.DataFrame, marks: "pd.Series[bool]") -> pd.DataFrame:
    """Return the unbroken stretch of marked steps with which the run ends."""
    return steps.tail(int(marks[::-1].cummin().sum()))
