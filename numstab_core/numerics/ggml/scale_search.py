"""Searches for the scale and the offset with which a block of values has the least error."""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.ggml.levels import Levels, levels_of, nearest_level
from numstab_core.numerics.kernels.machine import flat_readonly, kernel
from numstab_core.numerics.scaled.targets import GgmlFormat

_LANES = 320  # blocks that are searched side by side, so that every loop over them vectorises
# How far past the last level a block's peak is put, in steps between levels. Past it, the peak is clipped.
_OVERSHOOTS = (0, -1, -0.65, -0.3, 0.25, 0.5, 0.8, 1.15)
_OVERSHOOTS_AT_THE_SHORT_END = (0, -0.5, 0.4, 0.8)  # of levels that reach further below zero than above
_OVERSHOOTS_AT_BOTH_ENDS = tuple(product((0, -0.35, 0.35, 0.75), repeat=2))  # where there is an offset


def best_scales(
    matrix: NDArray[np.float32], format: GgmlFormat, energies: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The scale and the offset of each block, before they are rounded. A column's error counts by its energy.

    Each try picks the levels for some scale, and then fits the scale and the offset to them by least squares.
    """
    assert isinstance(format.span, int)
    blocks, importance = (flat_readonly(array, np.float32).reshape(-1, format.span) for array in (matrix, energies))
    is_one_sided = format.asymmetric and format.superblock > format.span  # its offsets cannot differ in sign
    scales, offsets = _search(blocks, importance, _tries(format), levels_of(format), format.asymmetric, is_one_sided)
    return scales.reshape(len(matrix), -1), offsets.reshape(len(matrix), -1)


def _tries(format: GgmlFormat) -> NDArray[np.float32]:
    """For each try, the stretch and the shift that take a normalised block to the levels."""
    lowest, second, *_, last_but_one, highest = format.levels
    if format.asymmetric:
        tries = [(highest + below + above, (highest + above - below) / 2) for below, above in _OVERSHOOTS_AT_BOTH_ENDS]
    elif highest == -lowest:  # Q8_0's steps are so fine that clipping never pays
        tries = [(highest + overshoot, 0) for overshoot in _OVERSHOOTS if overshoot <= 0]
    else:
        tries = [(lowest - (second - lowest) * overshoot, 0) for overshoot in _OVERSHOOTS]
        tries += [(highest + (highest - last_but_one) * overshoot, 0) for overshoot in _OVERSHOOTS_AT_THE_SHORT_END]
    return np.array(tries, np.float32)


@kernel
def _search(
    blocks: NDArray[Any],
    importance: NDArray[Any],
    tries: NDArray[Any],
    levels: Levels,
    has_offset: bool,
    is_one_sided: bool,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`best_scales` for flat blocks. `importance` has a row for each block of one row of the matrix."""
    count, span = blocks.shape
    scales, offsets = np.zeros(count, np.float32), np.zeros(count, np.float32)
    values, weights = np.zeros((span, _LANES), np.float32), np.zeros((span, _LANES), np.float32)
    for start in range(0, count, _LANES):
        used = min(_LANES, count - start)
        for lane in range(used):
            place_in_row = (start + lane) % len(importance)
            for i in range(span):
                values[i, lane], weights[i, lane] = blocks[start + lane, i], importance[place_in_row, i]
        centres, extents = _normalise(values, has_offset, is_one_sided)
        slopes, intercepts = _best_lines(values, weights, tries, levels, has_offset)
        for lane in range(used):
            scales[start + lane] = slopes[lane] * extents[lane]
            offsets[start + lane] = centres[lane] + intercepts[lane] * extents[lane]
    return scales, offsets


@kernel
def _normalise(values: NDArray[Any], has_offset: bool, is_one_sided: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    """Turn each column into (value - centre) / extent, in place, and return the centres and the extents.

    Its peak then is 1 or, with an offset, its range is from -0.5 to 0.5.
    """
    zero = np.float32(0)
    low, high = values[0].copy(), values[0].copy()
    for row in values:
        for lane in range(_LANES):
            low[lane] = row[lane] if row[lane] < low[lane] else low[lane]
            high[lane] = row[lane] if row[lane] > high[lane] else high[lane]
    centres, extents = np.zeros(_LANES, np.float32), np.empty(_LANES, np.float32)
    for lane in range(_LANES):
        if has_offset:
            bottom = min(low[lane], zero) if is_one_sided else low[lane]
            centres[lane], extents[lane] = (high[lane] + bottom) * np.float32(0.5), high[lane] - bottom
        else:
            extents[lane] = high[lane] if high[lane] > -low[lane] else low[lane]
    for row in values:
        for lane in range(_LANES):
            row[lane] = (row[lane] - centres[lane]) / extents[lane] if extents[lane] else zero
    return centres, extents


@kernel
def _best_lines(
    values: NDArray[Any], weights: NDArray[Any], tries: NDArray[Any], levels: Levels, has_offset: bool
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each column, the line from levels to values that has the least weighted error, as slope and intercept."""
    zero, one = np.float32(0), np.float32(1)
    least = np.full(_LANES, np.inf, np.float32)
    slopes, intercepts = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
    # Weighted sums of w = 1, the level q, and the residual r = ratio - q.
    w = weights.sum(0)
    q, qq, r, rq, rr = np.empty(_LANES, np.float32), w.copy(), w.copy(), w.copy(), w.copy()
    for reach, middle in tries:
        for sums in (q, qq, r, rq, rr):
            sums[:] = 0
        for i in range(len(values)):
            for lane in range(_LANES):
                ratio = values[i, lane] * reach + middle
                level = nearest_level(ratio, levels)
                residual, weight = ratio - level, weights[i, lane]
                qq[lane] += weight * level * level
                rq[lane] += weight * residual * level
                rr[lane] += weight * residual * residual
                if has_offset:
                    q[lane] += weight * level
                    r[lane] += weight * residual
        for lane in range(_LANES):  # the residuals are about stretch * q + shift
            variance = qq[lane] - q[lane] * q[lane] / w[lane]
            covariance = rq[lane] - q[lane] * r[lane] / w[lane]
            stretch = covariance / variance if variance > np.float32(1e-4) * qq[lane] else zero
            shift = (r[lane] - stretch * q[lane]) / w[lane]
            error = (rr[lane] - stretch * rq[lane] - shift * r[lane]) / (reach * reach)
            is_better = error < least[lane]
            least[lane] = error if is_better else least[lane]
            slopes[lane] = (one + stretch) / reach if is_better else slopes[lane]
            intercepts[lane] = (shift - middle) / reach if is_better else intercepts[lane]
    return slopes, intercepts
