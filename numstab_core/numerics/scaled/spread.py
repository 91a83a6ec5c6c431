"""How a matrix's magnitudes are spread, and so why a scaled format fails it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.grid import Range, grid_of, rounded_matrix
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import Target


@dataclass(frozen=True)
class Spread:
    peak: float
    typical: float  # the root mean square of the median row
    row_ratio: float  # the highest peak of a row, over the median row's
    column: int  # the one whose median magnitude is highest
    column_ratio: float  # that median, over the root mean square of the median column
    clipped: float = 0.0  # the share of the error's energy that comes from values beyond their scale's reach
    underflow: float = 0.0  # and from scales or values below the normal range


def spread_of(matrix: NDArray[Any], format: Target | None, known: Range | None) -> Spread:
    values = np.nan_to_num(matrix.astype(np.float64), nan=0, posinf=0, neginf=0)
    sizes = abs(values)
    peaks, squares, usual = sizes.max(1), np.square(sizes), np.median(sizes, 0)
    row_ratio = _ratio(peaks.max(), np.median(peaks[peaks > 0])) if peaks.any() else 0.0
    column_ratio = _ratio(usual.max(), np.sqrt(np.median(squares.mean(0))))
    found = float(peaks.max()), float(np.sqrt(np.median(squares.mean(1)))), row_ratio, int(usual.argmax()), column_ratio
    if format is None:
        return Spread(*found)
    errors = np.square(rounded_matrix(values, format, known) - values)
    shares = (_ratio(errors[where].sum(), errors.sum()) for where in _out_of_range(values, format, known))
    return Spread(*found, *shares)


def _ratio(above: float, below: float) -> float:
    return float(above / below) if 0 < below < np.inf else 0.0


def _out_of_range(values: NDArray[Any], format: Target, known: Range | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where values are clipped, and where they or their scales underflow."""
    if isinstance(format, Format):
        return abs(values) > format.largest, abs(values) < format.smallest_normal
    grid, element = grid_of(values, format, known), format.element
    scales = np.broadcast_to(grid.of_each(grid.scales, values.shape), values.shape)
    reach = (element.largest * (1 + 2.0**-element.precision) + is_integer(element)) * (1 + format.asymmetric)
    tensor_peak = max(map(abs, known)) if known else float(abs(values).max())
    small = format.rule.underflows(values, scales, element, tensor_peak)
    return (abs(values) > reach * scales) & ~small, small
