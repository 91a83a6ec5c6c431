"""What one pass learns about some values. Summaries of a tensor's parts merge into that of the whole."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The exponent histogram has one bin for each floor(log2 |x|) that float64 can hold.
LOWEST_EXPONENT = -1074
EXPONENT_BINS = 1024 - LOWEST_EXPONENT


@dataclass(frozen=True)
class SumOfSquares:
    """A sum of squares, held as `total * unit**2` so that it can neither overflow nor vanish."""

    total: float = 0.0
    unit: float = 1.0

    def __add__(self, other: "SumOfSquares") -> "SumOfSquares":
        if not self or not other:
            return self or other
        unit = max(self.unit, other.unit)
        return SumOfSquares(self.total * (self.unit / unit) ** 2 + other.total * (other.unit / unit) ** 2, unit)

    def __bool__(self) -> bool:
        return self.total != 0 and self.unit != 0

    @property
    def decibels(self) -> float:
        return 10 * math.log10(self.total) + 20 * math.log10(self.unit) if self else -math.inf

    def root_mean(self, count: int) -> float:
        return math.sqrt(self.total / count) * self.unit


NO_SQUARES = SumOfSquares()


@dataclass(frozen=True)
class ValueStatistics:
    """Statistics of the values themselves. The range and the moments cover the finite ones."""

    finite: int
    nan: int
    positive_inf: int
    negative_inf: int
    zeros: int
    min: float
    max: float
    mean: float
    deviation: SumOfSquares  # about the mean
    energy: SumOfSquares  # about zero
    exponents: NDArray[np.int64]  # finite nonzero values per bin

    def __add__(self, other: "ValueStatistics") -> "ValueStatistics":
        finite = self.finite + other.finite
        weight = other.finite / max(finite, 1)
        half_gap = other.mean / 2 - self.mean / 2  # the whole gap could overflow
        return ValueStatistics(
            finite=finite,
            nan=self.nan + other.nan,
            positive_inf=self.positive_inf + other.positive_inf,
            negative_inf=self.negative_inf + other.negative_inf,
            zeros=self.zeros + other.zeros,
            min=min(self.min, other.min),
            max=max(self.max, other.max),
            mean=self.mean + half_gap * weight + half_gap * weight,
            # Chan, Golub and LeVeque's pairwise update.
            deviation=self.deviation + other.deviation + SumOfSquares(4 * self.finite * weight, abs(half_gap)),
            energy=self.energy + other.energy,
            exponents=self.exponents + other.exponents,
        )

    @property
    def peak(self) -> float:
        return max(-self.min, self.max) if self.finite else math.nan


@dataclass(frozen=True)
class RoundingDamage:
    """What one format does to the finite values."""

    overflow: int = 0
    underflow: int = 0
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    noise: SumOfSquares = NO_SQUARES

    def __add__(self, other: "RoundingDamage") -> "RoundingDamage":
        return RoundingDamage(
            overflow=self.overflow + other.overflow,
            underflow=self.underflow + other.underflow,
            max_abs_error=max(self.max_abs_error, other.max_abs_error),
            max_rel_error=max(self.max_rel_error, other.max_rel_error),
            noise=self.noise + other.noise,
        )


@dataclass(frozen=True)
class Summary:
    """What `summarise` finds in some values: their statistics, and what each format would do to them.

    It is small, merges with `+` in any order, and can be sent between machines.
    """

    values: ValueStatistics
    damage: tuple[RoundingDamage, ...]  # one for each format asked for, in order
    row_peaks: NDArray[Any] = field(default_factory=lambda: np.zeros(0))  # the largest finite magnitudes
    column_peaks: NDArray[Any] = field(default_factory=lambda: np.zeros(0))

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.values + other.values,
            tuple(a + b for a, b in zip(self.damage, other.damage, strict=True)),
            np.maximum(self.row_peaks, other.row_peaks),
            np.maximum(self.column_peaks, other.column_peaks),
        )


@dataclass(frozen=True)
class StackSummary:
    """A Summary of each of several tensors of one shape, as arrays. It holds for the ordinary ones alone."""

    is_ordinary: NDArray[np.bool_]  # all its values are finite, and none is near the largest of float32
    zeros: NDArray[Any]
    min: NDArray[Any]
    max: NDArray[Any]
    mean: NDArray[Any]
    deviation: NDArray[Any]
    exponents: NDArray[np.int32]  # from the lowest that float32 has
    damage: dict[Any, NDArray[Any]]  # by format, with a row for each field of RoundingDamage
    row_peaks: NDArray[Any]
    column_peaks: NDArray[Any]
