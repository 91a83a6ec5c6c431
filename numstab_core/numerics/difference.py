"""How two arrays differ, element by element. Differences of a tensor's parts merge into that of the whole."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.float64_pass import unit_for
from numstab_core.numerics.kernels.machine import add, add_square, bits_of, float_of, frozen, kernel
from numstab_core.numerics.rounding import EXPONENT_FIELD, widen
from numstab_core.numerics.summary import NOTHING, Squares

_FLOAT64_MAX = float(np.finfo(np.float64).max)
_FLOAT32_EXPONENT = 0xFF << 23


@dataclass(frozen=True)
class Difference:
    """Sums and maxima cover the elements that are finite on both sides."""

    signal: Squares = NOTHING  # of the reference
    energy: Squares = NOTHING  # of the candidate
    noise: Squares = NOTHING
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0  # where the reference is not zero
    max_ulp_error: float = 0.0  # in the format's steps at the reference's size
    overflow: int = 0  # finite, and now infinite
    underflow: int = 0  # nonzero, and now zero
    mismatched: int = 0  # NaN or infinite on one side, and not the same on the other

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(
            self.signal + other.signal,
            self.energy + other.energy,
            self.noise + other.noise,
            max(self.max_abs_error, other.max_abs_error),
            max(self.max_rel_error, other.max_rel_error),
            max(self.max_ulp_error, other.max_ulp_error),
            self.overflow + other.overflow,
            self.underflow + other.underflow,
            self.mismatched + other.mismatched,
        )

    @property
    def cosine(self) -> float:
        """From the three norms, by the law of cosines."""
        if self.mismatched:
            return math.nan
        if not self.noise or not self.signal or not self.energy:
            return 0.0 if self.noise else 1.0
        both = (self.signal.decibels + self.energy.decibels) / 2
        a, b, c = (10 ** min((part.decibels - both) / 10, 300) for part in (self.signal, self.energy, self.noise))
        return min(max((a + b - c) / 2, -1.0), 1.0)


@kernel
def _compare(
    reference: NDArray[Any],
    candidate: NDArray[Any],
    counts: NDArray[Any],
    scales: NDArray[np.float64],
    smallest_normal: float,
) -> tuple[tuple[float, float, float], tuple[float, float, float, float, float], tuple[int, int, int]]:
    signal = energy = noise = 0.0
    zero = np.float64(0)
    x_peak = y_peak = worst = worst_ratio = worst_steps = 0
    overflow = underflow = mismatched = 0
    x_scale, y_scale, error_scale, floor = scales[0], scales[1], scales[2], bits_of(smallest_normal)
    for i in range(reference.size):
        x, y, counted = np.float64(reference[i]), np.float64(candidate[i]), counts[i] != 0
        x_finite, y_finite = abs(x) <= _FLOAT64_MAX, abs(y) <= _FLOAT64_MAX
        usable = counted & x_finite & y_finite
        overflow += counted & x_finite & (abs(y) > _FLOAT64_MAX)
        mismatched += counted & ~usable & (x != y) & ((x == x) | (y == y))
        x, y = (x if usable else zero), (y if usable else zero)
        error = min(abs(x - y), _FLOAT64_MAX)
        underflow += (y == 0) & (x != 0)
        signal, energy = add_square(signal, x * x_scale), add_square(energy, y * y_scale)
        noise = add(noise, (error * error_scale) ** 2)
        x_peak, y_peak, worst = max(x_peak, bits_of(abs(x))), max(y_peak, bits_of(abs(y))), max(worst, bits_of(error))
        worst_ratio = max(worst_ratio, bits_of(error / (abs(x) if x != 0 else np.inf)))
        worst_steps = max(worst_steps, bits_of(error / float_of(max(bits_of(x) & EXPONENT_FIELD, floor))))
    maxima = float_of(x_peak), float_of(y_peak), float_of(worst), float_of(worst_ratio), float_of(worst_steps)
    return (signal, energy, noise), maxima, (overflow, underflow, mismatched)


@kernel
def _compare_finite(
    reference: NDArray[np.float32], candidate: NDArray[np.float32], smallest_normal: float
) -> tuple[tuple[float, float, float], tuple[float, float, float], int]:
    """The usual case of `_compare`, where every value counts. If any is not finite, nor is the noise.

    The largest errors are found in float32, where twice as many fit a vector. One that it cannot hold is infinite.
    """
    signal = energy = noise = 0.0
    worst = worst_ratio = worst_steps = underflow = np.int32(0)
    floor = bits_of(np.float32(smallest_normal))
    for i in range(reference.size):
        x, y = reference[i], candidate[i]
        wide_x, wide_y, error = np.float64(x), np.float64(y), abs(x - y)
        signal, energy = add_square(signal, wide_x), add_square(energy, wide_y)
        noise = add_square(noise, wide_x - wide_y)
        underflow = np.int32(underflow + ((y == 0) & (x != 0)))
        worst = max(worst, bits_of(error))
        worst_ratio = max(worst_ratio, bits_of(error / (abs(x) if x != 0 else np.float32(np.inf))))
        binade = float_of(max(np.int32(bits_of(x) & _FLOAT32_EXPONENT), floor))
        worst_steps = max(worst_steps, bits_of(error / binade))
    return (signal, energy, noise), (float_of(worst), float_of(worst_ratio), float_of(worst_steps)), int(underflow)


def difference(
    reference: NDArray[Any], candidate: NDArray[Any], format: Format, counts: NDArray[Any] | None = None
) -> Difference:
    """Compare two arrays of one size, leaving out the elements where `counts` is zero."""
    reference, candidate = widen(reference), widen(candidate)
    dtype = np.result_type(reference, candidate)
    steps = 2.0 ** (format.precision - 1)
    if counts is None and dtype == np.float32:
        squares, errors, underflow = _compare_finite(
            frozen(reference, dtype), frozen(candidate, dtype), format.smallest_normal
        )
        if math.isfinite(squares[2] + sum(errors)):
            signal, energy, noise = map(Squares, squares)
            return Difference(signal, energy, noise, errors[0], errors[1], errors[2] * steps, underflow=underflow)
    arrays = [
        frozen(values, dtype)
        for values in (reference, candidate, np.ones(reference.size, dtype) if counts is None else counts)
    ]
    units = np.ones(3)
    sums, maxima, tallies = _compare(arrays[0], arrays[1], arrays[2], units, format.smallest_normal)
    if any(peak and not 1e-140 < peak < 1e140 for peak in maxima[:3]):  # its squares do not fit float64
        units = np.array([unit_for(peak) for peak in maxima[:3]])
        sums, _, _ = _compare(arrays[0], arrays[1], arrays[2], 1 / units, format.smallest_normal)
    signal, energy, noise = map(Squares, sums, units.tolist())
    return Difference(signal, energy, noise, maxima[2], maxima[3], maxima[4] * steps, *tallies)
