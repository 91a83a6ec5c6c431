"""Checks the gradient of one input or parameter."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.analyses.gradcheck.differences import FiniteDifferences, examine
from numstab_core.analyses.gradcheck.directions import search_directions
from numstab_core.base.phrases import counted
from numstab_core.rules import gradient_check as rules

_ENOUGH_FAILURES = 10  # with these, there is no need to look beyond the sample
_MOST_LISTED = 1000  # of the elements that are not finite
_SWEEP_ELEMENTS = 3  # whose error is drawn against the step


@dataclass(frozen=True)
class InputVerdict:
    """The verdict on one input, with a row for each element that was checked."""

    verdict: str
    elements: pd.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class RoundingAllowance:
    """How far a right gradient may be off. All but `rtol` are for a gradient that was dumped in a narrow type."""

    rtol: float
    slack: float = 0.0  # allowed at any element
    element_slack: NDArray[np.float64] | None = None  # allowed beyond that, element by element
    unrounded: NDArray[np.float64] | None = None  # autograd's own gradient, in float64


def root_mean_square(values: Any) -> float:
    """Return the root mean square of the finite values, without overflow, or 0 if there are none."""
    finite = np.abs(np.asarray(values)[np.isfinite(values)])
    peak = float(finite.max(initial=0.0))
    return peak * math.sqrt(float(np.mean((finite / peak) ** 2))) if peak else 0.0


def spread_sample(size: int, count: int, seed: int) -> NDArray[np.int64]:
    """Pick one index from each of `count` equal stretches, and always the first and the last."""
    if count >= size:
        return np.arange(size)
    edges = np.arange(count + 1) * size // count
    sample = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    sample[-1], sample[0] = size - 1, 0
    return sample


def check_input(
    differences: FiniteDifferences,
    name: str,
    analytical: NDArray[np.float64],
    count: int,
    rounding: RoundingAllowance,
    largest: float,
) -> InputVerdict:
    """Check `count` elements of one variable's flat gradient one by one, and the rest along random directions.

    `largest` is the peak gradient of any input.
    """
    return _InputCheck(differences, name, analytical, count, rounding, largest).run()


class _InputCheck:
    """Holds what is known of each element of one variable, as `check_input` goes through them."""

    def __init__(
        self,
        differences: FiniteDifferences,
        name: str,
        analytical: NDArray[np.float64],
        count: int,
        rounding: RoundingAllowance,
        largest: float,
    ) -> None:
        self.differences = differences
        self.settings = differences.settings
        self.name = name
        self.analytical = analytical
        self.rounding = rounding
        self.largest = largest
        self.status: dict[int, str] = {}
        self.numerical: dict[int, float] = {}
        self.notes: list[str] = []

        self.not_finite = np.flatnonzero(~np.isfinite(analytical))
        sample = spread_sample(analytical.size, count, self.settings.seed)
        self.sample = np.union1d(sample, self.not_finite[:_MOST_LISTED])
        self.first_looks = {int(index): differences.first_look(name, int(index)) for index in self.sample}
        smooth = [slopes.central for slopes in self.first_looks.values() if slopes.gap <= abs(slopes.central)]
        self.typical = root_mean_square(analytical) or root_mean_square(smooth)
        self.tolerance = rules.tolerance_for(
            rtol=rounding.rtol, atol=self.settings.atol, slack=rounding.slack, typical=self.typical, largest=largest
        )

    def run(self) -> InputVerdict:
        for index in self.first_looks:
            self._decide(index)
        is_covered = True
        has_failed_enough = len(self._with_status("fail")) >= _ENOUGH_FAILURES or self.not_finite.size
        if len(self.sample) < self.analytical.size and not has_failed_enough:
            is_covered = self._cover_the_rest()

        elements = self._table()
        failed = bool(self._with_status("fail"))
        if self.settings.comparison == "norm" and not self.not_finite.size:
            failed = self._norm_is_off(elements) and failed
        self._note_unusual_elements()
        if failed:
            return InputVerdict("fail", elements, self.notes)
        is_vacuous = self._is_vacuous(elements)
        if is_vacuous or not is_covered or self._with_status("undecided") or not self._with_status("pass"):
            return InputVerdict("inconclusive", elements, self.notes)
        return InputVerdict("pass", elements, self.notes)

    def _with_status(self, wanted: str) -> list[int]:
        return [index for index, status in self.status.items() if status == wanted]

    def _decide(self, index: int) -> None:
        first = self.first_looks.get(index) or self.differences.first_look(self.name, index)
        analytical = float(self.analytical[index])
        if not math.isfinite(analytical):
            self.status[index] = "fail"
            self.numerical[index] = first.central
            return
        tolerance = self.tolerance
        if self.rounding.element_slack is not None:
            slack = float(self.rounding.element_slack[index])
            tolerance = replace(tolerance, strict_atol=tolerance.strict_atol + slack)
        self.status[index], self.numerical[index] = examine(
            self.differences, self.name, index, analytical, first, tolerance
        )

    def _cover_the_rest(self) -> bool:
        """Check the elements beyond the sample all at once. Returns whether no notable error can hide among them."""
        values = self.differences.flat(self.name)
        # Other elements with a kink's very value, such as ReLU's zeros, are kinks too.
        is_remaining = np.isfinite(values) & ~np.isin(values, values[self._with_status("kink")])
        is_remaining[self.sample] = False
        rest = np.flatnonzero(is_remaining)
        if not rest.size:
            return True

        # A dump's rounding would drown a direction. So autograd is checked along one, and the dump against autograd.
        unrounded = self.analytical if self.rounding.unrounded is None else self.rounding.unrounded
        allowed = self.tolerance.rtol * abs(unrounded) + self.tolerance.strict_atol
        if self.rounding.element_slack is not None:
            allowed += self.rounding.element_slack
        excess = (abs(self.analytical - unrounded) - allowed)[rest]
        suspects = min(int((excess > 0).sum()), _ENOUGH_FAILURES)
        for index in rest[np.argsort(-excess)[:suspects]]:
            self._decide(int(index))

        hidden_error = search_directions(self.differences, self.name, unrounded, rest, self.tolerance, self._decide)
        covered = f"Random directions covered the other {counted(rest.size, 'element')}"
        if rules.could_hide_a_fault(hidden_error, self.typical, self.settings.atol):
            self.notes.append(f"{covered}, but an error of up to {hidden_error:.2g} could hide there.")
            return False
        self.notes.append(f"{covered}.")
        return True

    def _table(self) -> pd.DataFrame:
        indices = np.array(sorted(self.status))
        analytical = self.analytical[indices]
        numerical = np.array([self.numerical[index] for index in indices])
        error = np.abs(analytical - numerical)
        size = np.maximum(np.abs(analytical), np.abs(numerical))
        return pd.DataFrame(
            {
                "flat": indices,
                "analytical": analytical,
                "numerical": numerical,
                "abs_error": error,
                "rel_error": error / np.where(size == 0, 1, size),
                "status": [self.status[index] for index in indices],
            }
        )

    def _norm_is_off(self, elements: pd.DataFrame) -> bool:
        """Compare the norm of the error with that of the gradient, and note both."""
        decided = elements.query("status in ('pass', 'fail')")
        error = float(np.linalg.norm(decided["abs_error"]))
        norm = float(np.linalg.norm(decided["numerical"]))
        self.notes.append(f"By norm, the error is {error:.3g} against a gradient of {norm:.3g}.")
        return error > self.tolerance.strict_atol + self.tolerance.rtol * norm

    def _note_unusual_elements(self) -> None:
        if self.not_finite.size:
            self.notes.append(f"It has {counted(self.not_finite.size, 'NaN or infinite element')}.")
        kinks = len(self._with_status("kink"))
        if kinks:
            where = counted(kinks, "element")
            self.notes.append(f"At {where} the function has a kink or a jump, where no gradient is the right one.")
        undecided = len(self._with_status("undecided"))
        if undecided:
            where = counted(undecided, "element")
            self.notes.append(f"At {where} the differences are too noisy to decide, at any step.")

    def _is_vacuous(self, elements: pd.DataFrame) -> bool:
        """Whether the gradient is so small that anything would have passed. If it is small, a note says why."""
        peak = float(np.abs(self.analytical).max())
        if rules.is_zero_by_construction(peak, self.largest, self.settings.atol):
            self.notes.append("The output does not depend on it, and its gradient is rightly zero.")
            return False
        confirmed = elements["numerical"][elements["status"] == "pass"].to_numpy()
        peak = max(peak, float(np.abs(confirmed).max(initial=0.0)))
        is_vacuous = peak <= max(self.settings.atol, self.rounding.slack)
        if is_vacuous:
            self.notes.append(
                f"No element is above {peak:.2g}, so the absolute tolerance would pass anything. Lower it, or scale "
                "the function."
            )
        return is_vacuous


def step_errors(differences: FiniteDifferences, name: str, elements: pd.DataFrame) -> dict[float, float]:
    """Measure the median relative error of a few elements at each step size.

    A right gradient gives a V, and a wrong one a floor.
    """
    chosen = elements.query("status == 'fail'")
    if chosen.empty:
        chosen = elements.query("status != 'kink'")
    chosen = chosen.loc[chosen["numerical"].abs().nlargest(_SWEEP_ELEMENTS).index]
    errors = {}
    for step in (10.0**power for power in range(-12, 0)):
        at_this_step = []
        for index, analytical in chosen[["flat", "analytical"]].itertuples(index=False):
            numerical = differences.first_look(name, index, step * max(abs(differences.flat(name)[index]), 1)).central
            at_this_step.append(abs(analytical - numerical) / (max(abs(analytical), abs(numerical)) or 1))
        errors[step] = float(np.median(at_this_step)) if at_this_step else math.nan
    return errors
