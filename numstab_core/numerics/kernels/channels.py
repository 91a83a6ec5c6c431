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


def find_outliers(rows: NDArray[Any], columns: NDArray[Any]) -> tuple[NDArray[np.float64], list[str]]:
    """From the peaks of several matrices, a row for each: the channel that stands out most, such as "row 12".

    With it comes its peak over the median peak of the nonzero channels. That is NaN where too few are nonzero.
    """
    if not rows.size:
        return np.full(len(rows), np.nan), [""] * len(rows)
    by_row, by_column = _peak_over_median(rows), _peak_over_median(columns)
    ratios = np.fmax(by_row, by_column)
    places = zip((ratios == by_row).tolist(), rows.argmax(1).tolist(), columns.argmax(1).tolist(), strict=True)
    names = [f"row {row}" if is_row else f"column {column}" for is_row, row, column in places]
    return ratios, [
        name if is_known else "" for name, is_known in zip(names, (~np.isnan(ratios)).tolist(), strict=True)
    ]


def _peak_over_median(peaks: NDArray[Any]) -> NDArray[np.float64]:
    falling, live = np.sort(peaks)[:, ::-1].astype(np.float64), np.count_nonzero(peaks, 1)
    below, above = (falling[np.arange(len(peaks)), middle] for middle in (live // 2, (live - 1) // 2))
    median = below / 2 + above / 2
    with np.errstate(all="ignore"):
        return np.where(live >= _FEWEST_CHANNELS, falling[:, 0] / np.where(median > 0, median, below), np.nan)
