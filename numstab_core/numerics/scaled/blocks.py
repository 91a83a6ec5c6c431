"""What all rounding to a scaled format shares: a block's peak, its scale, and the element nearest to a value."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS, FP32, FP64, Format, format_of
from numstab_core.numerics.kernels.machine import bits_of, float_of, kernel
from numstab_core.numerics.rounding import round_to
from numstab_core.numerics.scaled.targets import Scaled, is_integer

E4M3 = FORMATS["fp8_e4m3"]


@cache
def element_limits(element: Format, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As integers of the values' width, since one wider number in a loop would halve its lanes."""
    source = format_of(dtype) or FP64
    lowest = element.largest + is_integer(element)  # the magnitude of the most negative element
    limits = [source.largest, np.inf, element.smallest_normal, element.largest, lowest]
    bits = np.array(limits, dtype).view(f"i{dtype.itemsize}")
    shift = (source.precision - element.precision) << (source.precision - 1)
    return np.array([*bits[:4], shift, (1 << source.bits - 1) - 1, bits[4]], bits.dtype)


@kernel
def block_peaks(values: NDArray[Any], column: int, width: int, block: int, constants: NDArray[Any]) -> NDArray[Any]:
    narrow, finite, without_sign = constants.dtype.type, constants[0], constants[5]
    bits = values.view(constants.dtype)
    peaks = np.empty(values.size // block + values.size // width + 2, constants.dtype)
    at = count = 0
    while at < values.size:
        size = min(block, width - column, values.size - at)
        peak = narrow(0)
        for i in range(np.uint64(at), np.uint64(at + size)):  # unsigned, so that nothing checks for a negative index
            magnitude = narrow(bits[i] & without_sign)
            peak = max(peak, magnitude if magnitude <= finite else narrow(0))
        peaks[count] = peak
        at, count, column = at + size, count + 1, 0 if column + size == width else column + size
    result: NDArray[Any] = peaks[:count].view(values.dtype)
    return result


@kernel
def nearest_element(ratio: Any, exponent_field: Any, smallest_normal: Any, largest: Any, shift: Any) -> Any:
    """A magnitude over its scale, clipped and rounded as in rounding.round_magnitude. 0 / 0 may give anything."""
    narrow = type(shift)
    clipped = min(bits_of(abs(ratio)), largest)
    shifter = float_of(narrow(max(narrow(clipped & exponent_field), smallest_normal) + shift))
    return (float_of(clipped) + shifter) - shifter


def outer_scale(tensor_peak: float, element: Format) -> np.float32:
    """NVFP4's one fp32 scale, which takes the largest block's own to the top of e4m3."""
    return np.float32(
        min(max(tensor_peak / (element.largest * E4M3.largest), FP32.smallest_normal), FP32.largest / 512)
    )


def block_scales(peaks: NDArray[Any], format: Scaled, tensor_peak: float) -> NDArray[Any]:
    element = format.element
    if format.rule == "peak":
        top = element.largest + is_integer(element) / 2  # half the span of the codes, as in compressed-tensors
        return np.asarray((peaks / top).clip(FP32.smallest_normal, FP32.largest), np.float32)
    if format.rule == "nv":
        outer = outer_scale(tensor_peak, element)
        scales: NDArray[Any] = round_to(peaks / element.largest / outer, E4M3, saturate=True) * outer
        return scales
    fractions, exponents = np.frexp(peaks)
    top_fraction, top_exponent = math.frexp(element.largest)
    if format.rule == "mx_up":
        exponents += fractions > top_fraction
    elif format.rule == "mx_near":  # compressed-tensors first rounds the peak to fp4's two bits, or to fp6's four
        exponents += fractions >= 1 - 2.0 ** (-5 if element.bits == 6 else -3)
    return np.asarray(np.ldexp(np.float32(1), (exponents - top_exponent).clip(-127, 127)))
