"""Tells a mask's fill, such as -1e4 or -1e9, from values. It would swamp the sums in which two tensors are compared."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MILDEST_FILL = -9e3  # -1e4, with a score added and rounded
_FEWEST_SHARE = 0.01  # fewer are more likely massive activations
_SPREAD, _GAP, _AGREEMENT = 0.02, 8.0, 2.0**-7


def shared_fill(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.bool_]:
    """Where both hold one very negative number, which is common and far below all the other values."""
    finite = np.isfinite(reference)
    if (floor := float(reference[finite].min(initial=0))) > MILDEST_FILL:
        return np.zeros(reference.shape, bool)
    x, y = reference.astype(np.float64), candidate.astype(np.float64)
    filled = finite & (x <= (1 - _SPREAD) * floor)
    others = abs(x[finite & ~filled])
    is_mask = filled.sum() >= max(2, _FEWEST_SHARE * x.size) and others.size and others.max() < -floor / _GAP
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(filled & bool(is_mask) & (abs(x - y) <= -_AGREEMENT * floor))
