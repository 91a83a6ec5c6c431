"""Checks the gradient of one input or parameter."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.analyses.gradcheck.differences import Differ, Slopes, Tolerance, examine
from numstab_core.analyses.gradcheck.directions import search
from numstab_core.base.phrases import counted

_ENOUGH_FAILURES = 10  # with these, there is no need to look beyond the sample
_MOST_LISTED = 1000  # of the elements that are not finite
_HIDEABLE = 0.05  # if an error of this much of a typical element could hide beyond the sample, it is no pass
_ZERO = 1e-9  # of the largest gradient of any input: below this, one is zero by construction
_SWEEP_ELEMENTS = 3


@dataclass(frozen=True)
class Checked:
    verdict: str
    elements: pd.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class Rounding:
    """How far a right gradient may be off."""

    rtol: float
    slack: float = 0.0  # for a dump in a narrow type: at any element
    each: NDArray[np.float64] | None = None  # and beyond that, at each
    unrounded: NDArray[np.float64] | None = None  # autograd's own gradient, in float64


def root_mean_square(values: Any) -> float:
    finite = np.abs(np.asarray(values)[np.isfinite(values)])
    peak = float(finite.max(initial=0.0))
    return peak * math.sqrt(float(np.mean((finite / peak) ** 2))) if peak else 0.0


def spread_sample(size: int, count: int, seed: int) -> NDArray[np.int64]:
    """One element from each of `count` equal stretches, and always the first and the last."""
    if count >= size:
        return np.arange(size)
    edges = np.arange(count + 1) * size // count
    sample = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    sample[-1], sample[0] = size - 1, 0
    return sample


def check_input(
    differ: Differ, name: str, analytical: NDArray[np.float64], count: int, rounding: Rounding, largest: float
) -> Checked:
    """`analytical` is flat, and `largest` the peak gradient of any input."""
    settings, results = differ.settings, dict[int, tuple[str, float]]()
    broken = np.flatnonzero(~np.isfinite(analytical))
    sample = np.union1d(spread_sample(analytical.size, count, settings.seed), broken[:_MOST_LISTED])
    looks = {int(index): differ.first_look(name, int(index)) for index in sample}
    seen = [slopes.central for slopes in looks.values() if slopes.gap <= abs(slopes.central)]
    scale = root_mean_square(analytical) or root_mean_square(seen)
    rtol, slack = rounding.rtol, rounding.slack
    tolerance = Tolerance(rtol, settings.atol, slack + min(settings.atol, max(rtol * scale, _ZERO * largest)))

    def decide(index: int, first: Slopes | None = None) -> None:
        first = first or differ.first_look(name, index)
        if math.isfinite(analytical[index]):
            own = tolerance.strict_atol + (0.0 if rounding.each is None else float(rounding.each[index]))
            results[index] = examine(
                differ, name, index, float(analytical[index]), first, replace(tolerance, strict_atol=own)
            )
        else:
            results[index] = "fail", first.central

    for index, first in looks.items():
        decide(index, first)

    def having(status: str) -> list[int]:
        return [index for index, (found, _) in results.items() if found == status]

    notes, uncovered = [], False
    if len(sample) < analytical.size and len(having("fail")) < _ENOUGH_FAILURES and not broken.size:
        # Other elements with a kink's very value, such as ReLU's zeros, are kinks too.
        values = differ.flat(name)
        remaining = np.isfinite(values) & ~np.isin(values, values[having("kink")])
        remaining[sample] = False
        if remaining.any():
            # The dump's rounding would drown a direction. So autograd is moved along one, and the dump held to that.
            stand_in, rest = analytical if rounding.unrounded is None else rounding.unrounded, np.flatnonzero(remaining)
            allowed = rtol * abs(stand_in) + tolerance.strict_atol + (0 if rounding.each is None else rounding.each)
            apart = (abs(analytical - stand_in) - allowed)[rest]
            for index in rest[np.argsort(-apart)[: min(int((apart > 0).sum()), _ENOUGH_FAILURES)]]:
                decide(int(index))
            hidden = search(differ, name, stand_in, rest, tolerance, decide)
            uncovered = hidden > max(_HIDEABLE * scale, settings.atol)
            reach = f", but an error of up to {hidden:.2g} could hide there" * uncovered
            notes.append(f"Random directions covered the other {counted(int(remaining.sum()), 'element')}{reach}.")

    indices = np.array(sorted(results))
    numerical = np.array([results[index][1] for index in indices])
    error = np.abs(analytical[indices] - numerical)
    size = np.maximum(np.abs(analytical[indices]), np.abs(numerical))
    elements = pd.DataFrame(
        {"flat": indices, "analytical": analytical[indices], "numerical": numerical, "abs_error": error}
    )
    elements = elements.assign(rel_error=error / np.where(size == 0, 1, size), status=[results[i][0] for i in indices])

    failed = bool(having("fail"))
    if settings.comparison == "norm" and not broken.size:
        decided = elements.query("status in ('pass', 'fail')")
        distance, norm = (float(np.linalg.norm(decided[column])) for column in ("abs_error", "numerical"))
        failed = failed and distance > tolerance.strict_atol + rtol * norm
        notes.append(f"By norm, the error is {distance:.3g} against a gradient of {norm:.3g}.")
    if broken.size:
        notes.append(f"It has {counted(broken.size, 'NaN or infinite element')}.")
    if kinks := having("kink"):
        notes.append(
            f"At {counted(len(kinks), 'element')} the function has a kink or a jump, where no gradient is "
            "the right one."
        )
    if undecided := having("undecided"):
        notes.append(f"At {counted(len(undecided), 'element')} the differences are too noisy to decide, at any step.")
    peak = max(float(np.abs(analytical).max()), float(size[elements["status"] == "pass"].max(initial=0.0)))
    by_construction = largest > settings.atol and float(np.abs(analytical).max()) <= _ZERO * largest
    vacuous = peak <= max(settings.atol, slack) and not by_construction and not failed
    if by_construction and not failed:
        notes.append("The output does not depend on it, and its gradient is rightly zero.")
    if vacuous:
        notes.append(
            f"No element is above {peak:.2g}, so the absolute tolerance would pass anything. Lower it, or scale "
            "the function."
        )
    doubtful = undecided or uncovered or vacuous or not having("pass")
    return Checked("fail" if failed else "inconclusive" if doubtful else "pass", elements, notes)


def step_errors(differ: Differ, name: str, elements: pd.DataFrame) -> dict[float, float]:
    """The median relative error of a few elements at each step. A right gradient gives a V, a wrong one a floor."""
    chosen = (
        elements.query("status == 'fail'")
        if (elements["status"] == "fail").any()
        else elements.query("status != 'kink'")
    )
    chosen = chosen.loc[chosen["numerical"].abs().nlargest(_SWEEP_ELEMENTS).index]
    errors = {}
    for step in (10.0**power for power in range(-12, 0)):
        found = []
        for index, analytical in chosen[["flat", "analytical"]].itertuples(index=False):
            numerical = differ.first_look(name, index, step * max(abs(differ.flat(name)[index]), 1)).central
            found.append(abs(analytical - numerical) / (max(abs(analytical), abs(numerical)) or 1))
        errors[step] = float(np.median(found)) if found else math.nan
    return errors
