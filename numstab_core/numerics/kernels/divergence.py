"""KL between rows of logits, from their difference, which keeps its digits where the two nearly agree."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.kernels.machine import add, flat_readonly, kernel

_SERIES_UP_TO = 1.0  # where ten terms of the exponential's series are right to 1e-7 of its remainder


@kernel
def _by_series(
    reference: NDArray[Any], candidate: NDArray[Any], probabilities: NDArray[Any], divergences: NDArray[np.float64]
) -> None:
    """Fill `divergences` with the KL of each row of flat logits, by the series of exp(z) - 1 - z."""
    classes = reference.size // divergences.size
    for row in range(divergences.size):
        start = row * classes
        before, after, weights = (
            reference[start : start + classes],
            candidate[start : start + classes],
            probabilities[start : start + classes],
        )
        total = weighted_change = 0.0
        for i in range(classes):
            total = add(total, np.float64(weights[i]))
            weighted_change = add(weighted_change, weights[i] * (np.float64(after[i]) - np.float64(before[i])))
        mean, remainder, outside = weighted_change / total, 0.0, 0
        for i in range(classes):
            z = np.float64(after[i]) - np.float64(before[i]) - mean
            outside += int(not abs(z) <= _SERIES_UP_TO)
            tail = 1 / 720 + z * (1 / 5040 + z * (1 / 40320 + z * (1 / 362880 + z * (1 / 3628800))))
            remainder = add(
                remainder, weights[i] * z * z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * tail))))
            )
        divergences[row] = np.nan if outside else math.log1p(remainder / total)


def near_divergences(
    reference: NDArray[Any], candidate: NDArray[Any], probabilities: NDArray[Any]
) -> NDArray[np.float64]:
    """For each row, log(sum p exp(z)), with z the change of a logit less the mean change. That is the KL.

    It is NaN for a row in which a logit moves too far for the series, or is not finite.
    """
    divergences = np.empty(len(reference))
    x, y, p = (flat_readonly(values, reference.dtype) for values in (reference, candidate, probabilities))
    _by_series(x, y, p, divergences)
    return divergences
