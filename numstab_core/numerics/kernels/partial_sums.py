"""Looks through the partial sums of a matrix product, in one pass, for one that a narrow type would spoil."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.kernels.machine import kernel


@kernel
def has_harmful_partial_sum(
    parts: tuple[NDArray[Any], ...], results: NDArray[Any], largest: float, most_times_a_result: int
) -> bool:
    """Whether in some column a part or a running total is above `largest`, or far above that column's results.

    Columns whose results are themselves above `largest` or NaN do not count.
    """
    rows, columns = results.shape
    result_peaks, sum_peaks = np.zeros(columns, np.float32), np.zeros(columns, np.float32)
    totals = np.empty(columns, np.float32)
    for row in range(rows):
        totals[:] = 0
        for part in parts:
            for i in range(columns):
                totals[i] += part[row, i]
                sum_peaks[i] = max(sum_peaks[i], abs(totals[i]), abs(part[row, i]))
        for i in range(columns):
            result_peaks[i] = np.maximum(result_peaks[i], abs(results[row, i]))
    typical = np.nanmean(result_peaks)  # in a few rows, some column's results are near zero by chance
    limits = np.minimum(most_times_a_result * np.maximum(result_peaks, typical), largest)
    return bool(((sum_peaks > limits) & (result_peaks <= largest)).any())
