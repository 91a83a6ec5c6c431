"""How a scaled format picks and stores the scale of each block. A new kind of scale is one more class here."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS, FP32, Format

E4M3 = FORMATS["fp8_e4m3"]


def is_integer(element: Format) -> bool:
    """Whether this is one of int2 to int8. Such an element has one more code below zero than above it."""
    return element.name.startswith("int")


class ScaleRule(ABC):
    """The part of a `ScaledFormat` that is about its scales. Other code asks it these questions, never its class."""

    # The type in which block scales are stored, as torch names it. None is any float type that the writer likes.
    scale_dtype: ClassVar[str | None] = None
    has_tensor_scale: ClassVar[bool] = False  # one more scale covers the whole tensor, so its peak is needed first
    largest_scale: ClassVar[float] = FP32.largest

    @property
    def has_free_scales(self) -> bool:
        """Whether a scale is an ordinary float. The size of a block is then free to choose, too."""
        return self.scale_dtype is None

    @abstractmethod
    def block_scales(self, peaks: NDArray[Any], element: Format, tensor_peak: float) -> NDArray[Any]:
        """The scale of each block, from the largest magnitude in it and in its tensor."""

    def scale_bits(self, float_bytes: int) -> int:
        """The bits of one block's scale, where a free scale takes `float_bytes`."""
        return 8 * float_bytes if self.has_free_scales else 8

    def peak_per_scale(self, element: Format) -> float:
        """The peak that a stored scale of 1 stands for, if it covers a whole tensor."""
        return element.largest + is_integer(element) / 2  # half the span of the codes, as in compressed-tensors

    def underflows(self, values: NDArray[Any], scales: NDArray[Any], element: Format, peak: float) -> NDArray[Any]:
        """Mark the values that lose precision because they, or their scales, are too small. `peak` is the tensor's."""
        if element.bits != 8 or is_integer(element):
            return np.zeros(values.shape, bool)
        return np.asarray(abs(values) < scales * element.smallest_normal)


@dataclass(frozen=True)
class PeakScale(ScaleRule):
    """A float that maps each block's peak to the largest element, as for int8 and fp8."""

    def block_scales(self, peaks: NDArray[Any], element: Format, tensor_peak: float) -> NDArray[Any]:
        scales = peaks / self.peak_per_scale(element)
        return np.asarray(scales.clip(FP32.smallest_normal, FP32.largest), np.float32)


@dataclass(frozen=True)
class HalfScale(PeakScale):
    """The scales of llama.cpp's formats, which rest on a number in fp16. numerics/ggml searches for them."""

    scale_dtype = "float16"
    largest_scale = FORMATS["fp16"].largest


@dataclass(frozen=True)
class PowerOfTwoScale(ScaleRule):
    """The MX formats' power of two. Their standard rounds it down, and Transformer Engine rounds it up."""

    rounding: Literal["down", "up", "near"] = "down"

    scale_dtype = "uint8"  # the exponent
    largest_scale = 2.0**127

    def block_scales(self, peaks: NDArray[Any], element: Format, tensor_peak: float) -> NDArray[Any]:
        fractions, exponents = np.frexp(peaks)
        top_fraction, top_exponent = math.frexp(element.largest)
        if self.rounding == "up":
            exponents += fractions > top_fraction
        elif self.rounding == "near":  # compressed-tensors first rounds the peak to fp4's two bits, or to fp6's four
            exponents += fractions >= 1 - 2.0 ** (-5 if element.bits == 6 else -3)
        return np.asarray(np.ldexp(np.float32(1), (exponents - top_exponent).clip(-127, 127)))


@dataclass(frozen=True)
class TwoLevelScale(ScaleRule):
    """NVFP4's scales: one in e4m3 for each block, times one in fp32 for the whole tensor."""

    scale_dtype = "float8_e4m3fn"
    has_tensor_scale = True

    def block_scales(self, peaks: NDArray[Any], element: Format, tensor_peak: float) -> NDArray[Any]:
        from numstab_core.numerics.rounding import round_to  # it loads Numba, which merely naming a format must not

        outer = outer_scale(tensor_peak, element)
        scales: NDArray[Any] = round_to(peaks / element.largest / outer, E4M3, saturate=True) * outer
        return scales

    def peak_per_scale(self, element: Format) -> float:
        return element.largest * E4M3.largest

    def underflows(self, values: NDArray[Any], scales: NDArray[Any], element: Format, peak: float) -> NDArray[Any]:
        return np.asarray(scales < outer_scale(peak, element) * E4M3.smallest_normal)


def outer_scale(tensor_peak: float, element: Format) -> np.float32:
    """NVFP4's one fp32 scale, which takes the largest block's own to the top of e4m3."""
    scale = tensor_peak / (element.largest * E4M3.largest)
    return np.float32(min(max(scale, FP32.smallest_normal), FP32.largest / 512))
