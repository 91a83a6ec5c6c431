"""KL between rows of logits, from their difference, which keeps its digits where the two nearly agree."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.kernels.machine import add, frozen, kernel

_SERIES_UP_TO = 1.0  # where ten terms of the exponential's series are right to 1e-7 of its remainder


@kernel
def _by_series(x: NDArray[Any], y: NDArray[Any], p: NDArray[Any], found: NDArray[np.float64]) -> None:
    classes = x.size // found.size
    for row in range(found.size):
        start = row * classes
        first, second, weights = x[start : start + classes], y[start : start + classes], p[start : start + classes]
        total = moved = 0.0
        for i in range(classes):
            total = add(total, np.float64(weights[i]))
            moved = add(moved, weights[i] * (np.float64(second[i]) - np.float64(first[i])))
        mean, remainder, outside = moved / total, 0.0, 0
        for i in range(classes):
            z = np.float64(second[i]) - np.float64(first[i]) - mean
            outside += int(not abs(z) <= _SERIES_UP_TO)
            tail = 1 / 720 + z * (1 / 5040 + z * (1 / 40320 + z * (1 / 362880 + z * (1 / 3628800))))
            remainder = add(
                remainder, weights[i] * z * z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * tail))))
            )
        found[row] = np.nan if outside else math.log1p(remainder / total)


def near_divergences(
    reference: NDArray[Any], candidate: NDArray[Any], probabilities: NDArray[Any]
) -> NDArray[np.float64]:
    """For each row, log(sum p exp(z)), with z the change of a logit less the mean change. That is the KL.

    It is NaN for a row in which a logit moves too far for the series, or is not finite.
    """
    found = np.empty(len(reference))
    x, y, p = (frozen(values, reference.dtype) for values in (reference, candidate, probabilities))
    _by_series(x, y, p, found)
    return found
