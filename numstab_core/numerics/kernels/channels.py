"""The largest finite magnitude in each row and column of a matrix, and the channel that stands out most."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.machine import kernel

_FEWEST_CHANNELS = 16  # fewer have no typical size to stand out from
_MOST_CHANNELS = 1 << 20  # bounds the memory; the largest vocabularies have a quarter of this


class Channels(NamedTuple):
    """Peaks being gathered, as bit patterns, which order like the magnitudes they stand for."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    start: int  # where in the matrix the values begin
    masks: NDArray[Any]  # all bits but the sign, and the bits of the largest finite value


@cache
def _masks(format: Format) -> NDArray[Any]:
    unsigned = f"u{format.bits // 8}"
    return np.array([(1 << format.bits - 1) - 1, np.array(format.largest, format.dtype).view(unsigned)], unsigned)


def channels_for(format: Format, matrix: tuple[int, int], start: int) -> Channels:
    """Zeroed peaks; none at all for a matrix whose shape is out of range."""
    rows, columns = matrix if min(matrix) >= _FEWEST_CHANNELS and max(matrix) <= _MOST_CHANNELS else (0, 0)
    masks = _masks(format)
    return Channels(np.zeros(rows, masks.dtype), np.zeros(columns, masks.dtype), start, masks)


@kernel
def raise_peaks(bits: NDArray[Any], offset: int, channels: Channels) -> None:
    """Take in the values that lie `offset` elements after the start."""
    rows, columns, narrow = channels.rows, channels.columns, bits.dtype.type
    if not columns.size:
        return
    without_sign, largest = channels.masks[0], channels.masks[1]
    row, column = divmod(channels.start + offset, columns.size)
    done = 0
    while done < bits.size:
        piece = bits[done : done + columns.size - column]
        above = columns[column:]
        peak = rows[row]
        for i in range(piece.size):
            magnitude = narrow(piece[i] & without_sign)
            magnitude = magnitude if magnitude <= largest else narrow(0)
            peak, above[i] = max(peak, magnitude), max(above[i], magnitude)
        rows[row] = peak
        row, column, done = row + 1, 0, done + piece.size


@dataclass(frozen=True)
class Outlier:
    ratio: float  # its peak over the median peak of the nonzero channels
    channel: str  # such as "row 12"


def find_outlier(rows: NDArray[Any], columns: NDArray[Any]) -> Outlier | None:
    found = []
    for axis, peaks in (("row", rows), ("column", columns)):
        if len(live := np.sort(peaks[peaks > 0])) >= _FEWEST_CHANNELS:
            median = float(live[len(live) // 2]) / 2 + float(live[(len(live) - 1) // 2]) / 2
            found.append(Outlier(float(live[-1]) / (median or float(live[0])), f"{axis} {peaks.argmax()}"))
    return max(found, key=lambda outlier: outlier.ratio, default=None)
