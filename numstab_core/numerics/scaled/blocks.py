"""What all rounding to a scaled format shares: a block's peak, its scale, and the element nearest to a value."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FP64, Format, format_of
from numstab_core.numerics.kernels.machine import bits_of, float_of, kernel
from numstab_core.numerics.scaled.scale_rules import is_integer

# What `element_limits` holds, by index. All but SHIFT and WITHOUT_SIGN are the bits of a magnitude.
LARGEST_FINITE = 0  # of the values' own type
EXPONENT_MASK = 1  # its infinity
SMALLEST_NORMAL = 2  # of the element
LARGEST = 3
SHIFT = 4  # added to a binade, it gives the power of two whose last place is the element's step
WITHOUT_SIGN = 5
MOST_NEGATIVE = 6


@cache
def element_limits(element: Format, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The constants with which kernels round values of `dtype` to an element.

    They are integers of the values' width, since one wider number in a loop would halve its lanes.
    """
    source = format_of(dtype) or FP64
    lowest = element.largest + is_integer(element)  # the magnitude of the most negative element
    limits = [source.largest, np.inf, element.smallest_normal, element.largest, lowest]
    bits = np.array(limits, dtype).view(f"i{dtype.itemsize}")
    shift = (source.precision - element.precision) << (source.precision - 1)
    return np.array([*bits[:4], shift, (1 << source.bits - 1) - 1, bits[4]], bits.dtype)


@kernel
def block_peaks(values: NDArray[Any], column: int, width: int, block: int, limits: NDArray[Any]) -> NDArray[Any]:
    """The largest finite magnitude of each block, in flat values that start at `column` of rows of `width`."""
    narrow = limits.dtype.type
    finite, without_sign = limits[LARGEST_FINITE], limits[WITHOUT_SIGN]
    bits = values.view(limits.dtype)
    peaks = np.empty(values.size // block + values.size // width + 2, limits.dtype)
    at = count = 0
    while at < values.size:
        size = min(block, width - column, values.size - at)
        peak = narrow(0)
        for i in range(np.uint64(at), np.uint64(at + size)):  # unsigned, so that nothing checks for a negative index
            magnitude = narrow(bits[i] & without_sign)
            peak = max(peak, magnitude if magnitude <= finite else narrow(0))
        peaks[count] = peak
        at += size
        count += 1
        column = 0 if column + size == width else column + size
    result: NDArray[Any] = peaks[:count].view(values.dtype)
    return result


@kernel
def nearest_element(ratio: Any, exponent_field: Any, smallest_normal: Any, largest: Any, shift: Any) -> Any:
    """A magnitude over its scale, clipped and rounded as in rounding.round_magnitude. 0 / 0 may give anything."""
    narrow = type(shift)
    clipped = min(bits_of(abs(ratio)), largest)
    shifter = float_of(narrow(max(narrow(clipped & exponent_field), smallest_normal) + shift))
    return (float_of(clipped) + shifter) - shifter
