"""A whole matrix in a scaled format: the values that each of its blocks can hold, and rounding onto them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS, FP32, Format
from numstab_core.numerics.ggml.grid import GgmlGrid, ggml_grid_of
from numstab_core.numerics.kernels.machine import RUN, fill_run, flat_readonly, kernel
from numstab_core.numerics.rounding import round_to
from numstab_core.numerics.scaled.blocks import (
    EXPONENT_MASK,
    LARGEST,
    MOST_NEGATIVE,
    SHIFT,
    SMALLEST_NORMAL,
    block_peaks,
    element_limits,
    nearest_element,
)
from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat, Target

Range = tuple[float, float]  # the lowest and the highest value of a tensor


@kernel
def on_grid(value: Any, scale: Any, zero: Any, limits: tuple[Any, ...]) -> Any:
    """The multiple of `scale` that stands for the value. `limits` are a tuple, so that they stay in registers."""
    ratio = value / scale + zero
    limit = limits[MOST_NEGATIVE] if ratio < 0 else limits[LARGEST]
    magnitude = nearest_element(ratio, limits[EXPONENT_MASK], limits[SMALLEST_NORMAL], limit, limits[SHIFT])
    return np.copysign(magnitude, ratio) - zero


@kernel
def _spread_row(by_block: NDArray[Any], block: int, width: int, out: NDArray[Any]) -> None:
    """Repeat each block's scale or zero over its columns. `out` needs room for RUN more."""
    for index in range(by_block.size):
        for run in range(index * block, min((index + 1) * block, width), RUN):
            fill_run(out, run, by_block[index])


@kernel
def _round_rows(
    matrix: NDArray[Any], scales: NDArray[Any], zeros: NDArray[Any], sides: tuple[int, int], limits: tuple[Any, ...]
) -> NDArray[Any]:
    """Round a matrix onto its blocks' grids. `zeros` is empty without zero points."""
    height, block = sides
    width = matrix.shape[1]
    out = np.empty(matrix.shape, matrix.dtype)
    scale, zero = np.empty(width + RUN, matrix.dtype), np.zeros(width + RUN, matrix.dtype)
    for row in range(len(matrix)):
        if row % height == 0:
            _spread_row(scales[row // height], block, width, scale)
            if zeros.size:
                _spread_row(zeros[row // height], block, width, zero)
        values, rounded = matrix[row], out[row]
        for i in range(width):
            nearest = on_grid(values[i], scale[i], zero[i], limits) * scale[i]
            rounded[i] = nearest if abs(values[i]) < np.inf else values[i]
    return out


@dataclass(frozen=True)
class Grid:
    """The values that a matrix can take in a scaled format: in each block, (element - zero) * scale for any element.

    `grid_of` fits one to a matrix. Quantisers round onto it, and exporters write its scales.
    """

    format: ScaledFormat
    sides: tuple[int, int]  # of a block, in rows and columns
    scales: NDArray[Any]  # one for each block
    zeros: NDArray[Any]  # the same, or empty in a symmetric format

    def rounded(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Round a matrix to the nearest values of the grid. NaN and infinities stay as they are."""
        limits = tuple(element_limits(self.format.element, matrix.dtype))
        values, scales, zeros = (
            flat_readonly(array, matrix.dtype).reshape(array.shape) for array in (matrix, self.scales, self.zeros)
        )
        return _round_rows(values, scales, zeros, self.sides, limits)

    def of_each(self, by_block: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """Repeat the scales or zeros of the blocks into a shape that broadcasts against a matrix."""
        for axis, side in enumerate(self.sides):
            if side > 1 and by_block.shape[axis] > 1:
                by_block = by_block.repeat(side, axis)
        return by_block[: shape[0], : shape[1]]

    def stored(self, rounded: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The grid and a matrix that is on it, as arrays that `restored_grid` takes."""
        scales = self.of_each(self.scales, rounded.shape)
        steps = np.divide(rounded, scales, np.zeros_like(rounded), where=scales > 0)
        in_bf16 = steps.astype(FORMATS["bf16"].dtype)  # which holds every element exactly
        return {"steps": in_bf16.view(np.int16), "scales": self.scales, "zeros": self.zeros}


AnyGrid = Grid | GgmlGrid


def block_sides(format: ScaledFormat, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of one block of a matrix of this shape."""
    rows, columns = shape
    height = rows if format.span == "tensor" else format.height
    width = format.span if isinstance(format.span, int) else columns
    return height, width


def over_blocks(reduce: np.ufunc, matrix: NDArray[Any], sides: tuple[int, int]) -> NDArray[Any]:
    """Reduce each block of a matrix to one value, as with `np.maximum`."""
    height, width = sides
    if width > 1:
        matrix = reduce.reduceat(matrix, np.arange(0, matrix.shape[1], width), 1)
    if height > 1:
        matrix = reduce.reduceat(matrix, np.arange(0, len(matrix), height), 0)
    return np.asarray(matrix)


def peaks_of(matrix: NDArray[Any], format: ScaledFormat) -> NDArray[Any]:
    """The largest finite magnitude of each block."""
    height, block = block_sides(format, matrix.shape)
    flat = flat_readonly(matrix, matrix.dtype)
    along = block_peaks(flat, 0, matrix.shape[1], block, element_limits(format.element, matrix.dtype))
    return over_blocks(np.maximum, along.reshape(len(matrix), -1), (height, 1))


def grid_of(
    matrix: NDArray[Any], format: ScaledFormat, known: Range | None = None, scale_type: Format = FP32, reach: Any = 1.0
) -> Grid:
    """Choose the scales and zero points of a format for a float32 or float64 matrix.

    A `known` range stands in for the matrix's own wherever a scale covers the whole tensor. Scales that a format leaves
    open are rounded to `scale_type`. `reach` is the share of each block's range that its scale should cover.
    """
    sides = block_sides(format, matrix.shape)
    is_fixed = known is not None and format.span == "tensor"
    source = np.array([known], matrix.dtype) if is_fixed else matrix
    if format.asymmetric:
        finite = np.where(np.isfinite(source), source, 0)
        low = over_blocks(np.minimum, finite, block_sides(format, source.shape)).clip(max=0) * reach
        high = over_blocks(np.maximum, finite, block_sides(format, source.shape)).clip(min=0) * reach
        top = format.element.largest
        scales = _stored((high / 2 - low / 2) / (top + 0.5), scale_type).astype(matrix.dtype)
        return Grid(format, sides, scales, np.rint((-top - 1 - low / scales).clip(-top - 1, top)))
    peaks = peaks_of(source, format)
    tensor_peak = max(map(abs, known)) if known else float(peaks.max())
    scales = format.rule.block_scales(peaks * reach, format.element, tensor_peak)
    if format.rule.has_free_scales:
        scales = _stored(scales, scale_type)
    return Grid(format, sides, scales, np.empty((0, 0), matrix.dtype))


def _stored(scales: NDArray[Any], scale_type: Format) -> NDArray[Any]:
    """The scales as they would be stored in `scale_type`, kept above zero and finite."""
    kept = scales.clip(max(scale_type.smallest, FP32.smallest_normal), scale_type.largest).astype(np.float32)
    return kept if scale_type is FP32 else round_to(kept, scale_type)


def nearest_grid(
    matrix: NDArray[Any], format: ScaledFormat, known: Range | None = None, scale_type: Format = FP32
) -> AnyGrid:
    """The grid that a matrix gets in any scaled format where there is no data. The arguments are `grid_of`'s."""
    return (
        ggml_grid_of(matrix, format) if isinstance(format, GgmlFormat) else grid_of(matrix, format, known, scale_type)
    )


def restored_grid(format: ScaledFormat, arrays: dict[str, NDArray[Any]]) -> tuple[AnyGrid, NDArray[Any]]:
    """A grid and the matrix on it, from the arrays that its `stored` gave."""
    if isinstance(format, GgmlFormat):
        return GgmlGrid.restored(format, arrays)
    steps = arrays["steps"].view(FORMATS["bf16"].dtype).astype(np.float32)
    grid = Grid(format, block_sides(format, steps.shape), arrays["scales"], arrays["zeros"])
    return grid, steps * grid.of_each(grid.scales, steps.shape)


def rounded_matrix(
    matrix: NDArray[Any], format: Target, known: Range | None = None, scale_type: Format = FP32
) -> NDArray[Any]:
    """Round a matrix to any format as a GPU's kernels do, where formats of 8 bits and fewer saturate."""
    if isinstance(format, Format):
        return round_to(matrix, format, saturate=format.bits <= 8)
    return nearest_grid(matrix, format, known, scale_type).rounded(matrix)
