"""Rounding to a format: to nearest, ties to even, in one step from any source."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS, FP32, FP64, Format, format_of
from numstab_core.numerics.kernels.machine import bits_of, flat_readonly, float_of, kernel

EXPONENT_FIELD = 0x7FF << 52
_BEYOND_EVERY_FORMAT = 2.0**200
_BFLOAT16 = FORMATS["bf16"].dtype
_NOISE_LENGTH = 100_003  # a prime, so that it lines up with no axis
_WORTH_A_KERNEL = 1 << 14  # values; with fewer, the call costs more than it saves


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
def _round_all(values: NDArray[Any], precision: int, smallest_normal: float, largest: float, beyond: float) -> None:
    """Round float32 or float64 values in place. What rounds past `largest` becomes `beyond`."""
    for i in range(values.size):
        value = np.float64(values[i])
        rounded = round_magnitude(abs(value), precision, smallest_normal)
        values[i] = value if np.isnan(value) else np.copysign(beyond if rounded > largest else rounded, value)


@kernel
def _round_float32(values: NDArray[Any], dropped: int, smallest: float, largest: float, beyond: float) -> None:
    """Round float32 values in place by `dropped` bits. It works in 32 bits throughout, so that the loop vectorises."""
    shift = np.int32(dropped)
    half = np.int32((1 << dropped - 1) - 1)  # just under half a step; the last kept bit breaks a tie
    kept_bits = np.int32(-1 << dropped)
    shifter = np.float32(smallest * 2**23)  # its last place is the step of the subnormal values
    smallest_normal = np.float32(smallest * 2.0 ** (23 - dropped))
    limit, past = np.float32(largest), np.float32(beyond)
    for i in range(values.size):
        magnitude = abs(values[i])
        bits = bits_of(magnitude)
        rounded = float_of(np.int32(np.int32(bits + half + (np.int32(bits >> shift) & 1)) & kept_bits))
        rounded = (magnitude + shifter) - shifter if magnitude < smallest_normal else rounded
        rounded = np.copysign(past if rounded > limit else rounded, values[i])
        values[i] = rounded if magnitude == magnitude else values[i]


def round_to(values: NDArray[Any], format: Format, *, saturate: bool = False, in_place: bool = False) -> NDArray[Any]:
    """Round a float32 or float64 array to a plain format, keeping its type. Special values go as in `cast`."""
    beyond = np.inf if format.has_infinity else np.nan
    if saturate:
        beyond = format.largest
    out = values if in_place and values.flags.c_contiguous else np.array(values, order="C")
    if values.dtype == np.float32 and format.precision < FP32.precision:
        _round_float32(out.reshape(-1), FP32.precision - format.precision, format.smallest, format.largest, beyond)
    else:
        _round_all(out.reshape(-1), format.precision, format.smallest_normal, format.largest, beyond)
    if not format.has_negative_zero:
        out[out == 0] = 0
    return out


@kernel
def _add_noise(values: NDArray[Any], rounded: NDArray[Any], noise: NDArray[Any], start: int, limits: Any) -> None:
    """Replace the rounded values by the exact ones with noise, wherever rounding is ordinary."""
    smallest_normal, largest, relative_step = limits
    for i in range(values.size):
        magnitude = abs(np.float64(values[i]))
        if rounded[i] != values[i] and smallest_normal <= magnitude <= largest:
            step = float_of(bits_of(magnitude) & EXPONENT_FIELD) * relative_step
            rounded[i] = values[i] + step * noise[(start + i) % noise.size]


@cache
def _noise() -> NDArray[np.float32]:
    return np.random.default_rng(0).random(_NOISE_LENGTH, np.float32) - np.float32(0.5)


def with_rounding_noise(values: NDArray[Any], format: Format, seed: int) -> NDArray[Any]:
    """The values with errors like those of rounding, drawn by the seed. Overflow and underflow are the real ones.

    Real rounding errors change wholly if the values change in their last bits, as they do between processors.
    """
    rounded = round_to(values, format)
    limits = (format.smallest_normal, format.largest, 2.0 ** (1 - format.precision))
    _add_noise(flat_readonly(values, values.dtype), rounded.reshape(-1), _noise(), seed, limits)
    return rounded


@kernel
def _shift_up(bits: NDArray[np.uint16], out: NDArray[np.uint32]) -> None:
    for i in range(bits.size):
        out[i] = np.uint32(bits[i]) << 16


def widen(values: NDArray[Any]) -> NDArray[Any]:
    """The same numbers as float32 where that holds them all, else as float64."""
    if values.dtype == np.float32:
        return values
    if values.dtype == _BFLOAT16 and values.size >= _WORTH_A_KERNEL and values.flags.c_contiguous:
        out = np.empty(values.shape, np.float32)  # ml_dtypes takes four times as long
        _shift_up(flat_readonly(values.view(np.uint16), np.uint16), out.reshape(-1).view(np.uint32))
        return out
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return values.astype(np.float64 if format_of(values.dtype) in (FP64, None) else np.float32, copy=False)
