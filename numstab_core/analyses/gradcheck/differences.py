"""Finite differences of one element, and what they say of its analytical gradient. See docs/gradients.md."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.gradcheck.problem import GradientProblem
from numstab_core.rules import gradient_check as rules
from numstab_core.rules.gradient_check import Slopes, Tolerance

# Powers of this scale the step. It is no round number, so that two steps never round alike.
_LADDER_RATIO = 10.37
_LADDER_POWERS = (0, 1, -1, 2, -2, 3, -3, -4, -5, -6, -7, -8, -9)  # in the order in which they are tried


class FiniteDifferences:
    """Takes finite differences of a problem's objective, which is the outputs' dot product with the upstream gradient.

    `tick` is called before each run of the function, to show progress or to stop the check.
    """

    def __init__(
        self, problem: GradientProblem, upstream: NDArray[Any], settings: GradientSettings, tick: Callable[[], None]
    ) -> None:
        self.problem = problem
        self.settings = settings
        self._tick = tick
        base = problem.values().double().numpy()
        # Outputs that are infinite to begin with, such as masked scores, take no part.
        self._finite: Any = slice(None) if np.isfinite(base).all() else np.isfinite(base)
        self.all_finite = not (np.isnan(base) | np.isposinf(base)).any()
        self._base = base[self._finite]
        self._upstream = upstream[self._finite]
        terms = np.abs(self._base * self._upstream)
        self._unit = float(terms.max(initial=0.0)) or 1.0  # which keeps their squares in range
        self._squared_terms = np.square(terms / self._unit)

    def flat(self, name: str) -> NDArray[np.float64]:
        """Return a flat view of a variable. Writing to it changes what the function is given."""
        return self.problem.variables[name].detach().numpy().reshape(-1)

    def change(self, name: str, where: Any, by: Any) -> tuple[float, float]:
        """Return the objective's change when the elements at `where` move `by` so much, and the noise in that change.

        Outputs are subtracted before they are summed, so those that do not move add no noise.
        """
        self._tick()
        flat = self.flat(name)
        before = np.copy(flat[where])
        flat[where] = before + by
        try:
            moved = self.problem.values().numpy()[self._finite] - self._base
        except Exception:  # outside its domain, the user's function may raise. The element is then undecided.
            return math.nan, 0.0
        finally:
            flat[where] = before
        noise = rules.FLOAT64_ROUNDING * self._unit * math.sqrt(float(self._squared_terms.sum(where=moved != 0)) or 1.0)
        return float(np.einsum("i,i", moved, self._upstream)), noise

    def step_for(self, values: Any) -> Any:
        """Return the usual step for each value: the settings' step, times the magnitude where that is above 1."""
        return self.settings.step * np.maximum(np.abs(values), 1.0)

    def slopes(self, name: str, index: int, step: float, both_sides: bool = True) -> Slopes:
        """Take the differences of one element at this step."""
        value = float(self.flat(name)[index])
        step = (value + step) - value  # one that float64 can take exactly
        if not step > 0:
            return Slopes(0.0, math.nan, math.nan, math.inf)
        up, noise = self.change(name, index, step)
        down, other_noise = self.change(name, index, -step) if both_sides else (math.nan, 0.0)
        return Slopes(step, up / step, -down / step, max(noise, other_noise) / step)

    def first_look(self, name: str, index: int, step: float | None = None) -> Slopes:
        """Take the differences of one element by the settings' method, by default at the usual step."""
        step = step or self.step_for(self.flat(name)[index])
        return self.slopes(name, index, step, both_sides=self.settings.method == "central")


def examine(
    differences: FiniteDifferences, name: str, index: int, analytical: float, first: Slopes, tolerance: Tolerance
) -> tuple[str, float]:
    """Decide one element. Returns pass, fail, kink or undecided, with the numerical gradient that shows it.

    A difference can be wrong through noise, curvature or a corner nearby, and each of those changes with the
    step. So an element passes if any step agrees with it, and fails only if three agree on something else.
    """
    ladder = {0: first}  # by the power of _LADDER_RATIO that scales the step
    for power in _LADDER_POWERS:
        if power != 0:
            usual_step = differences.step_for(differences.flat(name)[index])
            ladder[power] = differences.slopes(name, index, usual_step * _LADDER_RATIO**power)
        if rules.agrees(analytical, ladder[power], tolerance):
            return "pass", ladder[power].central
        for middle in (power - 1, power + 1):
            if not {middle + 1, middle, middle - 1} <= ladder.keys():
                continue
            if rules.settles_elsewhere(analytical, ladder[middle + 1], ladder[middle], ladder[middle - 1], tolerance):
                return "fail", ladder[middle].central
        if power == 0 and differences.settings.method == "forward":  # only that method's first look is one-sided
            ladder[0] = differences.slopes(name, index, first.step)
    # Zero may only mean that small steps are absorbed, so it counts if the largest steps give it too.
    is_flat = differences.all_finite and all(ladder[power].central == 0 for power in (3, 2, 1, 0))
    if is_flat and rules.is_clearly_nonzero(analytical, ladder[3].noise, tolerance):
        return "fail", 0.0
    if rules.is_kink(analytical, wide=ladder[1], narrow=ladder[0]):
        return "kink", first.central
    return "undecided", first.central
