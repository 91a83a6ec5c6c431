"""An op's total error and its own error in one quick read, for fp32 values that are all finite."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.difference import Difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import add_square, bits_of, flat_readonly, float_of, kernel
from numstab_core.numerics.kernels.own_error import OwnError
from numstab_core.numerics.summary import SumOfSquares

_BLOCK = 2048  # elements of four arrays, which stay in the first-level cache for the second loop
_EXPONENT = 0x7F800000
_HIGHEST = int(np.float32(1e30).view(np.int32))  # above it, a difference or a ratio could overflow in fp32


@kernel
def _measure(
    low: NDArray[Any], exact: NDArray[Any], reference: NDArray[Any], gradient: NDArray[Any], smallest_normal: np.float32
) -> tuple[NDArray[np.float64], NDArray[np.int32], NDArray[np.int64]]:
    """Gather the sums, maxima and counts that `measure_finite_op` unpacks.

    y is the op's result in low precision, x its exact result on the same inputs, r the reference and g the gradient.
    Maxima are taken of the values' bits, which rise with them, and put NaN above all.
    """
    sums, maxima, counts = np.zeros(7), np.zeros(5, np.int32), np.zeros(3, np.int64)
    zero = np.float32(0)
    floor = bits_of(smallest_normal)
    terms = np.empty((7, _BLOCK), np.float32)  # a row of terms for each sum of squares
    for start in range(0, low.size, _BLOCK):
        stop = min(start + _BLOCK, low.size)
        ys, xs, rs, gs = low[start:stop], exact[start:stop], reference[start:stop], gradient[start:stop]
        highest = peak = max_error = max_relative = max_in_binades = changed = op_underflow = underflow = np.int32(0)
        for i in range(ys.size):
            y, x, r, g = ys[i], xs[i], rs[i], gs[i]
            highest = max(highest, bits_of(abs(y)), bits_of(abs(x)), bits_of(abs(r)), bits_of(abs(g)))
            changed = np.int32(changed + (y != x))
            y, x, r = (y if g != 0 else zero), (x if g != 0 else zero), (r if g != 0 else zero)
            error, op_error = abs(r - y), y - x
            op_underflow, underflow = (
                np.int32(op_underflow + ((y == 0) & (x != 0))),
                np.int32(underflow + ((y == 0) & (r != 0))),
            )
            peak, max_error = max(peak, bits_of(abs(x))), max(max_error, bits_of(error))
            max_relative = max(max_relative, bits_of(error / abs(r) if r != 0 else zero))
            binade = float_of(np.int32(max(bits_of(r) & _EXPONENT, floor)))
            max_in_binades = max(max_in_binades, bits_of(error / binade))
            terms[0, i], terms[1, i], terms[2, i], terms[3, i], terms[4, i] = r, y, error, x, op_error
            terms[5, i] = g * op_error
            terms[6, i] = g * op_error if abs(x) < smallest_normal else zero
        for row in range(7):
            total = 0.0
            for value in terms[row, : ys.size]:
                total = add_square(total, np.float64(value))
            sums[row] += total
        for index, maximum in enumerate((highest, peak, max_error, max_relative, max_in_binades)):
            maxima[index] = max(maxima[index], maximum)
        for index, count in enumerate((changed, op_underflow, underflow)):
            counts[index] += count
    return sums, maxima, counts


def measure_finite_op(
    low: NDArray[Any], exact: NDArray[Any], reference: NDArray[Any], gradient: NDArray[Any], format: Format
) -> tuple[Difference, OwnError] | None:
    """Compute what `difference` and `own_error` would, to fp32's precision.

    Returns None if the values need those two.
    """
    if reference.dtype != np.float32:
        return None
    y, x, r, g = (flat_readonly(values, np.float32) for values in (low, exact, reference, gradient))
    sums, maxima, counts = _measure(y, x, r, g, np.float32(format.smallest_normal))
    if maxima.max() > _HIGHEST or not np.isfinite(sums).all():
        return None
    signal, energy, noise, own_signal, own_noise, harm, underflow_harm = sums.tolist()
    _, peak, max_error, max_relative, max_in_binades = maxima.view(np.float32).tolist()
    changed, op_underflow, underflow = counts.tolist()
    total_error = Difference(
        signal=SumOfSquares(signal),
        energy=SumOfSquares(energy),
        noise=SumOfSquares(noise),
        max_abs_error=max_error,
        max_rel_error=max_relative,
        max_ulp_error=max_in_binades * 2.0 ** (format.precision - 1),
        underflow=underflow,
    )
    op_error = OwnError(
        signal=own_signal,
        noise=own_noise,
        harm=harm,
        underflow_harm=underflow_harm,
        overflow_stake=0.0,
        peak=peak,
        changed=changed,
        underflow=op_underflow,
        overflow=0,
        hidden_overflow=0,
        broken=0,
    )
    return total_error, op_error
