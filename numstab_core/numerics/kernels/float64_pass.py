"""The general pass: float64 values of any magnitude, each with a count of how often it occurs.

Sums of squares are taken in units of their largest term, so 1e-300 and 1e300 are as safe as 1.
"""

import math

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import add, bits_of, float_of, kernel
from numstab_core.numerics.rounding import round_magnitude
from numstab_core.numerics.summary import (
    EXPONENT_BINS,
    LOWEST_EXPONENT,
    RoundingDamage,
    Summary,
    SumOfSquares,
    ValueStatistics,
)

Floats = NDArray[np.float64]


@kernel
def unit_for(peak: float) -> float:
    """A power of two near `peak` whose reciprocal is finite too."""
    return math.ldexp(1.0, min(max(math.frexp(peak)[1], -1000), 1000))


@kernel
def _count_values(
    values: Floats, counts: Floats, histogram: NDArray[np.int64]
) -> tuple[Floats, Floats, int, int, int, int, float, float]:
    """Fill the histogram. Returns copies of the values and counts, the counts of NaN, +inf, -inf and 0, and the range.

    In the copies, a value that is not finite is a zero that never occurs.
    """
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
    """What a format does to the values: RoundingDamage's fields, with the noise as a sum of squares and its unit."""
    errors = np.empty(values.size)
    overflow = underflow = 0.0
    max_error = max_relative = 0
    for i in range(values.size):
        magnitude = abs(values[i])
        rounded = round_magnitude(magnitude, precision, smallest_normal)
        errors[i] = error = abs(magnitude - min(rounded, largest))
        overflow = add(overflow, counts[i] * (rounded > largest))
        underflow = add(underflow, counts[i] * ((rounded == 0) & (magnitude != 0)))
        max_error = max(max_error, bits_of(error))
        max_relative = max(max_relative, bits_of(error / (magnitude if magnitude else 1.0)))
    unit = unit_for(float_of(max_error))
    return (
        overflow,
        underflow,
        float_of(max_error),
        float_of(max_relative),
        _sums_about(errors, counts, 0.0, unit)[1],
        unit,
    )


def summarise_float64(values: Floats, counts: Floats, formats: tuple[Format, ...]) -> Summary:
    """Summarise a tensor in which `values[i]` occurs `counts[i]` times, at least once."""
    histogram = np.zeros(EXPONENT_BINS, np.int64)
    values, counts, nan, positive_inf, negative_inf, zeros, low, high = _count_values(values, counts, histogram)
    finite = int(counts.sum())
    mean, spread, energy = 0.0, SumOfSquares(), SumOfSquares()
    if finite:
        unit = unit_for(max(-low, high))
        total, squares = _sums_about(values, counts, 0.0, unit)
        mean = min(max(total / finite * unit, low), high)
        energy = SumOfSquares(squares, unit)
        residual, squares = _sums_about(values, counts, mean, unit)  # the residual corrects the mean's rounding
        spread = SumOfSquares(max(squares - residual**2 / finite, 0.0), unit)
    damage = []
    for format in formats:
        overflow, underflow, max_error, max_relative, noise, unit = _damage(
            values, counts, format.precision, format.smallest_normal, format.largest
        )
        damage.append(
            RoundingDamage(
                overflow=int(overflow),
                underflow=int(underflow),
                max_abs_error=max_error,
                max_rel_error=max_relative,
                noise=SumOfSquares(noise, unit),
            )
        )
    statistics = ValueStatistics(
        finite=finite,
        nan=nan,
        positive_inf=positive_inf,
        negative_inf=negative_inf,
        zeros=zeros,
        min=low,
        max=high,
        mean=mean,
        deviation=spread,
        energy=energy,
        exponents=histogram,
    )
    return Summary(statistics, tuple(damage))
