"""The general pass: float64 values of any magnitude, each with a count of how often it occurs.

Sums of squares are taken in units of their largest term, so 1e-300 and 1e300 are as safe as 1.
"""

import math

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import add, bits_of, float_of, kernel
from numstab_core.numerics.rounding import round_magnitude
from numstab_core.numerics.summary import EXPONENT_BINS, LOWEST_EXPONENT, Damage, Squares, Summary, Values

Floats = NDArray[np.float64]


@kernel
def unit_for(peak: float) -> float:
    """A power of two near `peak` whose reciprocal is finite too."""
    return math.ldexp(1.0, min(max(math.frexp(peak)[1], -1000), 1000))


@kernel
def _survey(
    values: Floats, counts: Floats, histogram: NDArray[np.int64]
) -> tuple[Floats, Floats, int, int, int, int, float, float]:
    """Count what is special. In the copies returned, a value that is not finite is a zero that never occurs."""
    finite_values, finite_counts = np.zeros(values.size), np.zeros(values.size)
    nan = positive_inf = negative_inf = zeros = 0
    low, high = np.inf, -np.inf
    for i in range(values.size):
        value, count = values[i], int(counts[i])
        if np.isnan(value):
            nan += count
        elif value == np.inf:
            positive_inf += count
        elif value == -np.inf:
            negative_inf += count
        else:
            finite_values[i], finite_counts[i] = value, count
            low, high = min(low, value), max(high, value)
            if value == 0:
                zeros += count
            else:
                field = bits_of(abs(value)) >> 52
                histogram[(field - 1023 if field else math.frexp(value)[1] - 1) - LOWEST_EXPONENT] += count
    return finite_values, finite_counts, nan, positive_inf, negative_inf, zeros, low, high


@kernel
def _sums_about(values: Floats, counts: Floats, centre: float, unit: float) -> tuple[float, float]:
    """The sums of (x - centre) / unit and of its square."""
    scale, total, squares = 1 / unit, 0.0, 0.0
    for i in range(values.size):
        offset = values[i] * scale - centre * scale
        total, squares = add(total, counts[i] * offset), add(squares, counts[i] * offset * offset)
    return total, squares


@kernel
def _damage(
    values: Floats, counts: Floats, precision: int, smallest_normal: float, largest: float
) -> tuple[float, float, float, float, float, float]:
    errors = np.empty(values.size)
    overflow = underflow = 0.0
    worst = worst_ratio = 0
    for i in range(values.size):
        magnitude = abs(values[i])
        rounded = round_magnitude(magnitude, precision, smallest_normal)
        errors[i] = error = abs(magnitude - min(rounded, largest))
        overflow = add(overflow, counts[i] * (rounded > largest))
        underflow = add(underflow, counts[i] * ((rounded == 0) & (magnitude != 0)))
        worst = max(worst, bits_of(error))
        worst_ratio = max(worst_ratio, bits_of(error / (magnitude if magnitude else 1.0)))
    unit = unit_for(float_of(worst))
    return overflow, underflow, float_of(worst), float_of(worst_ratio), _sums_about(errors, counts, 0.0, unit)[1], unit


def summarise_float64(values: Floats, counts: Floats, formats: tuple[Format, ...]) -> Summary:
    """Summarise a tensor in which `values[i]` occurs `counts[i]` times, at least once."""
    histogram = np.zeros(EXPONENT_BINS, np.int64)
    values, counts, nan, positive_inf, negative_inf, zeros, low, high = _survey(values, counts, histogram)
    finite = int(counts.sum())
    mean, spread, energy = 0.0, Squares(), Squares()
    if finite:
        unit = unit_for(max(-low, high))
        total, squares = _sums_about(values, counts, 0.0, unit)
        mean, energy = min(max(total / finite * unit, low), high), Squares(squares, unit)
        residual, squares = _sums_about(values, counts, mean, unit)  # the residual corrects the mean's rounding
        spread = Squares(max(squares - residual**2 / finite, 0.0), unit)
    damage = []
    for format in formats:
        overflow, underflow, worst, worst_ratio, noise, unit = _damage(
            values, counts, format.precision, format.smallest_normal, format.largest
        )
        damage.append(Damage(int(overflow), int(underflow), worst, worst_ratio, Squares(noise, unit)))
    return Summary(
        Values(finite, nan, positive_inf, negative_inf, zeros, low, high, mean, spread, energy, histogram),
        tuple(damage),
    )
