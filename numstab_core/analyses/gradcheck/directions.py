"""Covers the elements beyond the sample: moves them all at once, and bisects down to any that disagree."""

import heapq
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.gradcheck.differences import FiniteDifferences
from numstab_core.rules.gradient_check import NOISE_MARGIN, Tolerance

_MOST_SUSPECTS = 12
# Each element moves by a random multiple of its step. The moves are unequal, so that two errors cannot cancel.
_LEAST_MOVE, _GREATEST_MOVE = 0.5, 1.5
_BACKGROUND = 10  # a residual this many times under the tolerance is not worth following


class _Attempt(NamedTuple):
    """One move of all the elements at once."""

    hidden_error: float  # the largest error of one element that the residual leaves room for
    move: NDArray[np.float64]
    least_move: float  # of an element with the median step
    residual: float


class _Stretch(NamedTuple):
    """A run of the elements that is yet to be bisected. A heap gives the one with the largest residual first."""

    priority: float
    start: int
    stop: int
    residual: float


def _stretch(start: int, stop: int, residual: float) -> _Stretch:
    return _Stretch(-abs(residual), start, stop, residual)


def search_directions(
    differences: FiniteDifferences,
    name: str,
    analytical: NDArray[np.float64],
    indices: NDArray[np.int64],
    tolerance: Tolerance,
    examine: Callable[[int], object],
) -> float:
    """Check the elements at `indices` together, and call `examine` on each that seems to be wrong.

    Returns the largest error that could still hide in one element.
    """
    values = differences.flat(name)[indices]
    random = np.random.default_rng(differences.settings.seed)
    direction = random.uniform(_LEAST_MOVE, _GREATEST_MOVE, indices.size) * random.choice([-1.0, 1.0], indices.size)

    def residual_of(move: NDArray[Any], start: int, stop: int) -> tuple[float, float]:
        """Return the part of the objective's change that the analytical gradient does not predict, and its noise."""
        where, by = indices[start:stop], move[start:stop]
        up, noise = differences.change(name, where, by)
        down, _ = differences.change(name, where, -by)
        residual = (up - down) / 2 - float(np.einsum("i,i", analytical[where], by))
        return (residual if math.isfinite(residual) else math.inf), NOISE_MARGIN * noise

    # A wrong gradient shows at every step. Corners, curvature and a domain's edge go as the step shrinks.
    usual = differences.step_for(values)
    relative = np.where(values == 0, usual / 100, differences.settings.step * np.abs(values))
    attempts = []
    for steps in (usual, usual / 100, relative, relative / 100, usual * 30):
        move = (values + steps * direction) - values  # one that float64 can make exactly
        least_move = _LEAST_MOVE * float(np.median(steps))
        residual, noise = residual_of(move, 0, indices.size)
        hidden_error = (abs(residual) + noise) / least_move
        if hidden_error <= tolerance.strict_atol:
            return hidden_error
        attempts.append(_Attempt(hidden_error, move, least_move, residual))
    best = min(attempts, key=lambda attempt: attempt.hidden_error)

    pending = [_stretch(0, indices.size, best.residual)]
    for _ in range(_MOST_SUSPECTS):
        if not (pending and abs(pending[0].residual) > best.least_move * tolerance.strict_atol):
            break
        _, start, stop, residual = heapq.heappop(pending)
        while stop - start > 1:
            middle = (start + stop) // 2
            left, _ = residual_of(best.move, start, middle)
            right = residual - left
            if not math.isfinite(right):
                right, _ = residual_of(best.move, middle, stop)
            if abs(left) > abs(right):
                heapq.heappush(pending, _stretch(middle, stop, right))
                stop, residual = middle, left
            else:
                heapq.heappush(pending, _stretch(start, middle, left))
                start, residual = middle, right
        examine(int(indices[start]))
        if abs(residual) < abs(best.move[start]) * tolerance.around(analytical[indices[start]], 0) / _BACKGROUND:
            break  # the strongest lead was only background, and so are the others
    largest_left = max((abs(stretch.residual) for stretch in pending), default=0.0)
    return (largest_left + noise) / best.least_move
