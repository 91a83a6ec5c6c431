"""The largest finite magnitude in each row and column of a matrix, and the channel that stands out most."""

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
    """Start the peaks of a matrix at zero. A matrix with too few or too many channels gets none."""
    rows, columns = matrix if min(matrix) >= _FEWEST_CHANNELS and max(matrix) <= _MOST_CHANNELS else (0, 0)
    masks = _masks(format)
    return Channels(np.zeros(rows, masks.dtype), np.zeros(columns, masks.dtype), start, masks)


@kernel
def raise_peaks(bits: NDArray[Any], offset: int, channels: Channels) -> None:
    """Update the peaks of rows and columns with the values that lie `offset` elements after the start."""
    rows, columns, narrow = channels.rows, channels.columns, bits.dtype.type
    if not columns.size:
        return
    without_sign, largest = channels.masks[0], channels.masks[1]
    row, column = divmod(channels.start + offset, columns.size)
    done = 0
    while done < bits.size:
        piece = bits[done : done + columns.size - column]
        column_peaks = columns[column:]
        row_peak = rows[row]
        for i in range(piece.size):
            magnitude = narrow(piece[i] & without_sign)
            magnitude = magnitude if magnitude <= largest else narrow(0)
            row_peak, column_peaks[i] = max(row_peak, magnitude), max(column_peaks[i], magnitude)
        rows[row] = row_peak
        row, column, done = row + 1, 0, done + piece.size


def find_outliers(rows: NDArray[Any], columns: NDArray[Any]) -> tuple[NDArray[np.float64], list[str]]:
    """Find the channel that stands out most in each of several matrices, from their peaks, a row for each.

    Returns each one's peak over the median peak of the nonzero channels, and its name, such as "row 12". Where too few
    channels are nonzero, those are NaN and empty.
    """
    if not rows.size:
        return np.full(len(rows), np.nan), [""] * len(rows)
    by_row, by_column = _peak_over_median(rows), _peak_over_median(columns)
    ratios = np.fmax(by_row, by_column)
    highest = zip((ratios == by_row).tolist(), rows.argmax(1).tolist(), columns.argmax(1).tolist(), strict=True)
    names = [f"row {row}" if is_row else f"column {column}" for is_row, row, column in highest]
    for index in np.flatnonzero(np.isnan(ratios)).tolist():
        names[index] = ""
    return ratios, names


def _peak_over_median(peaks: NDArray[Any]) -> NDArray[np.float64]:
    descending = np.sort(peaks)[:, ::-1].astype(np.float64)
    nonzero = np.count_nonzero(peaks, 1)
    below, above = (descending[np.arange(len(peaks)), middle] for middle in (nonzero // 2, (nonzero - 1) // 2))
    median = below / 2 + above / 2
    with np.errstate(all="ignore"):
        return np.where(nonzero >= _FEWEST_CHANNELS, descending[:, 0] / np.where(median > 0, median, below), np.nan)
