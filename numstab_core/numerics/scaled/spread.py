"""How a matrix's magnitudes are spread, and so why a scaled format fails it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS, Format
from numstab_core.numerics.scaled.grid import Range, grid_of, rounded_matrix
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import GgmlFormat, Target


@dataclass(frozen=True)
class MagnitudeSpread:
    """The figures that explain a matrix's rounding error: its outliers, and what is clipped or underflows."""

    peak: float
    typical: float  # the root mean square of the median row
    row_ratio: float  # the highest peak of a row, over the median row's
    column: int  # the one whose median magnitude is highest
    column_ratio: float  # that median, over the root mean square of the median column
    clipped: float = 0.0  # the share of the error's energy that comes from values beyond their scale's reach
    underflow: float = 0.0  # and from scales or values below the normal range


def spread_of(matrix: NDArray[Any], format: Target | None, known: Range | None) -> MagnitudeSpread:
    """Measure a matrix's spread. Without a format, the shares of the error are left at 0."""
    values = np.nan_to_num(matrix.astype(np.float64), nan=0, posinf=0, neginf=0)
    magnitudes = abs(values)
    squares = np.square(magnitudes)
    row_peaks = magnitudes.max(1)
    column_medians = np.median(magnitudes, 0)
    spread = MagnitudeSpread(
        peak=float(row_peaks.max()),
        typical=float(np.sqrt(np.median(squares.mean(1)))),
        row_ratio=_ratio(row_peaks.max(), np.median(row_peaks[row_peaks > 0])) if row_peaks.any() else 0.0,
        column=int(column_medians.argmax()),
        column_ratio=_ratio(column_medians.max(), np.sqrt(np.median(squares.mean(0)))),
    )
    if format is None:
        return spread
    errors = np.square(rounded_matrix(values, format, known) - values)
    clipped, underflowing = _out_of_range(values, format, known)
    return replace(
        spread,
        clipped=_ratio(errors[clipped].sum(), errors.sum()),
        underflow=_ratio(errors[underflowing].sum(), errors.sum()),
    )


def _ratio(above: float, below: float) -> float:
    return float(above / below) if 0 < below < np.inf else 0.0


def _out_of_range(values: NDArray[Any], format: Target, known: Range | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where values are clipped, and where they or their scales underflow."""
    if isinstance(format, Format):
        return abs(values) > format.largest, abs(values) < format.smallest_normal
    if isinstance(format, GgmlFormat):  # its search clips only where that pays
        return abs(values) > format.largest, abs(values) < FORMATS["fp16"].smallest
    grid = grid_of(values, format, known)
    element = format.element
    scales = np.broadcast_to(grid.of_each(grid.scales, values.shape), values.shape)
    reach = element.largest * (1 + 2.0**-element.precision)  # with what ordinary rounding would bring back
    if is_integer(element):
        reach += 1  # the extra code below zero
    if format.asymmetric:
        reach *= 2
    tensor_peak = max(map(abs, known)) if known else float(abs(values).max())
    small = format.rule.underflows(values, scales, element, tensor_peak)
    return (abs(values) > reach * scales) & ~small, small
