"""Measures a candidate tensor against its reference, as a row of a Run's table."""

import math
from dataclasses import dataclass, replace

import numpy as np

from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import (
    infinities_are_mask,
    shared_fill,
)
from numstab_core.numerics.measures import bit_measures, difference_measures, headroom_bits, value_measures
from numstab_core.numerics.scaled_formats import Target
from numstab_core.numerics.scaling import expected_db
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values
from numstab_core.results.vocabulary import Role
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.matching import Pair
from numstab_core.tensors.naming import Label


@dataclass(frozen=True)
class Compared:
    values: Values  # of the candidate
    difference: Difference
    peak: float  # without a mask's fill
    infinite_fill: int  # where the reference's finite fill is -inf in the candidate

    def __add__(self, other: "Compared") -> "Compared":
        peak, infinite_fill = max(self.peak, other.peak), self.infinite_fill + other.infinite_fill
        return Compared(self.values + other.values, self.difference + other.difference, peak, infinite_fill)


def yardstick(pair: Pair, computed_in: Format | None) -> Format:
    """The rounding to expect between the two: the coarsest of their precisions, and the narrowest of their ranges."""
    formats = [pair.candidate.format, pair.reference.format, *filter(None, [computed_in])]
    coarsest = min(formats, key=lambda format: format.precision)
    return replace(coarsest, min_exponent=max(format.min_exponent for format in formats))


def compare_chunk(computed_in: Format | None, pair: Pair, start: int, stop: int) -> Compared:
    reference, candidate = pair.read(start, stop)
    values, format = summarise(candidate).values, yardstick(pair, computed_in)
    narrowest = min(format, pair.candidate.format, key=lambda each: each.largest)
    if (fill := shared_fill(reference, candidate, (pair.reference.format, narrowest))) is None:
        return Compared(values, difference(reference, candidate, format), values.peak if values.finite else 0.0, 0)
    peak = float(abs(candidate[~fill & np.isfinite(candidate)]).max(initial=0))
    infinite_fill = int((fill & np.isinf(candidate) & np.isfinite(reference)).sum())
    return Compared(values, difference(reference, candidate, format, ~fill), peak, infinite_fill)


def measured_pair(pair: Pair, found: Compared, computed_in: Format | None, label: Label) -> MeasuredPair:
    """If a side is quantised, that sets how much error to expect, and steps of the format mean nothing."""
    format: Target = yardstick(pair, computed_in)
    reference, shape = pair.reference.format, pair.reference.shape
    # A run that adds scores to its own finfo.min reaches -inf, and that still masks. In a cast it is an overflow.
    excused = found.infinite_fill if label.role is Role.ACTIVATION else 0
    overflow = Difference(overflow=found.infinite_fill - excused, mismatched=found.infinite_fill - excused)
    row = value_measures(found.values)
    row |= difference_measures(found.difference + overflow, reference, yardstick(pair, computed_in))
    is_mask = 0 < excused == row["inf"] or infinities_are_mask(found.values, pair.name, label.role, label.op_type)
    for like in (side.quantised.like for side in (pair.candidate, pair.reference) if side.quantised):
        if (expected := expected_db(like, shape)) < row["expected_db"]:
            format = like
            row |= bit_measures(row["sqnr_db"], reference, expected) | {"max_ulp_error": math.nan}
    peak = found.peak if found.values.finite else math.nan
    row |= {
        **vars(label),
        "name": pair.name,
        "op": "compare",
        "format": format.name,
        "dtype": pair.candidate.stored_as,
        "reference": reference.name,
        "shape": shape,
        "headroom_bits": headroom_bits(peak, format),
        "peak": peak,
        "is_mask": is_mask and not row["mismatched"],
    }
    return MeasuredPair(row, format, found.difference.noise.root_mean(max(found.values.finite, 1)))
