"""Both measures of an op in one quick read, for fp32 values that are all finite."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.difference import Difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import add_square, bits_of, float_of, frozen, kernel
from numstab_core.numerics.kernels.own_error import OwnError
from numstab_core.numerics.summary import Squares

_BLOCK = 2048  # elements of four arrays, which stay in the first-level cache for the second loop
_EXPONENT = 0x7F800000
_HIGHEST = int(np.float32(1e30).view(np.int32))  # above it, a difference or a ratio could overflow in fp32


@kernel
def _measure(
    low: NDArray[Any], exact: NDArray[Any], reference: NDArray[Any], gradient: NDArray[Any], smallest_normal: np.float32
) -> tuple[NDArray[np.float64], NDArray[np.int32], NDArray[np.int64]]:
    """Maxima are taken of the values' bits, which rise with them, and put NaN above all."""
    sums, maxima, counts = np.zeros(7), np.zeros(5, np.int32), np.zeros(3, np.int64)
    zero, floor, work = np.float32(0), bits_of(smallest_normal), np.empty((7, _BLOCK), np.float32)
    for start in range(0, low.size, _BLOCK):
        stop = min(start + _BLOCK, low.size)
        ys, xs, rs, gs = low[start:stop], exact[start:stop], reference[start:stop], gradient[start:stop]
        highest = peak = worst = worst_ratio = worst_steps = changed = own_lost = lost = np.int32(0)
        for i in range(ys.size):
            y, x, r, g = ys[i], xs[i], rs[i], gs[i]
            highest = max(highest, bits_of(abs(y)), bits_of(abs(x)), bits_of(abs(r)), bits_of(abs(g)))
            changed = np.int32(changed + (y != x))
            y, x, r = (y if g != 0 else zero), (x if g != 0 else zero), (r if g != 0 else zero)
            error, own = abs(r - y), y - x
            own_lost, lost = np.int32(own_lost + ((y == 0) & (x != 0))), np.int32(lost + ((y == 0) & (r != 0)))
            peak, worst = max(peak, bits_of(abs(x))), max(worst, bits_of(error))
            worst_ratio = max(worst_ratio, bits_of(error / abs(r) if r != 0 else zero))
            worst_steps = max(worst_steps, bits_of(error / float_of(np.int32(max(bits_of(r) & _EXPONENT, floor)))))
            work[0, i], work[1, i], work[2, i], work[3, i], work[4, i] = r, y, error, x, own
            work[5, i], work[6, i] = g * own, g * own if abs(x) < smallest_normal else zero
        for row in range(7):
            total = 0.0
            for value in work[row, : ys.size]:
                total = add_square(total, np.float64(value))
            sums[row] += total
        for place, found in enumerate((highest, peak, worst, worst_ratio, worst_steps)):
            maxima[place] = max(maxima[place], found)
        for place, found in enumerate((changed, own_lost, lost)):
            counts[place] += found
    return sums, maxima, counts


def finite_op(
    low: NDArray[Any], exact: NDArray[Any], reference: NDArray[Any], gradient: NDArray[Any], format: Format
) -> tuple[Difference, OwnError] | None:
    """What `difference` and `own_error` give, to fp32's precision. None if it takes those two."""
    if reference.dtype != np.float32:
        return None
    y, x, r, g = (frozen(values, np.float32) for values in (low, exact, reference, gradient))
    sums, maxima, counts = _measure(y, x, r, g, np.float32(format.smallest_normal))
    if maxima.max() > _HIGHEST or not np.isfinite(sums).all():
        return None
    signal, energy, noise, own_signal, own_noise, harm, underflow_harm = sums.tolist()
    (_, peak, worst, ratio, steps), (changed, own_lost, lost) = maxima.view(np.float32).tolist(), counts.tolist()
    squares = Squares(signal), Squares(energy), Squares(noise)
    return (
        Difference(*squares, worst, ratio, steps * 2.0 ** (format.precision - 1), underflow=lost),
        OwnError(own_signal, own_noise, harm, underflow_harm, 0.0, peak, changed, own_lost, 0, 0, 0),
    )
