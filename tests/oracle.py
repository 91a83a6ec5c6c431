"""Expected values, from ml_dtypes and exact rational arithmetic. It imports nothing from numstab."""

import math
from collections import Counter
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

DTYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}
FORMATS = [*DTYPES, "tf32"]


def largest(format):
    return (2 - 2**-10) * 2.0**127 if format == "tf32" else float(ml_dtypes.finfo(DTYPES[format]).max)


def _to_odd(x):
    """Before 0.7, ml_dtypes goes through float32, and so rounds twice. Rounding to odd first makes that harmless."""
    near = np.asarray(x, np.float32)
    other = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype(np.float32))
    return np.where((near == x) | (near.view(np.uint32) % 2 == 1), near, other)


def rounded(x, format):
    """float64 values after a round trip. ml_dtypes has no tf32, which is spelled out."""
    with np.errstate(all="ignore"):
        if format != "tf32":
            return (x if format in ("fp32", "fp16") else _to_odd(x)).astype(DTYPES[format]).astype(np.float64)
        step = np.ldexp(1.0, np.maximum(np.frexp(x)[1], -125) - 11)
        y = np.rint(x / step) * step
        return np.where(np.abs(y) > largest(format), np.copysign(np.inf, x), y)


def all_patterns(dtype):
    width = np.dtype(dtype).itemsize
    return np.arange(256**width).astype(f"u{width}").view(dtype)


def as_float64(values):
    with np.errstate(invalid="ignore"):
        return np.asarray(values).astype(np.float64).ravel()


def _log10_squares(x):
    peak = np.abs(x).max()
    return math.log10(np.sum((x / peak) ** 2)) + 2 * math.log10(peak) if peak else -math.inf


def _moments(x):
    peak = np.abs(x).max()
    if x.size > 300:
        unit = 2.0 ** (math.frexp(peak)[1] - 1)
        return (x / unit).mean() * unit, (x / unit).std() * unit
    exact = [Fraction(value) for value in x.tolist()]
    mean = sum(exact) / len(exact)
    variance = sum((value - mean) ** 2 for value in exact) / len(exact)
    return float(mean), math.sqrt(variance / Fraction(peak) ** 2) * peak if peak else 0.0


def check_rows(table, values):
    """Asserts that every row of a one-tensor scan is right."""
    everything = as_float64(values)
    x = everything[np.isfinite(everything)]
    assert len(table)
    for row in table.to_dict("records"):
        assert (row["count"], row["zeros"]) == (everything.size, np.sum(x == 0))
        assert (row["nan"], row["inf"]) == (np.isnan(everything).sum(), np.isinf(everything).sum())
        histogram = {row["first_exponent"] + i: n for i, n in enumerate(row["exponents"]) if n}
        assert histogram == Counter((np.frexp(x[x != 0])[1] - 1).tolist())
        if not x.size:
            assert np.isnan([row[key] for key in ("min", "max", "mean", "std", "sqnr_db", "max_abs_error")]).all()
            continue
        mean, std = _moments(x)
        assert (row["min"], row["max"]) == (x.min(), x.max())
        assert row["mean"] == pytest.approx(mean, rel=0, abs=1e-14 * np.abs(x).max() + 1e-323)
        assert row["std"] == pytest.approx(std, rel=1e-9, abs=1e-323)

        y = rounded(x, row["format"])
        overflow = ~np.isfinite(y)
        error = np.abs(x - np.where(overflow, np.copysign(largest(row["format"]), x), y))
        assert (row["overflow"], row["underflow"]) == (overflow.sum(), np.sum((x != 0) & (y == 0))), row["format"]
        sqnr = 10 * (_log10_squares(x) - _log10_squares(error)) if error.any() else math.inf
        assert row["sqnr_db"] == pytest.approx(sqnr, abs=1e-4), row["format"]
        # Only the distance of a clipped float32 value is itself rounded to float32.
        assert row["max_abs_error"] == pytest.approx(error.max(), rel=1e-7 * overflow.any(), abs=0)
        assert row["max_rel_error"] == pytest.approx(np.max(error[x != 0] / np.abs(x[x != 0]), initial=0), rel=2e-7)
