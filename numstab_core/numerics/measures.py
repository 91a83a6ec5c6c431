"""From sums to the figures people read: SQNR, correct bits, excess bits and headroom."""

import math
from typing import Any

import numpy as np

from numstab_core.numerics.difference import Difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.scaling import expected_db
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.numerics.summary import LOWEST_EXPONENT, RoundingDamage, StackSummary, SumOfSquares, ValueStatistics

DB_PER_BIT = 6.02
# Rounding log-uniform values to p bits gives 7.44 + 6.02 p dB (Widrow and Kollár, Quantization Noise).
_PLAIN_ROUNDING_DB = 7.44


def plain_rounding_db(format: Format) -> float:
    """The SQNR that rounding to this format gives when nothing overflows or underflows."""
    return _PLAIN_ROUNDING_DB + DB_PER_BIT * format.precision


def expected_sqnr_db(format: Target, shape: tuple[int, ...]) -> float:
    """The SQNR that ordinary values of this shape have in any format."""
    return expected_db(format, shape) if isinstance(format, ScaledFormat) else plain_rounding_db(format)


def sqnr_db(signal: SumOfSquares, noise: SumOfSquares) -> float:
    return signal.decibels - noise.decibels if noise else math.inf


def headroom_bits(peak: float, format: Target) -> float:
    """How many times the peak can double before it passes the format's largest value."""
    return math.inf if peak == 0 else math.log2(format.largest) - math.log2(peak)


def bit_measures(sqnr: float, reference: Format, expected_db: float) -> dict[str, float]:
    """The table's columns that restate an SQNR in bits. `expected_db` is what a well-behaved tensor gets."""
    if math.isnan(sqnr):
        return dict.fromkeys(("sqnr_db", "bits", "bits_lost", "excess_bits"), math.nan) | {"expected_db": expected_db}
    bits = min(max(sqnr / DB_PER_BIT, 0.0), reference.precision)
    excess = max((expected_db - sqnr) / DB_PER_BIT, 0.0)
    return {
        "sqnr_db": sqnr,
        "expected_db": expected_db,
        "bits": bits,
        "bits_lost": reference.precision - bits,
        "excess_bits": excess,
    }


def value_measures(values: ValueStatistics) -> dict[str, Any]:
    """The table's value columns. Without a finite value, the range and the moments are NaN."""
    inf = values.positive_inf + values.negative_inf
    used = np.flatnonzero(values.exponents != 0)
    first, last = (int(used[0]), int(used[-1])) if used.size else (-LOWEST_EXPONENT, -1)
    counts = {"count": values.finite + values.nan + inf, "nan": values.nan, "inf": inf, "zeros": values.zeros}
    histogram = {"first_exponent": first + LOWEST_EXPONENT, "exponents": values.exponents[first : last + 1].copy()}
    if not values.finite:
        return counts | histogram | dict.fromkeys(("min", "max", "mean", "std", "peak"), math.nan)
    spread = values.deviation.root_mean(values.finite)
    moments = {"mean": values.mean, "std": spread, "peak": values.peak}
    return counts | histogram | moments | {"min": values.min, "max": values.max}


def cast_measures(
    values: ValueStatistics, damage: RoundingDamage, source: Format, format: Target, shape: tuple[int, ...] = ()
) -> dict[str, Any]:
    """The table's error columns for a cast. Without a finite value there is no error to state, so it is NaN."""
    measured = values.finite > 0
    # No error exceeds its value, so a figure below 0 dB could only be the sums' own rounding.
    sqnr = max(0.0, sqnr_db(values.energy, damage.noise)) if measured else math.nan
    return bit_measures(sqnr, source, expected_sqnr_db(format, shape)) | {
        "overflow": damage.overflow,
        "underflow": damage.underflow,
        "max_abs_error": damage.max_abs_error if measured else math.nan,
        "max_rel_error": damage.max_rel_error if measured else math.nan,
        "headroom_bits": headroom_bits(values.peak, format),
    }


def stack_measures(stack: StackSummary, source: Format, format: Target, shape: tuple[int, ...]) -> dict[str, Any]:
    """The columns of `value_measures` and `cast_measures` for a whole stack of tensors, without the histogram."""
    count = math.prod(shape)
    expected = expected_sqnr_db(format, shape)
    peak = np.maximum(-stack.min, stack.max)
    overflow, underflow, max_error, max_relative, noise = stack.damage[format]
    with np.errstate(all="ignore"):
        ratio_db = 10 * np.log10(stack.deviation + count * stack.mean**2) - 10 * np.log10(noise)
        sqnr = np.where(noise > 0, ratio_db.clip(0), np.inf)
        headroom = math.log2(format.largest) - np.log2(peak)
    bits = (sqnr / DB_PER_BIT).clip(0, source.precision)
    return {
        "count": np.full(len(peak), count),
        "zeros": stack.zeros,
        "min": stack.min,
        "max": stack.max,
        "mean": stack.mean,
        "std": np.sqrt(stack.deviation / count),
        "peak": peak,
        "sqnr_db": sqnr,
        "expected_db": np.full(len(peak), expected),
        "bits": bits,
        "bits_lost": source.precision - bits,
        "excess_bits": ((expected - sqnr) / DB_PER_BIT).clip(0),
        "overflow": overflow,
        "underflow": underflow,
        "max_abs_error": max_error,
        "max_rel_error": max_relative,
        "headroom_bits": headroom,
    }


def difference_measures(difference: Difference, reference: Format, format: Format) -> dict[str, Any]:
    """The table's error columns for two arrays. If they disagree on a NaN or an infinity, the errors are NaN."""
    errors = {key: getattr(difference, key) for key in ("max_abs_error", "max_rel_error", "max_ulp_error", "cosine")}
    sqnr = sqnr_db(difference.signal, difference.noise)
    if difference.mismatched:
        sqnr = math.nan
        errors = dict.fromkeys(errors, math.nan)
    counts = {"overflow": difference.overflow, "underflow": difference.underflow, "mismatched": difference.mismatched}
    return bit_measures(sqnr, reference, plain_rounding_db(format)) | errors | counts
