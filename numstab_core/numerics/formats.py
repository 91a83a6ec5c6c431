"""Floating-point formats, as data."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from numstab_core.base.errors import NumstabError


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals and round-to-nearest-even."""

    name: str
    bits: int  # stored per element
    precision: int  # significand bits, the implicit one included
    min_exponent: int  # of the smallest normal value
    largest: float
    scalar: type[Any] | None  # the NumPy type that stores it, if there is one
    spellings: str = ""  # other names that are accepted for it, with spaces between them
    has_infinity: bool = True
    has_negative_zero: bool = True

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest(self) -> float:
        """The smallest subnormal value. Half of it, or less, rounds to zero."""
        return math.ldexp(1, self.min_exponent - self.precision + 1)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.scalar or np.float32)

    def holds(self, other: "Format") -> bool:
        """Whether every finite value of `other` is exact in this format."""
        return self.precision >= other.precision and self.largest >= other.largest and self.smallest <= other.smallest


FORMATS = {
    format.name: format
    for format in (
        # Name, bits, precision, least exponent, largest value, NumPy's type, other spellings.
        Format("fp32", 32, 24, -126, (2 - 2**-23) * 2**127, np.float32, "float32 f32 float single"),
        Format("tf32", 32, 11, -126, (2 - 2**-10) * 2**127, None, "tensorfloat32"),
        Format("fp16", 16, 11, -14, 65504.0, np.float16, "float16 f16 half"),
        Format("bf16", 16, 8, -126, (2 - 2**-7) * 2**127, ml_dtypes.bfloat16, "bfloat16"),
        Format("fp8_e4m3", 8, 4, -6, 448.0, ml_dtypes.float8_e4m3fn, "fp8 e4m3 e4m3fn", has_infinity=False),
        Format("fp8_e5m2", 8, 3, -14, 57344.0, ml_dtypes.float8_e5m2, "e5m2"),
        Format(
            "fp8_e4m3fnuz",
            8,
            4,
            -7,
            240.0,
            ml_dtypes.float8_e4m3fnuz,
            "e4m3fnuz",
            has_infinity=False,
            has_negative_zero=False,
        ),
        Format(
            "fp8_e5m2fnuz",
            8,
            3,
            -15,
            57344.0,
            ml_dtypes.float8_e5m2fnuz,
            "e5m2fnuz",
            has_infinity=False,
            has_negative_zero=False,
        ),
    )
}
FP16 = FORMATS["fp16"]
FP32, TF32 = FORMATS["fp32"], FORMATS["tf32"]
MODEL_FORMATS = ("fp16", "bf16")  # those that a model can be run or trained in
# A source and a reference, but never a target: nothing is lost on the way to it.
FP64 = Format("fp64", 64, 53, -1022, float(np.finfo(np.float64).max), np.float64)

_BY_SPELLING = {word: format for format in FORMATS.values() for word in (format.name, *format.spellings.split())}
_BY_SCALAR = {format.scalar: format for format in (*FORMATS.values(), FP64)}


def parse_format(name: str) -> Format:
    """The format with this name, in any usual spelling: `half`, `BF16`, `torch.float8_e4m3fn`."""
    word = str(name).strip().lower().replace("-", "_").removeprefix("torch.")
    for prefix in ("float8_", "fp8_", "f8_"):
        word = word.removeprefix(prefix)
    if word not in _BY_SPELLING:
        raise NumstabError(f"{name!r} is not a known format without a scale. Choose from {', '.join(FORMATS)}.")
    return _BY_SPELLING[word]


def format_of(dtype: np.dtype[Any]) -> Format | None:
    """The format that a NumPy type stores, or None for integers and other types."""
    return _BY_SCALAR.get(dtype.type)


def stored_format(name: str) -> Format:
    """The format behind a name in a table's `dtype` column, where fp64 may appear too."""
    return FP64 if name == FP64.name else FORMATS[name]
