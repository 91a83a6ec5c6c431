"""The largest finite magnitude in each row and column of a matrix, and the channel that stands out most."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import Format
from numstab_core.numerics.machine import kernel

FEWEST_CHANNELS = 16  # fewer have no typical size to stand out from
MOST_CHANNELS = 1 << 20  # bounds the memory; the largest vocabularies have a quarter of this


@dataclass(frozen=True)
class Outlier:
    ratio: float  # its peak over the median peak of the nonzero channels
    axis: str  # "row" or "column"
    index: int


@dataclass(frozen=True)
class ChannelPeaks:
    """Peaks are kept as bit patterns, which order like the magnitudes they stand for."""

    rows: NDArray[Any]
    columns: NDArray[Any]

    def __add__(self, other: "ChannelPeaks") -> "ChannelPeaks":
        return ChannelPeaks(np.maximum(self.rows, other.rows), np.maximum(self.columns, other.columns))

    def outlier(self, format: Format) -> Outlier | None:
        found = []
        for axis, bits in (("row", self.rows), ("column", self.columns)):
            peaks = bits.view(format.dtype).astype(np.float64)
            if np.count_nonzero(peaks) >= FEWEST_CHANNELS:
                found.append(
                    Outlier(float(peaks.max()) / float(np.median(peaks[peaks > 0])), axis, int(peaks.argmax()))
                )
        return max(found, key=lambda outlier: outlier.ratio, default=None)


@kernel
def _raise_peaks(
    bits: NDArray[Any], start: int, masks: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]
) -> None:
    narrow = bits.dtype.type
    without_sign, largest = masks[0], masks[1]
    row, column = divmod(start, columns.size)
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


def channel_peaks(values: NDArray[Any], format: Format, start: int, matrix: tuple[int, int]) -> ChannelPeaks:
    """Peaks of the flat `values` that begin at element `start` of the matrix. Empty if its shape is out of range."""
    unsigned = f"u{values.itemsize}"
    if min(matrix) < FEWEST_CHANNELS or max(matrix) > MOST_CHANNELS:
        return ChannelPeaks(np.zeros(0, unsigned), np.zeros(0, unsigned))
    largest = np.array(format.largest, values.dtype).view(unsigned)
    masks = np.array([(1 << format.bits - 1) - 1, largest], unsigned)
    peaks = ChannelPeaks(np.zeros(matrix[0], unsigned), np.zeros(matrix[1], unsigned))
    _raise_peaks(values.view(unsigned), start, masks, peaks.rows, peaks.columns)
    return peaks
