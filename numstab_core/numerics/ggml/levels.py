"""Rounds to the levels of one of llama.cpp's formats, in compiled code."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.kernels.machine import RUN, fill_run, kernel
from numstab_core.numerics.scaled.targets import IQ4_LEVELS, GgmlFormat

Levels = tuple[Any, Any, bool]  # the lowest and the highest as float32, and whether they are IQ4's uneven ones

_AT_ONCE = 2048  # values, whose scales then stay in the first-level cache
_IQ4_MIDPOINTS = (np.array(IQ4_LEVELS[1:], np.float32) + np.array(IQ4_LEVELS[:-1], np.float32)) / 2
_IQ4_ABOVE = np.array(IQ4_LEVELS[1:], np.float32)  # the level above each midpoint


def levels_of(format: GgmlFormat) -> Levels:
    """A format's levels, as the kernels take them."""
    return np.float32(format.levels[0]), np.float32(format.levels[-1]), format.levels == IQ4_LEVELS


@kernel
def nearest_level(ratio: Any, levels: Levels) -> Any:
    """The level that is nearest to a float32. NaN gets the lowest."""
    lowest, highest, are_uneven = levels
    if are_uneven:
        level = lowest
        for step in range(15):  # comparisons vectorise, where a lookup would not
            level = _IQ4_ABOVE[step] if ratio > _IQ4_MIDPOINTS[step] else level
        return level
    level = np.rint(ratio)
    level = level if level > lowest else lowest
    return level if level < highest else highest


@kernel
def nearest_in_blocks(
    values: NDArray[Any], scales: NDArray[Any], offsets: NDArray[Any], levels: Levels
) -> NDArray[np.int8]:
    """The nearest level for each of `values`, which has a row for each block."""
    span = values.shape[1]
    flat, out = values.reshape(-1), np.empty(values.size, np.int8)
    scale, offset = np.empty(_AT_ONCE, np.float32), np.empty(_AT_ONCE, np.float32)
    for start in range(0, values.size, _AT_ONCE):
        source, target = flat[start : start + _AT_ONCE], out[start : start + _AT_ONCE]
        for run in range(0, source.size, RUN):
            fill_run(scale, run, scales[(start + run) // span])
            fill_run(offset, run, offsets[(start + run) // span])
        for i in range(source.size):
            target[i] = np.int8(nearest_level((source[i] - offset[i]) / scale[i], levels))
    return out


@kernel
def values_in_blocks(levels: NDArray[np.int8], scales: NDArray[Any], offsets: NDArray[Any]) -> NDArray[np.float32]:
    """What the levels stand for, as llama.cpp computes it. They have a row for each block."""
    out = np.empty(levels.shape, np.float32)
    for block in range(len(levels)):
        scale, offset = scales[block], offsets[block]
        for i in range(levels.shape[1]):
            out[block, i] = np.float32(levels[block, i]) * scale + offset
    return out
