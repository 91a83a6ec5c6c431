"""The fast pass over float32 values: statistics, histogram and every format's error in one read.

Memory is read once, a block at a time. While a block sits in the first-level cache, several short
loops run over it, each free of branches so that it vectorises. Magnitudes are compared as integers,
which orders them like floats. One 64-bit value in a loop halves its lanes: hence the float64 sums
have a loop of their own, and casts keep Numba from widening the integers.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.kernels.channels import Channels, channels_for, raise_peaks
from numstab_core.numerics.kernels.machine import (
    LINE,
    add,
    add_square,
    bits_of,
    count_below,
    float_of,
    kernel,
    prefetch,
)
from numstab_core.numerics.rounding import round_to
from numstab_core.numerics.summary import (
    EXPONENT_BINS,
    LOWEST_EXPONENT,
    RoundingDamage,
    StackSummary,
    Summary,
    SumOfSquares,
    ValueStatistics,
)

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]

# Above this the rounding constant itself would overflow float32.
PEAK_LIMIT = 2.0**100

LOWEST_FLOAT32 = -149  # the exponent of its smallest subnormal value

_BLOCK = 4096
_MAGNITUDE = 0x7FFFFFFF
_FRACTION = 0x007FFFFF
_EXPONENT_FIELD = 0x7F800000  # also the bits of infinity
_LEVELS_WORTH_COUNTING = 48  # with more distinct exponents than this, one scalar loop is faster
# A row of `damage`, in the order of RoundingDamage.
_OVERFLOW, _UNDERFLOW, _MAX_ABS_ERROR, _MAX_REL_ERROR, _NOISE = range(5)


@kernel
def _scratch(dtype: type[Any]) -> NDArray[Any]:
    """A block's worth of memory that starts on a cache line, so that no vector load straddles two."""
    memory = np.empty(_BLOCK + LINE, dtype)
    skip = -np.int64(memory.ctypes.data) % LINE // memory.itemsize
    return memory[skip : skip + _BLOCK]


@kernel
def _split_block(
    block: Floats, magnitudes: Integers, levels: NDArray[np.int8]
) -> tuple[np.int32, np.int32, bool, float, float]:
    """Fill `magnitudes` and `levels`, their exponent fields less 128.

    Returns the peak, one less than the least nonzero magnitude, whether no value is zero or a power of two,
    the minimum and the maximum.
    """
    least_fraction = np.int32(1)
    least = np.uint32(_MAGNITUDE)
    low, high = np.int32(_MAGNITUDE), np.int32(-_MAGNITUDE)
    for i in range(block.size):
        bits = bits_of(block[i])
        magnitude = np.int32(bits & _MAGNITUDE)
        magnitudes[i] = magnitude
        levels[i] = (magnitude >> 23) - 128
        least = min(least, np.uint32(magnitude - 1))  # zero wraps round, out of the way
        least_fraction = min(least_fraction, np.int32(bits & _FRACTION))
        ordered = np.int32(-magnitude) if bits < 0 else magnitude
        low, high = min(low, ordered), max(high, ordered)
    peak = max(np.int32(-low), high)
    return peak, np.int32(least), bool(least_fraction), _unorder(low), _unorder(high)


@kernel
def _moments(block: Floats) -> tuple[float, float]:
    """The mean and the squared deviations from it. Sums are about the first value, so a large mean costs nothing."""
    pivot = np.float64(block[0])
    total = squares = 0.0
    for i in range(block.size):
        offset = np.float64(block[i]) - pivot
        total, squares = add(total, offset), add_square(squares, offset)
    return pivot + total / block.size, max(squares - total * total / block.size, 0.0)


@kernel
def _unorder(ordered: np.int32) -> float:
    """The float behind a signed magnitude, in which form `_split_block` compares values as integers."""
    return math.copysign(float_of(np.int32(abs(ordered))), ordered)


@kernel
def _count_below(levels: NDArray[np.int8], level: int) -> int:
    return int(count_below(levels, np.int8(level - 128)))


@kernel
def _count_exponents(
    magnitudes: Integers, levels: NDArray[np.int8], lowest: int, highest: int, histogram: NDArray[np.int64]
) -> None:
    """Add a block to the histogram of exponents. `lowest` and `highest` are the exponent fields that it spans."""
    if lowest == 0 or highest - lowest > _LEVELS_WORTH_COUNTING:
        for magnitude in magnitudes:
            if magnitude:  # widening makes subnormals normal
                histogram[(bits_of(np.float64(float_of(magnitude))) >> 52) - 1023 - LOWEST_EXPONENT] += 1
        return
    above = magnitudes.size
    for level in range(highest, lowest - 1, -1):
        below = _count_below(levels, level)
        histogram[level - 127 - LOWEST_EXPONENT] += above - below
        above = below


@kernel
def _count_above(magnitudes: Integers, limit: np.int32) -> np.int32:
    count = np.int32(0)
    for i in range(magnitudes.size):
        count = np.int32(count + (magnitudes[i] > limit))
    return count


@kernel
def _round_block(
    magnitudes: Integers, limits: Integers, relative: bool, scale: np.float32
) -> tuple[float, float, float]:
    """The sum of (error * scale)**2, the largest error and, if asked, the largest relative error."""
    shift, smallest_normal, largest = limits[0], limits[1], limits[2]
    noise: Any = np.float32(0)
    max_error = max_relative = np.int32(0)
    for i in range(magnitudes.size):
        value = float_of(magnitudes[i])
        clipped = min(magnitudes[i], largest)
        # As in rounding.round_magnitude, but in float32, for twice the lanes.
        shifter = float_of(np.int32(max(np.int32(clipped & _EXPONENT_FIELD), smallest_normal) + shift))
        error = abs(value - ((float_of(clipped) + shifter) - shifter))
        noise = add_square(noise, error if scale == 1 else error * scale)
        max_error = max(max_error, bits_of(error))
        if relative:
            max_relative = max(max_relative, bits_of(error / float_of(max(magnitudes[i], np.int32(1)))))
    return noise, float_of(max_error), float_of(max_relative)


@kernel
def _block_errors(magnitudes: Integers, limits: Integers, relative: bool) -> tuple[float, float, float]:
    """The result of `_round_block`, rescaled if need be so that the squares stay in range.

    Squares cannot cancel, so one block's float32 sum is good to 1e-5 dB.
    """
    noise, max_error, max_relative = _round_block(magnitudes, limits, relative, np.float32(1))
    if max_error == 0 or 2.0**-45 < max_error < 2.0**45:
        return np.float64(noise), max_error, max_relative
    if max_error < 2.0**-100:
        scale = 2.0**110
    elif max_error < 1:
        scale = 2.0**65
    else:
        scale = 2.0**-70
    return _round_block(magnitudes, limits, False, np.float32(scale))[0] / scale**2, max_error, max_relative


@kernel
def _keep_finite(block: Floats, kept: Floats, special: NDArray[np.int64]) -> Floats:
    """Copy a block's finite values into `kept`, and count NaN, +inf and -inf in `special`."""
    size = 0
    for value in block:
        if np.isfinite(value):
            kept[size] = value
            size += 1
        elif np.isnan(value):
            special[0] += 1
        else:
            special[1 if value > 0 else 2] += 1
    return kept[:size]


@kernel
def _fetch_part(values: Floats, start: int, part: int, parts: int) -> None:
    """Prefetch one of `parts` parts of the block at `start`, so that it arrives while the one before is worked on."""
    for ahead in range(_BLOCK * part // parts, _BLOCK * (part + 1) // parts, LINE // 4):
        prefetch(values, start + ahead)


@kernel
def _scan(
    values: Floats,
    channels: Channels,
    limits: Integers,
    histogram: NDArray[np.int64],
    special: NDArray[np.int64],
    damage: NDArray[np.float64],
) -> tuple[int, int, float, float, float, float]:
    """Make the pass over one tensor, and add to `channels`, `histogram`, `special` and `damage`.

    `limits` and `damage` have a row for each format. Returns the counts of finite values and of zeros, the minimum, the
    maximum, the mean, and the sum of squared deviations from it.
    """
    all_magnitudes, all_levels = _scratch(np.int32), _scratch(np.int8)
    floats = _scratch(np.float32)
    finite = all_zeros = 0
    minimum, maximum, mean, deviation = np.inf, -np.inf, 0.0, 0.0
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        size = block.size
        peak, least, between_powers, low, high = _split_block(block, all_magnitudes, all_levels)
        raise_peaks(all_magnitudes[:size].view(np.uint32), start, channels)
        if peak >= _EXPONENT_FIELD:
            rest = _keep_finite(block, floats, special)
            size = rest.size
            if size == 0:
                continue
            peak, least, between_powers, low, high = _split_block(rest, all_magnitudes, all_levels)
            block_mean, block_deviation = _moments(rest)
        else:
            block_mean, block_deviation = _moments(block)

        gap, weight = block_mean - mean, size / (finite + size)
        deviation += block_deviation + gap * gap * finite * weight
        mean += gap * weight
        finite += size
        magnitudes = all_magnitudes[:size]
        all_levels[size:] = 127  # a short block's padding is below no level
        zeros = 0 if between_powers else size - _count_above(magnitudes, np.int32(0))
        all_zeros += int(zeros)
        minimum, maximum = min(minimum, low), max(maximum, high)
        if peak == 0:
            continue

        _fetch_part(values, start + _BLOCK, 0, len(limits) + 1)
        _count_exponents(magnitudes, all_levels, int(least + 1) >> 23, int(peak) >> 23, histogram)
        for f in range(len(limits)):
            _fetch_part(values, start + _BLOCK, f + 1, len(limits) + 1)
            last_flushed, last_fitting, row = limits[f, 3], limits[f, 4], damage[f]
            if peak > last_fitting:
                row[_OVERFLOW] += _count_above(magnitudes, last_fitting)
            if least < last_flushed:
                if between_powers and last_flushed > _FRACTION:  # then the exponents alone decide
                    row[_UNDERFLOW] += _count_below(all_levels, int(last_flushed) >> 23)
                else:
                    row[_UNDERFLOW] += size - zeros - _count_above(magnitudes, last_flushed)
                row[_MAX_REL_ERROR] = 1.0  # no relative error is larger, so the divisions can stop
            noise, max_error, max_relative = _block_errors(magnitudes, limits[f], row[_MAX_REL_ERROR] < 1)
            row[_MAX_ABS_ERROR], row[_MAX_REL_ERROR] = (
                max(row[_MAX_ABS_ERROR], max_error),
                max(row[_MAX_REL_ERROR], max_relative),
            )
            row[_NOISE] += noise
    return finite, all_zeros, minimum, maximum, mean, deviation


@kernel
def _scan_each(
    stack: Floats, peaks: Channels, limits: Integers, histograms: Integers, damage: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Run `_scan` on each row of a stack. Returns a row of its six figures for each."""
    histogram, special = np.zeros(EXPONENT_BINS, np.int64), np.zeros(3, np.int64)
    figures = np.empty((len(stack), 6))
    float32_bins = histogram[LOWEST_FLOAT32 - LOWEST_EXPONENT :]
    for row in range(len(stack)):
        channels = Channels(peaks.rows[row], peaks.columns[row], 0, peaks.masks)
        scanned = _scan(stack[row], channels, limits, histogram, special, damage[row])
        figures[row, 0], figures[row, 1], figures[row, 2], figures[row, 3], figures[row, 4], figures[row, 5] = scanned
        for level in range(histograms.shape[1]):
            histograms[row, level], float32_bins[level] = float32_bins[level], 0
    return figures


@cache
def _limits(formats: tuple[Format, ...]) -> Integers:
    """A row for each format: its rounding shift, then four float32 magnitudes as bits.

    Those are its smallest normal value, its largest, the last that becomes zero, and the last that does not overflow.
    """
    rows = []
    for format in formats:
        step = math.ldexp(1, math.frexp(format.largest)[1] - format.precision)
        tie = np.array([format.largest + step / 2], np.float32)
        last_fitting = tie[0] if np.isfinite(round_to(tie, format)[0]) else np.nextafter(tie[0], np.float32(0))
        edges = np.array([format.smallest_normal, format.largest, format.smallest / 2, last_fitting], np.float32)
        rows.append([(FP32.precision - format.precision) << 23, *edges.view(np.int32)])
    return np.array(rows, np.int32).reshape(-1, 5)


def summarise_float32(values: Floats, formats: tuple[Format, ...], channels: Channels) -> Summary:
    """Summarise contiguous values for formats narrower than fp32. The damage holds below `PEAK_LIMIT`."""
    histogram, special = np.zeros(EXPONENT_BINS, np.int64), np.zeros(3, np.int64)
    damage = np.zeros((len(formats), 5))
    finite, zeros, low, high, mean, deviation = _scan(values, channels, _limits(formats), histogram, special, damage)
    nan, positive_inf, negative_inf = special.tolist()
    statistics = ValueStatistics(
        finite=finite,
        nan=nan,
        positive_inf=positive_inf,
        negative_inf=negative_inf,
        zeros=zeros,
        min=low,
        max=high,
        mean=mean,
        deviation=SumOfSquares(deviation),
        energy=SumOfSquares(deviation + finite * mean**2),
        exponents=histogram,
    )
    by_format = tuple(
        RoundingDamage(
            overflow=int(overflow),
            underflow=int(underflow),
            max_abs_error=max_error,
            max_rel_error=max_relative,
            noise=SumOfSquares(noise),
        )
        for overflow, underflow, max_error, max_relative, noise in damage.tolist()
    )
    return Summary(statistics, by_format)


def summarise_stack(stack: Floats, formats: tuple[Format, ...], matrix: tuple[int, int]) -> StackSummary:
    """Summarise each row of `stack`, which is a tensor, as `summarise_float32` would, in one call."""
    one = channels_for(FP32, matrix, 0)
    rows, columns = (np.zeros((len(stack), peaks.size), peaks.dtype) for peaks in (one.rows, one.columns))
    histograms = np.empty((len(stack), 128 - LOWEST_FLOAT32), np.int32)
    damage = np.zeros((len(stack), len(formats), 5))
    figures = _scan_each(stack, one._replace(rows=rows, columns=columns), _limits(formats), histograms, damage)
    finite, zeros, low, high, mean, deviation = figures.T
    is_ordinary = (finite == stack.shape[1]) & (np.maximum(-low, high) < PEAK_LIMIT)
    return StackSummary(
        is_ordinary=is_ordinary,
        zeros=zeros,
        min=low,
        max=high,
        mean=mean,
        deviation=deviation,
        exponents=histograms,
        damage=dict(zip(formats, damage.transpose(1, 2, 0), strict=True)),
        row_peaks=rows.view(np.float32),
        column_peaks=columns.view(np.float32),
    )
