"""Recognises the common ways in which a backward pass is wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def recognise(
    analytical: NDArray[Any],
    indices: NDArray[np.int64],
    numerical: NDArray[Any],
    doubled: Callable[[], NDArray[Any] | None],
) -> tuple[str, str] | None:
    """A bug's name and a sentence. `numerical` is at the flat `indices`; `doubled` is for twice the upstream."""
    checked, size = analytical.reshape(-1)[indices], float(np.linalg.norm(numerical))

    def matches(values: NDArray[Any]) -> bool:
        return float(np.linalg.norm(values - numerical)) <= 0.01 * size

    if not size or matches(checked):
        return None
    if not checked.any():
        return "zero", "The gradient is zero throughout. Look for a detach, a no_grad, or a backward that returns None."
    if (twice := doubled()) is not None and np.array_equal(twice, analytical):
        return "upstream_ignored", "The gradient does not depend on the upstream gradient. Multiply by it."
    factor = float(checked @ numerical) / size**2
    if abs(factor + 1) < 0.01 and matches(-checked):
        return "wrong_sign", "The gradient has the wrong sign."
    if factor and len(indices) > 1 and matches(checked / factor):
        return "constant_factor", f"The gradient is {factor:.4g} times what it should be."
    if analytical.ndim >= 2:
        *outer, rows, columns = analytical.shape
        turned = analytical.reshape(*outer, columns, rows).swapaxes(-1, -2), analytical.swapaxes(-1, -2)
        if any(matches(candidate.reshape(-1)[indices]) for candidate in turned):
            return "transposed", "The gradient is transposed."
    return None
