"""What one op's own rounding did, weighed by how much each element matters to the model's output."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import add, add_square, bits_of, flat_readonly, float_of, kernel
from numstab_core.numerics.masks import CERTAIN_FILL


@dataclass(frozen=True)
class OwnError:
    """The error that one op adds by itself, apart from what its inputs bring.

    Below, e is an element's own error, x its exact value and g its gradient. The sums and the peak leave out elements
    with g = 0.
    """

    signal: float
    noise: float
    harm: float  # sum of (g e)**2
    underflow_harm: float  # the part of it from below the smallest normal value
    overflow_stake: float  # sum of (g x)**2 over the elements that overflow
    peak: float  # of the true values, also where they overflow
    changed: int  # elements that differ from the exact result, whether they matter or not
    underflow: int
    overflow: int  # made here, from finite inputs
    hidden_overflow: int  # the inputs were already not finite, but the reference is out of range too
    broken: int  # not finite although the true value fits: a weight or a step inside the op overflowed


@kernel
def _weigh(
    low: NDArray[Any],
    exact: NDArray[Any],
    reference: NDArray[Any],
    gradient: NDArray[Any],
    smallest_normal: float,
    largest: float,
) -> tuple[float, float, float, float, float, float, int, int, int, int, int]:
    """Compute the fields of OwnError, in their order."""
    signal = noise = harm = underflow_harm = stake = 0.0
    peak = changed = underflow = overflow = hidden = broken = 0
    for i in range(low.size):
        y, x, g = np.float64(low[i]), np.float64(exact[i]), np.float64(gradient[i])
        lost, known, matters = ~(abs(y) < np.inf), abs(x) < np.inf, g != 0
        true = x if known else np.float64(reference[i])
        # The reference's finfo.min is no overflow, since the candidate puts its own in that place.
        size = abs(true) if (abs(true) < np.inf) & (known | (true > CERTAIN_FILL)) else 0.0
        beyond = lost & (size > largest)
        error = size if lost else y - x
        error = size - largest if beyond else error
        error = error if known & matters else 0.0
        g = g if abs(g) < np.inf else np.float64(0)
        signal, noise = add_square(signal, size if known & matters else 0.0), add_square(noise, error)
        harm = add_square(harm, g * error)
        underflow_harm = add_square(underflow_harm, g * error if size < smallest_normal else 0.0)
        stake = add(stake, (g * size) ** 2 if beyond else 0.0)
        peak = max(peak, bits_of(size if matters else 0.0))
        changed += known & (y != x)
        underflow += matters & known & (y == 0) & (x != 0)
        overflow += int(beyond & known)
        hidden += int(beyond & ~known)
        broken += lost & known & matters & ~beyond
    return signal, noise, harm, underflow_harm, stake, float_of(peak), changed, underflow, overflow, hidden, broken


def own_error(
    low: NDArray[Any], exact: NDArray[Any], reference: NDArray[Any], gradient: NDArray[Any], format: Format
) -> OwnError:
    """Measure the error that an op's own rounding adds to its result `low`.

    `exact` is the op on the same inputs at full precision; `reference` is its value in the independent run. An element
    that overflows counts as clipped, so that its error stays finite.
    """
    y, x, r, g = (flat_readonly(values, reference.dtype) for values in (low, exact, reference, gradient))
    return OwnError(*_weigh(y, x, r, g, format.smallest_normal, format.largest))
