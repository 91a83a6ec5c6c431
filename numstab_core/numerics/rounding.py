"""Rounding to a format: to nearest, ties to even, in one step from any source."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FP64, Format, format_of
from numstab_core.numerics.kernels.machine import bits_of, float_of, kernel

EXPONENT_FIELD = 0x7FF << 52
_BEYOND_EVERY_FORMAT = 2.0**200


@kernel
def round_magnitude(magnitude: float, precision: int, smallest_normal: float) -> float:
    """Round a non-negative float64 as if the format had no largest value.

    Adding a power of two whose last place is the format's step makes the processor do the rounding.
    """
    magnitude = min(magnitude, _BEYOND_EVERY_FORMAT)
    binade = max(bits_of(magnitude) & EXPONENT_FIELD, bits_of(smallest_normal))
    shifter: float = float_of(binade + ((53 - precision) << 52))
    return (magnitude + shifter) - shifter


@kernel
def _round_all(
    values: NDArray[Any], out: NDArray[Any], precision: int, smallest_normal: float, largest: float, beyond: float
) -> None:
    for i in range(values.size):
        value = np.float64(values[i])
        rounded = round_magnitude(abs(value), precision, smallest_normal)
        out[i] = value if np.isnan(value) else np.copysign(beyond if rounded > largest else rounded, value)


def round_to(values: NDArray[Any], format: Format, *, saturate: bool = False) -> NDArray[Any]:
    """`cast` for a float32 or float64 array, keeping its type."""
    beyond = format.largest if saturate else np.inf if format.has_infinity else np.nan
    out = np.empty(values.shape, values.dtype)
    _round_all(values.ravel(), out.reshape(-1), format.precision, format.smallest_normal, format.largest, beyond)
    if not format.has_negative_zero:
        out[out == 0] = 0
    return out


def widen(values: NDArray[Any]) -> NDArray[Any]:
    """The same numbers as float32 where that holds them all, else as float64."""
    if values.dtype == np.float32:
        return values
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return values.astype(np.float64 if format_of(values.dtype) in (FP64, None) else np.float32, copy=False)
