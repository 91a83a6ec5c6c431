"""Is a part of a tensor ruined, although the whole looks fine? The rules that a scan and a comparison share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.arrays import matrix_shape
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import OpType, Role, Severity
from numstab_core.results.wording import sqnr_text
from numstab_core.rules.rule import FindingText, Location, RuleTable

RUINED_DB = Thresholds.unsafe_sqnr_db
FEWEST_VALUES = 8  # that are not zero; the SQNR of fewer varies too much by chance
_LONG_SLICE = 16  # values; shorter slices vary so much in size that their median is no measure of the usual one
# Weight decay shrinks a convolution's unused channels without end: ResNet-50 has hundreds under 1e-7, beside others of
# 0.2. A channel with less than this share of the usual energy is taken for one of those.
_DECAYED_ENERGY = 2.0**-32
_WIDEST_KERNEL = 11  # AlexNet's first


@dataclass(frozen=True)
class Slice:
    """One row or column of a tensor, with its SQNR."""

    name: str = ""  # such as "row 12"
    sqnr_db: float = math.inf


@dataclass(frozen=True)
class AxisSums:
    """For each row of a matrix, or each column, the reference's energy and the error's."""

    axis: str  # "row" or "column"
    length: int  # of one slice
    neighbours: int  # how many slices each sum covers
    signal: NDArray[np.float64]
    noise: NDArray[np.float64]
    nonzero: NDArray[np.int64]  # values of the reference

    def __add__(self, other: "AxisSums") -> "AxisSums":
        return replace(
            self,
            signal=self.signal + other.signal,
            noise=self.noise + other.noise,
            nonzero=self.nonzero + other.nonzero,
        )

    @property
    def is_long(self) -> bool:
        return self.length >= _LONG_SLICE

    def worst(self, dead_energy: float) -> Slice:
        """Find the slice with the lowest SQNR.

        One with few values, or with under `dead_energy` of the usual energy, counts as of the usual size.
        """
        usual = self._usual_energy()
        has_own_size = (self.nonzero >= FEWEST_VALUES) & (self.signal / usual >= dead_energy)
        return self._lowest(np.where(has_own_size, self.signal, np.maximum(self.signal, usual)))

    def worst_at_usual_size(self) -> Slice:
        """Find the slice with the lowest SQNR, if every small one counts as of the usual size."""
        return self._lowest(np.maximum(self.signal, self._usual_energy()))

    def median_db(self) -> float:
        sqnrs = self._sqnrs(np.maximum(self.signal, self._usual_energy()))
        return float(np.sort(sqnrs)[len(sqnrs) // 2])

    def _usual_energy(self) -> float:
        energies = self.signal[self.signal > 0]
        if not energies.size:
            return math.inf  # no slice can be worse than the whole
        return float(np.median(energies) if self.is_long else energies.mean())

    def _sqnrs(self, signal: NDArray[np.float64]) -> NDArray[np.float64]:
        with np.errstate(divide="ignore"):
            return np.asarray(10 * (np.log10(signal) - np.log10(self.noise)))

    def _lowest(self, signal: NDArray[np.float64]) -> Slice:
        sqnrs = self._sqnrs(signal)
        index = int(sqnrs.argmin())
        return Slice(f"{self.axis} {index * self.neighbours:,}", float(sqnrs[index]))


def worst_slice(rows: AxisSums, columns: AxisSums, row: Mapping[Any, Any]) -> Slice:
    """Find a tensor's worst row or column. `row` is the tensor's in the table, and says what kind it is."""
    is_parameter = row.get("role") == Role.WEIGHT and row["name"] != row["module"]
    is_kernel = is_parameter and row["op_type"] == OpType.CONV and row["shape"][-1] <= _WIDEST_KERNEL
    dead_energy = _DECAYED_ENERGY if is_kernel else 0.0
    return min(rows.worst(dead_energy), columns.worst(dead_energy), key=lambda slice: slice.sqnr_db)


def rounding_may_ruin_a_slice(shape: Sequence[int], underflow: int, zeros: int) -> bool:
    """Whether enough of a tensor's values have rounded to zero for a slice to be ruined.

    At an SQNR of RUINED_DB, about four in ten of a slice's values round to zero. With fewer, no slice need be measured.
    """
    if not underflow:
        return False
    shortest = min(matrix_shape(tuple(shape)))
    return bool(shortest > 1 and underflow + zeros >= max(shortest, FEWEST_VALUES) / 4)


@dataclass(frozen=True)
class SliceCase:
    """The worst row or column of a tensor in one format."""

    location: Location
    worst: Slice


SLICES: RuleTable[SliceCase] = RuleTable()
SLICE_BASIS = "A small row hardly shows in the tensor's SQNR, and a norm or a large input can make it matter as much."


@SLICES.rule("slice", Severity.RISKY, when=lambda case: case.worst.sqnr_db < RUINED_DB, basis=SLICE_BASIS)
def ruined_slice(case: SliceCase) -> FindingText:
    name, _, _, format, step = case.location
    when = "" if step is None else f", at step {step:,},"
    return FindingText(
        f"{name}{when} looks fine as a whole in {format}, but its {case.worst.name} has "
        f"{sqnr_text(case.worst.sqnr_db)}.",
        "Only a run of the model can show whether that part matters. If it does, keep this tensor in a wider format.",
    )


FLATTENED_BASIS = "A level that all values share raises the SQNR, and says nothing about any one of them."


def level_may_hide_error(role: Any, op_type: Any, count: Any) -> Any:
    """Whether only the differences between a tensor's values are its signal.

    Not so in a buffer, or in the gains of a norm or a layer scale, whose level is the factor that they apply.
    """
    is_no_factor = (role != Role.BUFFER) & (op_type != OpType.NORM) & (op_type != OpType.ELEMENTWISE)
    return (count >= 2 * FEWEST_VALUES) & ((role == Role.ACTIVATION) | is_no_factor)


def is_flattened(spread: Any, rms_error: Any) -> Any:
    """Whether the error is a third or more of the values' variation about their mean."""
    return spread / 10 ** (RUINED_DB / 20) < rms_error


def flattened_text(mean: float, rms_error: float, format: str) -> FindingText:
    """The words for a flattened tensor. The message follows the tensor's name."""
    return FindingText(
        f"lies near {mean:.6g}, where an error of {rms_error:.3g} in {format} drowns the variation of its values.",
        "Subtract the level before the cast, or keep this tensor in a wider format.",
    )
