"""A whole matrix in one of llama.cpp's formats: the values that each of its blocks can hold, and rounding onto them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.ggml.levels import levels_of, nearest_in_blocks, values_in_blocks
from numstab_core.numerics.ggml.scale_search import best_scales
from numstab_core.numerics.kernels.machine import flat_readonly
from numstab_core.numerics.scaled.targets import GgmlFormat


class TwoLevels(NamedTuple):
    """Scales or offsets as they are stored. Each has a row for each row of the matrix."""

    units: NDArray[np.float16]  # one for each superblock
    multiples: NDArray[np.int8]  # of that unit, one for each block

    def values(self) -> NDArray[np.float32]:
        by_superblock = self.multiples.reshape(*self.units.shape, -1) * self.units.astype(np.float32)[..., None]
        return by_superblock.reshape(self.multiples.shape)


@dataclass(frozen=True)
class GgmlGrid:
    """The values that a matrix can take in one of llama.cpp's formats: in each block, level * scale + offset.

    It is to those formats what scaled/grid.py's Grid is to the others. `ggml_grid_of` fits one to a matrix.
    """

    format: GgmlFormat
    stored_scales: TwoLevels
    stored_offsets: TwoLevels  # zeros in a format that has none

    @cached_property
    def scales(self) -> NDArray[np.float32]:
        return self.stored_scales.values()

    @cached_property
    def offsets(self) -> NDArray[np.float32]:
        return self.stored_offsets.values()

    def rounded(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Round a matrix to the nearest values of the grid. NaN and infinities stay as they are."""
        rounded = self.values_of(self.steps_of(matrix))[:, : matrix.shape[1]].astype(matrix.dtype, copy=False)
        is_finite = np.isfinite(matrix)
        return np.ascontiguousarray(rounded) if is_finite.all() else np.where(is_finite, rounded, matrix)

    def steps_of(self, matrix: NDArray[Any]) -> NDArray[np.int8]:
        """The level that is nearest to each value."""
        blocks = flat_readonly(_in_whole_blocks(matrix, self.format), np.float32).reshape(self.scales.size, -1)
        levels = nearest_in_blocks(blocks, self.scales.ravel(), self.offsets.ravel(), levels_of(self.format))
        return levels.reshape(len(matrix), -1)

    def values_of(self, steps: NDArray[np.int8]) -> NDArray[np.float32]:
        """What these levels stand for."""
        blocks = flat_readonly(steps, np.int8).reshape(self.scales.size, -1)
        return values_in_blocks(blocks, self.scales.ravel(), self.offsets.ravel()).reshape(steps.shape)

    def stored(self, rounded: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The grid and a matrix that is on it, as arrays that `restored` takes."""
        scales, offsets = self.stored_scales, self.stored_offsets
        return {
            "steps": self.steps_of(rounded),
            "scale_units": scales.units,
            "scale_multiples": scales.multiples,
            "offset_units": offsets.units,
            "offset_multiples": offsets.multiples,
        }

    @staticmethod
    def restored(format: GgmlFormat, arrays: dict[str, NDArray[Any]]) -> tuple["GgmlGrid", NDArray[np.float32]]:
        scales = TwoLevels(arrays["scale_units"], arrays["scale_multiples"])
        grid = GgmlGrid(format, scales, TwoLevels(arrays["offset_units"], arrays["offset_multiples"]))
        return grid, grid.values_of(arrays["steps"])


def ggml_grid_of(matrix: NDArray[Any], format: GgmlFormat, energies: NDArray[np.float32] | None = None) -> GgmlGrid:
    """Choose the scales and offsets for a matrix. A column's error counts by its energy, if those are given.

    The grid has the format that llama.cpp would give rows of this length.
    """
    format = format.for_row(matrix.shape[1])
    values = _in_whole_blocks(matrix, format)
    importance = np.zeros(values.shape[1], np.float32)
    importance[: matrix.shape[1]] = 1 if energies is None else energies
    scales, offsets = best_scales(values, format, importance)
    if format.superblock != format.span:
        offsets = offsets.clip(max=0)
    return GgmlGrid(format, _in_two_levels(scales, format), _in_two_levels(offsets, format))


def _in_whole_blocks(matrix: NDArray[Any], format: GgmlFormat) -> NDArray[np.float32]:
    """The matrix in float32, within the format's range, and with zeros for what is not finite or fills a last block."""
    if not -format.largest <= matrix.min() <= matrix.max() <= format.largest:
        matrix = np.nan_to_num(matrix, nan=0, posinf=0, neginf=0).clip(-format.largest, format.largest)
    padding = -matrix.shape[1] % format.superblock
    return np.asarray(np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix, np.float32)


def _in_two_levels(by_block: NDArray[np.float32], format: GgmlFormat) -> TwoLevels:
    """Round scales or offsets as they are stored. The largest in each superblock gets the largest multiple."""
    assert isinstance(format.span, int)
    grouped = by_block.reshape(len(by_block), -1, format.superblock // format.span)
    by_place = np.ascontiguousarray(np.moveaxis(grouped, -1, 0))  # NumPy is slow to reduce a short last axis
    low, high = by_place.min(0), by_place.max(0)
    largest = format.rule.largest_scale
    exact_units = np.where(high > -low, high, low) / max(format.multiples, key=abs)
    units = exact_units.clip(-largest, largest).astype(np.float16)
    divisors = np.where(units == 0, np.inf, units).astype(np.float32)
    multiples = np.rint(grouped / divisors[..., None]).clip(*format.multiples).astype(np.int8)
    return TwoLevels(units, multiples.reshape(by_block.shape))
