"""Rounds a weight column by column, and makes up for each error with the columns still to come.

The method is GPTQ (Frantar and others, 2022). backends/torch/layers/error_feedback.py calls it, and also has rows
make up for each other by the gradients' second moments (as in Tseng and others, 2025).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.ggml.grid import GgmlGrid, ggml_grid_of
from numstab_core.numerics.ggml.levels import Levels, levels_of, nearest_level
from numstab_core.numerics.kernels.machine import add, kernel
from numstab_core.numerics.scaled.blocks import element_limits
from numstab_core.numerics.scaled.grid import AnyGrid, Range, grid_of, on_grid
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat

# The shares of a block's range that its scale may cover. Less than 1 clips the peak, for finer steps.
_INTEGER_REACHES = (1.0, 0.94, 0.88, 0.82, 0.75, 0.68)
_FP4_REACHES = (1.0, 0.9, 1.2, 1.5)  # at 1.5 the peak lands on 4, and the wide gap from 4 to 6 goes unused


@kernel
def _weighed_errors(matrix: NDArray[Any], rounded: NDArray[Any], energies: NDArray[Any], block: int) -> NDArray[Any]:
    """The squared error of each block, where a column counts by the energy of its input."""
    rows, width = matrix.shape
    out = np.empty((rows, -(-width // block)), np.float32)
    squares = np.empty(width, np.float32)
    for row in range(rows):
        for i in range(width):
            squares[i] = (rounded[row, i] - matrix[row, i]) ** 2 * energies[i]
        for index in range(out.shape[1]):
            total: Any = np.float32(0)
            for i in range(np.uint64(index * block), np.uint64(min((index + 1) * block, width))):
                total = add(total, squares[i])
            out[row, index] = total
    return out


def searched_grid(
    matrix: NDArray[np.float32],
    format: ScaledFormat,
    energies: NDArray[np.float32],
    known: Range | None,
    scale_type: Format,
) -> AnyGrid:
    """Try several scales for each block, and keep the one with the least error.

    A column counts by the energy of its input.
    """
    if isinstance(format, GgmlFormat):
        return ggml_grid_of(matrix, format, energies)
    reaches = _INTEGER_REACHES if is_integer(format.element) else _FP4_REACHES
    if format.bits >= 8 or format.span == "tensor" or format.height > 1:
        return grid_of(matrix, format, known, scale_type)
    grids = (grid_of(matrix, format, known, scale_type, np.float32(reach)) for reach in reaches)
    errors = [_weighed_errors(matrix, grid.rounded(matrix), energies, grid.sides[1]) for grid in grids]
    return grid_of(matrix, format, known, scale_type, np.array(reaches, np.float32)[np.argmin(errors, 0)])


@kernel
def _pass_on(error: NDArray[Any], later_columns: NDArray[Any], shares: NDArray[Any]) -> None:
    for later in range(len(later_columns)):
        share = shares[later]
        for i in range(error.size):
            later_columns[later, i] -= share * error[i]


@kernel
def _round_run(
    columns: NDArray[Any],
    blocks: NDArray[Any],
    spread: NDArray[Any],
    scales: NDArray[Any],
    zeros: NDArray[Any],
    limits: tuple[Any, ...],
) -> None:
    """Round each column in place, and take its error off the later ones in the shares that `spread` gives."""
    error = np.empty(columns.shape[1], columns.dtype)
    for first in range(len(columns)):
        column, scale, zero = columns[first], scales[blocks[first]], zeros[blocks[first]]
        for i in range(column.size):
            rounded = on_grid(column[i], scale[i], zero[i], limits) * scale[i]
            error[i], column[i] = column[i] - rounded, rounded
        _pass_on(error, columns[first + 1 :], spread[first, first + 1 :])


@kernel
def _round_run_to_levels(
    columns: NDArray[Any],
    blocks: NDArray[Any],
    spread: NDArray[Any],
    scales: NDArray[Any],
    offsets: NDArray[Any],
    levels: Levels,
) -> None:
    """`_round_run` for llama.cpp's formats."""
    error = np.empty(columns.shape[1], columns.dtype)
    for first in range(len(columns)):
        column, scale, offset = columns[first], scales[blocks[first]], offsets[blocks[first]]
        for i in range(column.size):
            rounded = nearest_level((column[i] - offset[i]) / scale[i], levels) * scale[i] + offset[i]
            error[i], column[i] = column[i] - rounded, rounded
        _pass_on(error, columns[first + 1 :], spread[first, first + 1 :])


@dataclass(frozen=True)
class ColumnRounder:
    """Rounds a few columns at a time. The caller hands their errors on to the others, which is one matrix product."""

    grid: AnyGrid
    rows: NDArray[Any]  # the indices of the weight's rows that are being rounded

    def round_in_place(self, columns: NDArray[Any], places: NDArray[Any], spread: NDArray[Any]) -> None:
        """Round some of the weight's columns. Each row of `columns` is the column at one of the indices `places`.

        `spread[i, j]` is the share of column i's error that column j makes up for.
        """
        grid = self.grid
        scales, shifts = self._by_block
        if isinstance(grid, GgmlGrid):
            _round_run_to_levels(
                columns, places // int(grid.format.span), spread, scales, shifts, levels_of(grid.format)
            )
        else:
            limits = tuple(element_limits(grid.format.element, columns.dtype))
            _round_run(columns, places // grid.sides[1], spread, scales, shifts, limits)

    @cached_property
    def _by_block(self) -> list[NDArray[Any]]:
        """The scales, and the zeros or offsets, with a row for each block of columns."""
        grid = self.grid
        if isinstance(grid, GgmlGrid):
            shifts, block_rows = grid.offsets, self.rows
        else:
            shifts = grid.zeros if grid.zeros.size else np.zeros_like(grid.scales)
            block_rows = self.rows // grid.sides[0]
        return [np.ascontiguousarray(by_block[block_rows].T, np.float32) for by_block in (grid.scales, shifts)]
