"""Finite differences of one element, and what they say of its analytical gradient. See docs/gradients.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.analyses.gradcheck.problem import Problem

_ROUNDING = 4 * 2.0**-53  # what a few float64 ops leave in a result
# Powers of this scale the step. It is no round number, so that two steps never round alike.
_LADDER_RATIO = 10.37
_LADDER = (1, -1, 2, -2, 3, -3, -4, -5, -6, -7, -8, -9)


@dataclass(frozen=True)
class Slopes:
    step: float
    forward: float
    backward: float
    noise: float  # what the outputs' rounding could add to either

    @property
    def central(self) -> float:
        """One side alone, at a domain's edge."""
        sides = [slope for slope in (self.forward, self.backward) if math.isfinite(slope)]
        return sum(sides) / len(sides) if sides else math.nan

    @property
    def gap(self) -> float:
        return gap if math.isfinite(gap := abs(self.forward - self.backward)) else 0.0


class Differ:
    """Changes of the objective, which is the outputs' product with the upstream gradient."""

    def __init__(
        self, problem: Problem, upstream: NDArray[Any], settings: GradientSettings, tick: Callable[[], None]
    ) -> None:
        self.problem, self.settings, self._tick = problem, settings, tick
        base = problem.values().double().numpy()
        # Outputs that are infinite to begin with, such as masked scores, take no part.
        self._used: Any = slice(None) if np.isfinite(base).all() else np.isfinite(base)
        self.all_finite = not (np.isnan(base) | np.isposinf(base)).any()
        self._base, self._upstream = base[self._used], upstream[self._used]
        self._sizes = np.abs(self._base * self._upstream)
        self._unit = float(self._sizes.max(initial=0.0)) or 1.0
        self._squares = np.square(self._sizes / self._unit)

    def flat(self, name: str) -> NDArray[np.float64]:
        return self.problem.variables[name].detach().numpy().reshape(-1)

    def change(self, name: str, where: Any, by: Any) -> tuple[float, float]:
        """The change from moving these elements, and its noise. Outputs are subtracted before they are summed."""
        self._tick()
        flat = self.flat(name)
        before = np.copy(flat[where])
        flat[where] = before + by
        try:
            moved = self.problem.values().numpy()[self._used] - self._base
        except Exception:  # outside its domain, a function may raise instead of giving NaN
            return math.nan, 0.0
        finally:
            flat[where] = before
        noise = _ROUNDING * self._unit * math.sqrt(float(self._squares.sum(where=moved != 0)) or 1.0)
        return float(np.einsum("i,i", moved, self._upstream)), noise

    def step_for(self, values: Any) -> Any:
        return self.settings.step * np.maximum(np.abs(values), 1.0)

    def slopes(self, name: str, index: int, step: float, both: bool = True) -> Slopes:
        value = float(self.flat(name)[index])
        step = (value + step) - value  # one that float64 can take exactly
        if not step > 0:
            return Slopes(0.0, math.nan, math.nan, math.inf)
        up, noise = self.change(name, index, step)
        down, other_noise = self.change(name, index, -step) if both else (math.nan, 0.0)
        return Slopes(step, up / step, -down / step, max(noise, other_noise) / step)

    def first_look(self, name: str, index: int, step: float | None = None) -> Slopes:
        """By the method that the settings choose."""
        step = step or self.step_for(self.flat(name)[index])
        return self.slopes(name, index, step, self.settings.method == "central")


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    strict_atol: float  # tightened for small gradients, as far as the noise allows

    def around(self, numerical: float, noise: float) -> float:
        return self.rtol * abs(numerical) + max(self.strict_atol, min(self.atol, 4 * noise))


def examine(
    differ: Differ, name: str, index: int, analytical: float, first: Slopes, tolerance: Tolerance
) -> tuple[str, float]:
    """One of pass, fail, kink and undecided, with the numerical gradient that shows it.

    A difference can be wrong through noise, curvature or a corner nearby, and each of those changes with the
    step. So an element passes if any step agrees with it, and fails only if three agree on something else.
    """
    ladder = {0: first}
    for power in (0, *_LADDER):
        if power:
            ladder[power] = differ.slopes(name, index, differ.step_for(differ.flat(name)[index]) * _LADDER_RATIO**power)
        slopes = ladder[power]
        numerical = slopes.central  # only the first look of the forward method is one-sided
        allowed = tolerance.around(numerical, slopes.noise)
        smooth = slopes.gap <= 0.1 * abs(numerical) + 4 * allowed
        if abs(analytical - numerical) <= allowed and slopes.noise <= allowed and smooth:
            return "pass", numerical
        for middle in (power - 1, power + 1):
            three = [ladder[p] for p in (middle + 1, middle, middle - 1) if p in ladder]
            if len(three) == 3 and (settled := _plateau(three, analytical, tolerance)) is not None:
                return "fail", settled
        if not power and differ.settings.method == "forward":
            ladder[0] = differ.slopes(name, index, first.step)
    # Zero may only mean that small steps are absorbed, so it counts if the largest steps give it too.
    flat = differ.all_finite and all(ladder[power].central == 0 for power in (3, 2, 1, 0))
    if flat and abs(analytical) > tolerance.around(0, ladder[3].noise) + 4 * ladder[3].noise:
        return "fail", 0.0
    return "kink" if _is_kink(ladder[1], ladder[0], analytical) else "undecided", first.central


def _plateau(three: list[Slopes], analytical: float, tolerance: Tolerance) -> float | None:
    estimates = [slopes.central for slopes in three]
    numerical, noise = estimates[1], three[1].noise
    if not all(map(math.isfinite, estimates)) or 0 in estimates:
        return None
    allowed, distance = tolerance.around(numerical, noise), abs(analytical - numerical)
    spread = max(max(estimates) - min(estimates), three[2].gap)
    steady = spread < 0.5 * distance and spread < 0.1 * abs(numerical) + max(
        allowed, 0.01 * distance * (abs(estimates[2]) < abs(estimates[0]))
    )
    return numerical if steady and distance > allowed + spread + 4 * noise else None


def _is_kink(wide: Slopes, narrow: Slopes, analytical: float) -> bool:
    """The two sides differ, and each holds steady as the step shrinks; or the value jumps by a steady amount."""
    if not narrow.gap > 10 * narrow.noise:
        return False
    drift = abs(wide.forward - narrow.forward) + abs(wide.backward - narrow.backward)
    corner = drift < 0.05 * narrow.gap and abs(analytical - narrow.central) <= 2 * narrow.gap
    return corner or math.isclose(wide.gap * wide.step, narrow.gap * narrow.step, rel_tol=1e-3)
