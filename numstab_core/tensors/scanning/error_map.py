"""Where in a tensor the error lies: a window of it, pooled into a grid that keeps each cell's worst element."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import kernel
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.numerics.scaled.scaling import peak_of, rounded_range
from numstab_core.numerics.scaled.targets import Target

GRID = (32, 48)
MARKS = ("", "underflow", "overflow", "inf", "nan")  # from least to most severe
_UNDERFLOW, _OVERFLOW, _INF, _NAN = range(1, len(MARKS))

_READ_ELEMENTS = 1 << 20
_ORDINARY_PEAK = 4  # times the root mean square; one normal value in 16,000 is larger

# The values before and after, for a range of elements.
ReadBeforeAndAfter = Callable[[int, int], tuple[NDArray[Any], NDArray[Any]]]


@dataclass(frozen=True)
class MatrixWindow:
    """Rows `top` up to `bottom` and columns `left` up to `right` of a tensor viewed as a matrix."""

    top: int
    bottom: int
    left: int
    right: int

    def within(self, matrix: tuple[int, int]) -> "MatrixWindow":
        """The nearest window that is inside the matrix and not empty."""
        top, left = min(max(self.top, 0), matrix[0] - 1), min(max(self.left, 0), matrix[1] - 1)
        return MatrixWindow(
            top, min(max(self.bottom, top + 1), matrix[0]), left, min(max(self.right, left + 1), matrix[1])
        )

    def grown_to(self, size: tuple[int, int], matrix: tuple[int, int]) -> "MatrixWindow":
        """At least `size`, about the same centre, as far as the matrix allows."""
        edges = []
        for low, high, wanted, limit in zip(
            (self.top, self.left), (self.bottom, self.right), size, matrix, strict=True
        ):
            length = min(max(high - low, wanted), limit)
            start = min(max((low + high - length) // 2, 0), limit - length)
            edges += [start, start + length]
        return MatrixWindow(*edges)


@dataclass(frozen=True)
class ErrorMap:
    """A tensor's error as a grid, for the heat map.

    Each array has one entry for each cell, which describes the cell's worst element.
    """

    shape: tuple[int, ...]
    window: MatrixWindow
    cell: tuple[int, int]  # rows and columns of elements in a cell
    error: NDArray[np.float64]
    element: NDArray[np.int64]  # its flat index in the tensor
    before: NDArray[np.float64]
    after: NDArray[np.float64]
    mark: NDArray[np.int64]  # into MARKS: the most severe in the cell

    def cell_window(self, row: int, column: int) -> MatrixWindow:
        top, left = self.window.top + row * self.cell[0], self.window.left + column * self.cell[1]
        return MatrixWindow(
            top, min(top + self.cell[0], self.window.bottom), left, min(left + self.cell[1], self.window.right)
        )

    def index_text(self, element: int) -> str:
        return str([int(axis) for axis in np.unravel_index(element, self.shape)])


def ordinary_errors(errors: ErrorMap, format: Target, bulk_rms: float, relative: bool) -> NDArray[np.float64]:
    """The error that the format should cost each cell's worst element.

    That is half a step at the element's own size, or at the top of the tensor's ordinary values. An outlier raises no
    other element's, so the values that it crowds out stand out.
    """
    half_step = 2.0**-format.precision
    if relative:  # under a shared scale, small values are meant to lose all their digits
        return np.full(errors.error.shape, half_step if isinstance(format, Format) else 1.0)
    sizes = np.fmax(np.nan_to_num(np.abs(errors.before), posinf=0), _ORDINARY_PEAK * bulk_rms)
    return np.where(sizes > 0, half_step * sizes, 1.0)


def cast_pairs(tensor: Tensor, format: Target) -> ReadBeforeAndAfter:
    """Make the function that reads a range of a tensor before and after its cast to `format`."""
    peak = cache(lambda: tensor.peak or peak_of(tensor.read, 0, tensor.size))

    def read(start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        before = widen(tensor.read(start, stop))
        if isinstance(format, Format):
            return before, round_to(before, format)
        top = peak() if format.needs_peak(tensor.shape) else 0.0
        return before, rounded_range(tensor.read, tensor.shape, format, top, start, stop)

    return read


@kernel
def _pool(
    before: NDArray[Any],
    after: NDArray[Any],
    start: int,
    geometry: tuple[int, int, int, int, int, int],
    relative: bool,
    largest_value: float,
    worst: NDArray[np.float64],
    worst_at: NDArray[np.int64],
) -> None:
    """Merge a range of elements into the grid.

    For each cell, `worst` holds the largest error and the values before and after. `worst_at` holds that element's
    index and the cell's mark.
    """
    width, top, left, right, cell_rows, cell_columns = geometry
    for row in range(start // width, (start + before.size - 1) // width + 1):
        i, base = (row - top) // cell_rows, row * width - start
        first, last = max(left, -base), min(right, before.size - base)
        for j in range((first - left) // cell_columns, (last - 1 - left) // cell_columns + 1):
            largest, mark = worst[0, i, j], worst_at[1, i, j]
            for column in range(max(first, left + j * cell_columns), min(last, left + (j + 1) * cell_columns)):
                x, y = np.float64(before[base + column]), np.float64(after[base + column])
                error = 0.0 if x == y else abs(x - y) / (abs(x) if relative else 1.0)
                if not np.isfinite(y) or not np.isfinite(x):
                    if np.isinf(x):
                        kind = _INF
                    elif np.isinf(y) or abs(x) > largest_value:  # a format without infinities overflows to NaN
                        kind = _OVERFLOW
                    else:
                        kind = _NAN
                    error = 0.0 if x == y else np.inf
                    if kind > mark:  # of several kinds in a cell, show the most severe
                        largest = -1.0 if error >= largest else largest
                        mark = kind
                elif y == 0 and x != 0:
                    mark = max(mark, _UNDERFLOW)
                if error > largest:
                    largest = error
                    worst[1, i, j], worst[2, i, j] = x, y
                    worst_at[0, i, j] = row * width + column
            worst[0, i, j], worst_at[1, i, j] = largest, mark


def _ranges(window: MatrixWindow, width: int) -> Iterator[tuple[int, int]]:
    """Flat ranges that cover the window: bands of whole rows, or pieces of rows that are too long for that."""
    if width <= _READ_ELEMENTS:
        band = _READ_ELEMENTS // width
        yield from (
            (row * width, min(row + band, window.bottom) * width) for row in range(window.top, window.bottom, band)
        )
        return
    for row in range(window.top, window.bottom):
        for column in range(window.left, window.right, _READ_ELEMENTS):
            yield row * width + column, row * width + min(column + _READ_ELEMENTS, window.right)


def error_map(
    pairs: ReadBeforeAndAfter,
    shape: tuple[int, ...],
    format: Target,
    window: MatrixWindow | None = None,
    relative: bool = False,
) -> ErrorMap:
    """Pool a window, by default the whole tensor. An element that ends up NaN or newly infinite has infinite error."""
    matrix = matrix_shape(shape)
    window = (window or MatrixWindow(0, matrix[0], 0, matrix[1])).within(matrix)
    height, width = window.bottom - window.top, window.right - window.left
    cell = -(-height // GRID[0]), -(-width // GRID[1])
    grid = -(-height // cell[0]), -(-width // cell[1])
    worst, worst_at = np.full((3, *grid), -1.0), np.zeros((2, *grid), np.int64)
    for start, stop in _ranges(window, matrix[1]):
        values, rounded = pairs(start, stop)
        geometry = (matrix[1], window.top, window.left, window.right, cell[0], cell[1])
        _pool(values, rounded, start, geometry, relative, format.largest, worst, worst_at)
    error, before, after = worst
    element, mark = worst_at
    return ErrorMap(
        shape=shape, window=window, cell=cell, error=error, element=element, before=before, after=after, mark=mark
    )
