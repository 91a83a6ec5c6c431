"""What a loss scale does to gradients, from their exponent histograms.

Overflow is exact, by each tensor's peak. For the SQNR, a bin adds uniform rounding noise, or all its energy if it is
flushed to zero. The tests hold that to within 0.6 dB of real casts.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.numerics.formats import Format

POWERS = np.arange(-24, 41)  # of two: the scales that are tried
COLUMNS = ["first_exponent", "exponents", "count", "mean", "std", "peak", "shape"]
_MEAN_SQUARE = 3 / math.log(4)  # of values that are log-uniform from 1 to 2


def try_loss_scales(gradients: Iterable[Mapping[Any, Any]], format: Format) -> pd.DataFrame:
    """Try each loss scale: the worst tensor's SQNR, and the shares of all values that become zero or overflow.

    Each gradient has the COLUMNS of a table. The result is empty if all are zero.
    """
    nonzero = [gradient for gradient in gradients if gradient["peak"] > 0]
    if not nonzero:
        return pd.DataFrame(columns=["scale", "sqnr_db", "underflow", "overflow"])
    first = min(gradient["first_exponent"] for gradient in nonzero)
    exponents = np.arange(first, max(gradient["first_exponent"] + len(gradient["exponents"]) for gradient in nonzero))
    counts = np.zeros((len(nonzero), len(exponents)))
    for row, gradient in zip(counts, nonzero, strict=True):
        row[gradient["first_exponent"] - first :][: len(gradient["exponents"])] = gradient["exponents"]

    scaled = exponents[:, None] + POWERS
    flushed = scaled < format.min_exponent - format.precision
    log_step = (format.min_exponent - scaled).clip(0, 64) - format.precision + 1  # over the bin's lower edge
    noise = np.where(flushed, _MEAN_SQUARE, 4.0**log_step / 12)  # of a value, over the square of that edge
    typical = np.array([math.hypot(gradient["mean"], gradient["std"]) for gradient in nonzero])
    weights = (
        counts
        * 4.0 ** (exponents - np.log2(typical)[:, None]).clip(max=64)
        / np.array([[gradient["count"]] for gradient in nonzero])
    )
    # A bias before a norm or a softmax has only rounding noise for a gradient, and losing that costs nothing.
    is_matrix = np.array([len(gradient["shape"]) > 1 for gradient in nonzero])
    worst = ((weights[is_matrix] if is_matrix.any() else weights) @ noise).max(0).clip(max=1)

    top = math.frexp(format.largest)[1]
    overflows = np.log2([[gradient["peak"]] for gradient in nonzero]) + POWERS >= math.log2(
        (format.largest + 2.0**top) / 2
    )
    overflow_counts = np.maximum(counts @ (scaled >= top), overflows).sum(0)
    return pd.DataFrame(
        {
            "scale": 2.0**POWERS,
            "sqnr_db": np.where(overflow_counts > 0, np.nan, -10 * np.log10(worst)),
            "underflow": counts.sum(0) @ flushed / counts.sum(),
            "overflow": overflow_counts / counts.sum(),
        }
    )
