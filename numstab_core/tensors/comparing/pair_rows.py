"""Measures a candidate tensor against its reference, as a row of a Run's table."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import MILDEST_FILL, shared_fill
from numstab_core.numerics.measures import bit_measures, difference_measures, headroom_bits, value_measures
from numstab_core.numerics.scaled_formats import Target
from numstab_core.numerics.scaling import expected_db
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values
from numstab_core.tensors.comparing.matching import Pair


@dataclass(frozen=True)
class Compared:
    values: Values  # of the candidate
    difference: Difference
    peak: float  # without a mask's fill

    def __add__(self, other: "Compared") -> "Compared":
        return Compared(self.values + other.values, self.difference + other.difference, max(self.peak, other.peak))


def yardstick(pair: Pair, computed_in: Format | None) -> Format:
    """The rounding to expect between the two: the coarsest of their precisions, and the narrowest of their ranges."""
    formats = [pair.candidate.format, pair.reference.format, *filter(None, [computed_in])]
    coarsest = min(formats, key=lambda format: format.precision)
    return replace(coarsest, min_exponent=max(format.min_exponent for format in formats))


def compare_chunk(computed_in: Format | None, pair: Pair, start: int, stop: int) -> Compared:
    reference, candidate = pair.read(start, stop)
    values, format = summarise(candidate).values, yardstick(pair, computed_in)
    # Each side may mask by its own finfo.min, with a score added to it.
    lowest, counts, peak = -min(format.largest, pair.candidate.format.largest) / 2, None, values.peak
    if values.min <= max(lowest, MILDEST_FILL):
        own_minimum = (reference <= -pair.reference.format.largest) & (candidate <= lowest)
        counts = ~(own_minimum | shared_fill(reference, candidate))
        peak = float(abs(candidate[counts & np.isfinite(candidate)]).max(initial=0))
    return Compared(values, difference(reference, candidate, format, counts), peak if values.finite else 0.0)


def pair_row(pair: Pair, found: Compared, computed_in: Format | None) -> dict[str, Any]:
    """If a side is quantised, that sets how much error to expect, and steps of the format mean nothing."""
    format: Target = yardstick(pair, computed_in)
    reference, shape = pair.reference.format, pair.reference.shape
    row = value_measures(found.values) | difference_measures(found.difference, reference, yardstick(pair, computed_in))
    for like in (side.quantised.like for side in (pair.candidate, pair.reference) if side.quantised):
        if (expected := expected_db(like, shape)) < row["expected_db"]:
            format = like
            row |= bit_measures(row["sqnr_db"], reference, expected) | {"max_ulp_error": math.nan}
    peak = found.peak if found.values.finite else math.nan
    return row | {
        "name": pair.name,
        "op": "compare",
        "format": format.name,
        "dtype": pair.candidate.stored_as,
        "reference": reference.name,
        "shape": shape,
        "headroom_bits": headroom_bits(peak, format),
        "peak": peak,
        "is_mask": bool(row["inf"]) and not row["mismatched"] and not found.values.positive_inf,
    }
