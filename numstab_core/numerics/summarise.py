"""Summarises an array of any floating-point type, by the fastest pass that is exact for it."""

import operator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.float32_pass import PEAK_LIMIT, summarise_float32
from numstab_core.numerics.float64_pass import summarise_float64
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.machine import kernel
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.summary import Damage, Summary

_FLOAT64_BLOCK = 1 << 15  # small enough for the pass's copies to stay in the second-level cache
_WORTH_COUNTING = 1 << 17  # below this, clearing and reading 65,536 counters costs more than it saves


@kernel
def _count_patterns(bits: NDArray[Any], counts: NDArray[np.uint32]) -> None:
    for pattern in bits:
        counts[pattern] += 1


def _by_counting(values: NDArray[Any], formats: tuple[Format, ...]) -> Summary:
    """A narrow type has few bit patterns, and every measure follows exactly from how often each occurs."""
    unsigned = f"u{values.itemsize}"
    counts = np.zeros(256**values.itemsize, np.uint32)
    _count_patterns(values.view(unsigned), counts)
    seen = np.flatnonzero(counts != 0)
    distinct = seen.astype(unsigned).view(values.dtype).astype(np.float64)
    return summarise_float64(distinct, counts[seen].astype(np.float64), formats)


def _in_float64(values: NDArray[Any], formats: tuple[Format, ...]) -> Summary:
    blocks = (values[start : start + _FLOAT64_BLOCK] for start in range(0, values.size, _FLOAT64_BLOCK))
    parts = (summarise_float64(block.astype(np.float64), np.ones(block.size), formats) for block in blocks)
    return reduce(operator.add, parts)


def _in_float32(values: NDArray[Any], formats: tuple[Format, ...]) -> Summary:
    lossy = tuple(format for format in formats if not format.holds(FP32))
    summary = summarise_float32(values, lossy)
    if lossy and summary.values.peak >= PEAK_LIMIT:
        return _in_float64(values, formats)
    damage = iter(summary.damage)
    return Summary(summary.values, tuple(Damage() if format.holds(FP32) else next(damage) for format in formats))


def summarise(values: NDArray[Any], formats: tuple[Format, ...] = ()) -> Summary:
    """Statistics of 1 to 2**32 - 1 values in native byte order, and what each format would do to them."""
    values = values.ravel().view()
    values.flags.writeable = False  # Numba would compile each kernel again for writeable arrays
    with np.errstate(invalid="ignore"):  # signalling NaNs
        if values.itemsize == 8:
            return _in_float64(values, formats)
        if values.itemsize <= 2 and values.size >= _WORTH_COUNTING:
            return _by_counting(values, formats)
        return _in_float32(widen(values), formats)
