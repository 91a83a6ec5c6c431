"""Summarises an array of any floating-point type, by the fastest pass that is exact for it."""

import operator
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FP32, FP64, Format, format_of
from numstab_core.numerics.kernels.channels import Channels, channels_for, raise_peaks
from numstab_core.numerics.kernels.float32_pass import PEAK_LIMIT, summarise_float32
from numstab_core.numerics.kernels.float64_pass import summarise_float64
from numstab_core.numerics.kernels.machine import flat_readonly, kernel, prefetch
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.summary import RoundingDamage, Summary

_FLOAT64_BLOCK = 1 << 15  # small enough for the pass's copies to stay in the second-level cache
_COUNTING_BLOCK = 1 << 13
_AT_A_TIME = 32  # a cache line of 16-bit values
_WORTH_COUNTING = 1 << 17  # below this, clearing and reading 65,536 counters costs more than it saves


@kernel
def _count_patterns(bits: NDArray[Any], counts: NDArray[np.uint32], channels: Channels) -> None:
    for start in range(0, bits.size, _COUNTING_BLOCK):
        block = bits[start : start + _COUNTING_BLOCK]
        whole = block.size - block.size % _AT_A_TIME
        for first in range(0, whole, _AT_A_TIME):
            prefetch(block, first + _COUNTING_BLOCK // 2)
            for i in range(_AT_A_TIME):
                counts[block[np.uint64(first + i)]] += 1
        for pattern in block[whole:]:
            counts[pattern] += 1
        raise_peaks(block, start, channels)


def _by_counting(values: NDArray[Any], formats: tuple[Format, ...], channels: Channels) -> Summary:
    """Summarise a type of 8 or 16 bits by counting its bit patterns.

    Every measure follows exactly from how often each occurs.
    """
    counts = np.zeros(256**values.itemsize, np.uint32)
    _count_patterns(values.view(channels.masks.dtype), counts, channels)
    seen = np.flatnonzero(counts != 0)
    distinct = seen.astype(channels.masks.dtype).view(values.dtype).astype(np.float64)
    return summarise_float64(distinct, counts[seen].astype(np.float64), formats)


def _in_float64(values: NDArray[Any], formats: tuple[Format, ...], channels: Channels) -> Summary:
    raise_peaks(values.view(channels.masks.dtype), 0, channels)
    blocks = (values[start : start + _FLOAT64_BLOCK] for start in range(0, values.size, _FLOAT64_BLOCK))
    parts = (summarise_float64(block.astype(np.float64), np.ones(block.size), formats) for block in blocks)
    return reduce(operator.add, parts)


def _in_float32(values: NDArray[Any], formats: tuple[Format, ...], channels: Channels) -> Summary:
    lossy = tuple(format for format in formats if not format.holds(FP32))
    summary = summarise_float32(values, lossy, channels)
    if lossy and summary.values.peak >= PEAK_LIMIT:
        return _in_float64(values, formats, channels)
    damage = iter(summary.damage)
    return Summary(
        summary.values, tuple(RoundingDamage() if format.holds(FP32) else next(damage) for format in formats)
    )


def summarise(
    values: NDArray[Any], formats: tuple[Format, ...] = (), matrix: tuple[int, int] = (0, 0), start: int = 0
) -> Summary:
    """Statistics of 1 to 2**32 - 1 values in native byte order, and what each format would do to them.

    If they are the elements of a `matrix` from `start` on, the peaks of its rows and columns come too.
    """
    with np.errstate(invalid="ignore"):  # signalling NaNs
        is_worth_counting = values.itemsize <= 2 and values.size >= _WORTH_COUNTING
        if not is_worth_counting:
            values = widen(values)
        values = flat_readonly(values, values.dtype)
        channels = channels_for(format_of(values.dtype) or FP64, matrix, start)
        if is_worth_counting:
            summary = _by_counting(values, formats, channels)
        elif values.itemsize == 4:
            summary = _in_float32(values, formats, channels)
        else:
            summary = _in_float64(values, formats, channels)
    rows, columns = (widen(peaks.view(values.dtype)) for peaks in (channels.rows, channels.columns))
    return Summary(summary.values, summary.damage, rows, columns)
