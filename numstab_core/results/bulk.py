"""The size of a tensor's ordinary values, which a few massive ones would hide from its mean and its peak."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

OUTLIER_SHARE = 1e-3  # of the nonzero values: the largest so many are not of the bulk
_BIN_ENERGY = 2.7  # of a value, over that of its bin's lower edge. Values that fill a bin evenly have 2.33.


def bulk_rms(table: pd.DataFrame) -> NDArray[np.float64]:
    """Estimate each row's root mean square without its outliers, from its histogram of exponents.

    It is at most the true root mean square, which it equals for a tensor whose values are spread in the usual ways.
    """
    histograms: Any = pa.array(table["exponents"])
    if isinstance(histograms, pa.ChunkedArray):
        histograms = histograms.combine_chunks()
    counts = histograms.flatten().to_numpy()
    lengths = histograms.value_lengths().to_numpy()
    row = np.repeat(np.arange(len(table)), lengths)
    last_bin = np.cumsum(lengths)[row] - 1
    exponents = table["first_exponent"].to_numpy()[row] + lengths[row] - 1 - (last_bin - np.arange(len(counts)))

    running_total = np.cumsum(counts)
    in_this_bin_or_above = running_total[last_bin] - running_total + counts
    outliers = np.ceil(OUTLIER_SHARE * np.bincount(row, counts, len(table)))
    is_bulk = in_this_bin_or_above > outliers[row]
    with np.errstate(over="ignore", invalid="ignore"):
        energy = np.bincount(row[is_bulk], counts[is_bulk] * _BIN_ENERGY * 4.0 ** exponents[is_bulk], len(table))
        estimate = np.sqrt(energy / table["count"].to_numpy())
    true_rms = np.hypot(table["mean"].to_numpy(), table["std"].to_numpy())
    return np.where(estimate > 0, np.minimum(estimate, true_rms), true_rms)
