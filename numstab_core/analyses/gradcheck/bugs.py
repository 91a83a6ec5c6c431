"""Recognises the common ways in which a backward pass is wrong."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.rules.gradient_check import BUG_MATCH


class KnownBug(NamedTuple):
    name: str  # as the report's `bug` has it
    description: str


def recognise(
    analytical: NDArray[Any],
    indices: NDArray[np.int64],
    numerical: NDArray[Any],
    doubled: Callable[[], NDArray[Any] | None],
) -> KnownBug | None:
    """Name the bug that explains a wrong gradient, if a common one does.

    `numerical` holds the true values at the flat `indices`. `doubled` computes the gradient for twice the upstream
    gradient, or gives None if it cannot.
    """
    checked = analytical.reshape(-1)[indices]
    norm = float(np.linalg.norm(numerical))

    def matches(values: NDArray[Any]) -> bool:
        return float(np.linalg.norm(values - numerical)) <= BUG_MATCH * norm

    if not norm or matches(checked):
        return None
    if not checked.any():
        advice = "Look for a detach, a no_grad, or a backward that returns None."
        return KnownBug("zero", f"The gradient is zero throughout. {advice}")
    for_twice_the_upstream = doubled()
    if for_twice_the_upstream is not None and np.array_equal(for_twice_the_upstream, analytical):
        return KnownBug("upstream_ignored", "The gradient does not depend on the upstream gradient. Multiply by it.")
    factor = float(checked @ numerical) / norm**2
    if abs(factor + 1) < BUG_MATCH and matches(-checked):
        return KnownBug("wrong_sign", "The gradient has the wrong sign.")
    if factor and len(indices) > 1 and matches(checked / factor):
        return KnownBug("constant_factor", f"The gradient is {factor:.4g} times what it should be.")
    if analytical.ndim >= 2:
        *outer, rows, columns = analytical.shape
        transposes = analytical.reshape(*outer, columns, rows).swapaxes(-1, -2), analytical.swapaxes(-1, -2)
        if any(matches(transpose.reshape(-1)[indices]) for transpose in transposes):
            return KnownBug("transposed", "The gradient is transposed.")
    return None
