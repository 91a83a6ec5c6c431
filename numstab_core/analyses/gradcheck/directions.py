"""Covers the elements beyond the sample: moves them all at once, and bisects down to any that disagree."""

import heapq
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.analyses.gradcheck.differences import Differ, Tolerance

_MOST_SUSPECTS = 12


def search(
    differ: Differ,
    name: str,
    analytical: NDArray[np.float64],
    rest: NDArray[np.int64],
    tolerance: Tolerance,
    examine: Callable[[int], object],
) -> float:
    """Calls `examine` on each suspect among `rest`. Returns the largest error that could still hide in one element."""
    values, random = differ.flat(name)[rest], np.random.default_rng(differ.settings.seed)
    # Of unequal sizes, so that two errors cannot cancel.
    signs = random.uniform(0.5, 1.5, rest.size) * random.choice([-1.0, 1.0], rest.size)

    def residual(move: NDArray[Any], start: int, stop: int) -> tuple[float, float]:
        where, by = rest[start:stop], move[start:stop]
        (up, noise), (down, _) = differ.change(name, where, by), differ.change(name, where, -by)
        found = (up - down) / 2 - float(np.einsum("i,i", analytical[where], by))
        return (found if math.isfinite(found) else math.inf), 4 * noise

    # A wrong gradient shows at every step. Corners, curvature and a domain's edge go as the step shrinks.
    usual = differ.step_for(values)
    relative = np.where(values == 0, usual / 100, differ.settings.step * np.abs(values))
    attempts: list[tuple[float, int, Any, float, float]] = []
    for steps in (usual, usual / 100, relative, relative / 100, usual * 30):
        move, typical = (values + steps * signs) - values, float(np.median(steps))
        whole, noise = residual(move, 0, rest.size)
        hidden = (abs(whole) + noise) / (0.5 * typical)
        attempts.append((hidden, len(attempts), move, typical, whole))
        if hidden <= tolerance.strict_atol:
            return hidden
    hidden, _, move, typical, whole = min(attempts)

    parts, suspects = [(-abs(whole), 0, rest.size, whole)], 0
    while parts and suspects < _MOST_SUSPECTS and -parts[0][0] > 0.5 * typical * tolerance.strict_atol:
        _, start, stop, found = heapq.heappop(parts)
        while stop - start > 1:
            middle = (start + stop) // 2
            left = residual(move, start, middle)[0]
            right = found - left if math.isfinite(found - left) else residual(move, middle, stop)[0]
            lesser, greater = sorted([(abs(left), start, middle, left), (abs(right), middle, stop, right)])
            heapq.heappush(parts, (-lesser[0], *lesser[1:]))
            _, start, stop, found = greater
        examine(int(rest[start]))
        suspects += 1
        if abs(found) < abs(move[start]) * tolerance.around(analytical[rest[start]], 0) / 10:
            break  # the strongest lead was only background, and so are the others
    return (max((-part[0] for part in parts), default=0.0) + noise) / (0.5 * typical)
