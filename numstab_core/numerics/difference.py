"""How two arrays differ, element by element. Differences of a tensor's parts merge into that of the whole."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.float64_pass import unit_for
from numstab_core.numerics.kernels.machine import add, add_square, bits_of, flat_readonly, float_of, kernel
from numstab_core.numerics.rounding import EXPONENT_FIELD, widen
from numstab_core.numerics.summary import NO_SQUARES, SumOfSquares

_FLOAT64_MAX = float(np.finfo(np.float64).max)
_FLOAT32_EXPONENT = 0xFF << 23


@dataclass(frozen=True)
class Difference:
    """How a candidate's values differ from a reference's.

    Sums and maxima cover the elements that are finite on both sides.
    """

    signal: SumOfSquares = NO_SQUARES  # of the reference
    energy: SumOfSquares = NO_SQUARES  # of the candidate
    noise: SumOfSquares = NO_SQUARES
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0  # where the reference is not zero
    max_ulp_error: float = 0.0  # in the format's steps at the reference's size
    overflow: int = 0  # finite, and now infinite
    underflow: int = 0  # nonzero, and now zero
    mismatched: int = 0  # NaN or infinite on one side, and not the same on the other

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(
            signal=self.signal + other.signal,
            energy=self.energy + other.energy,
            noise=self.noise + other.noise,
            max_abs_error=max(self.max_abs_error, other.max_abs_error),
            max_rel_error=max(self.max_rel_error, other.max_rel_error),
            max_ulp_error=max(self.max_ulp_error, other.max_ulp_error),
            overflow=self.overflow + other.overflow,
            underflow=self.underflow + other.underflow,
            mismatched=self.mismatched + other.mismatched,
        )

    @property
    def cosine(self) -> float:
        """The cosine similarity of the two sides, from the three norms by the law of cosines."""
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
    """Compare any two arrays where `counts` is not zero.

    Returns the sums of squares of the reference, the candidate and the error, each multiplied by its `scales` first;
    the peaks of those three, then the largest relative error and the largest error over its binade; and the counts of
    overflow, underflow and mismatches.
    """
    signal = energy = noise = 0.0
    zero = np.float64(0)
    x_peak = y_peak = max_error = max_relative = max_in_binades = 0
    overflow = underflow = mismatched = 0
    x_scale, y_scale, error_scale = scales[0], scales[1], scales[2]
    floor = bits_of(smallest_normal)
    for i in range(reference.size):
        x, y = np.float64(reference[i]), np.float64(candidate[i])
        counted = counts[i] != 0
        x_finite, y_finite = abs(x) <= _FLOAT64_MAX, abs(y) <= _FLOAT64_MAX
        usable = counted & x_finite & y_finite
        overflow += counted & x_finite & (abs(y) > _FLOAT64_MAX)
        mismatched += counted & ~usable & (x != y) & ((x == x) | (y == y))
        x, y = (x if usable else zero), (y if usable else zero)
        error = min(abs(x - y), _FLOAT64_MAX)
        underflow += (y == 0) & (x != 0)
        signal, energy = add_square(signal, x * x_scale), add_square(energy, y * y_scale)
        noise = add(noise, (error * error_scale) ** 2)
        x_peak, y_peak, max_error = (
            max(x_peak, bits_of(abs(x))),
            max(y_peak, bits_of(abs(y))),
            max(max_error, bits_of(error)),
        )
        max_relative = max(max_relative, bits_of(error / (abs(x) if x != 0 else np.inf)))
        max_in_binades = max(max_in_binades, bits_of(error / float_of(max(bits_of(x) & EXPONENT_FIELD, floor))))
    maxima = float_of(x_peak), float_of(y_peak), float_of(max_error), float_of(max_relative), float_of(max_in_binades)
    return (signal, energy, noise), maxima, (overflow, underflow, mismatched)


@kernel
def _compare_finite(
    reference: NDArray[np.float32], candidate: NDArray[np.float32], smallest_normal: float
) -> tuple[tuple[float, float, float], tuple[float, float, float], int]:
    """The usual case of `_compare`, where every value counts. If any is not finite, nor is the noise.

    The largest errors are found in float32, where twice as many fit a vector. One that it cannot hold is infinite.
    """
    signal = energy = noise = 0.0
    max_error = max_relative = max_in_binades = underflow = np.int32(0)
    floor = bits_of(np.float32(smallest_normal))
    for i in range(reference.size):
        x, y = reference[i], candidate[i]
        wide_x, wide_y, error = np.float64(x), np.float64(y), abs(x - y)
        signal, energy = add_square(signal, wide_x), add_square(energy, wide_y)
        noise = add_square(noise, wide_x - wide_y)
        underflow = np.int32(underflow + ((y == 0) & (x != 0)))
        max_error = max(max_error, bits_of(error))
        max_relative = max(max_relative, bits_of(error / (abs(x) if x != 0 else np.float32(np.inf))))
        binade = float_of(max(np.int32(bits_of(x) & _FLOAT32_EXPONENT), floor))
        max_in_binades = max(max_in_binades, bits_of(error / binade))
    return (
        (signal, energy, noise),
        (float_of(max_error), float_of(max_relative), float_of(max_in_binades)),
        int(underflow),
    )


def difference(
    reference: NDArray[Any], candidate: NDArray[Any], format: Format, counts: NDArray[Any] | None = None
) -> Difference:
    """Compare two arrays of one size, leaving out the elements where `counts` is zero."""
    reference, candidate = widen(reference), widen(candidate)
    dtype = np.result_type(reference, candidate)
    steps_per_binade = 2.0 ** (format.precision - 1)
    reference, candidate = flat_readonly(reference, dtype), flat_readonly(candidate, dtype)
    if counts is None and dtype == np.float32:
        (signal, energy, noise), errors, underflow = _compare_finite(reference, candidate, format.smallest_normal)
        if math.isfinite(noise + sum(errors)):
            max_error, max_relative, max_in_binades = errors
            return Difference(
                signal=SumOfSquares(signal),
                energy=SumOfSquares(energy),
                noise=SumOfSquares(noise),
                max_abs_error=max_error,
                max_rel_error=max_relative,
                max_ulp_error=max_in_binades * steps_per_binade,
                underflow=underflow,
            )

    counts = flat_readonly(np.ones(reference.size, dtype) if counts is None else counts, dtype)
    units = np.ones(3)
    sums, maxima, (overflow, underflow, mismatched) = _compare(
        reference, candidate, counts, units, format.smallest_normal
    )
    reference_peak, candidate_peak, max_error, max_relative, max_in_binades = maxima
    peaks = reference_peak, candidate_peak, max_error
    if any(peak and not 1e-140 < peak < 1e140 for peak in peaks):  # its squares do not fit float64
        units = np.array([unit_for(peak) for peak in peaks])
        sums, _, _ = _compare(reference, candidate, counts, 1 / units, format.smallest_normal)
    signal_squares, energy_squares, noise_squares = map(SumOfSquares, sums, units.tolist())
    return Difference(
        signal=signal_squares,
        energy=energy_squares,
        noise=noise_squares,
        max_abs_error=max_error,
        max_rel_error=max_relative,
        max_ulp_error=max_in_binades * steps_per_binade,
        overflow=overflow,
        underflow=underflow,
        mismatched=mismatched,
    )
