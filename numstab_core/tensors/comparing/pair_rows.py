"""Measures a candidate tensor against its reference, as a row of a Run's table."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import infinities_are_mask, may_have_fill, may_hold_mask, shared_fill
from numstab_core.numerics.measures import bit_measures, difference_measures, headroom_bits, value_measures
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.scaling import expected_db
from numstab_core.numerics.scaled.targets import Target
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.matching import Pair
from numstab_core.tensors.naming import Label

_AT_ONCE = 1 << 18  # values: their widened copies stay in the cache, and threads seldom wait for each other


@dataclass(frozen=True)
class Compared:
    values: Values  # of the candidate
    difference: Difference
    peak: float  # without a mask's fill
    # Of the fill, what is -inf on one side only: in the candidate, in the reference; and what is finite on both.
    fill_counts: tuple[int, ...] = (0, 0, 0)

    def __add__(self, other: "Compared") -> "Compared":
        counts = tuple(map(operator.add, self.fill_counts, other.fill_counts))
        return Compared(
            self.values + other.values, self.difference + other.difference, max(self.peak, other.peak), counts
        )


def yardstick(pair: Pair, computed_in: Format | None) -> Format:
    """The rounding to expect between the two: the coarsest of their precisions, and the narrowest of their ranges."""
    formats = [pair.candidate.format, pair.reference.format, *filter(None, [computed_in])]
    coarsest = min(formats, key=lambda format: format.precision)
    return replace(coarsest, min_exponent=max(format.min_exponent for format in formats))


def compare_chunk(computed_in: Format | None, pair: Pair, start: int, stop: int) -> Compared:
    reference, candidate = pair.reference.read(start, stop), pair.candidate.read(start, stop)
    values, format = summarise(candidate).values, yardstick(pair, computed_in)
    narrowest = min(format, pair.candidate.format, key=lambda each: each.largest)
    formats, found = (pair.reference.format, narrowest), Difference()
    for at in range(0, stop - start, _AT_ONCE):
        part = widen(reference[at : at + _AT_ONCE])
        if may_have_fill(part, formats[0]):
            return _compare_masked(widen(reference), widen(candidate), values, format, formats)
        found += difference(part, candidate[at : at + _AT_ONCE], format)
    return Compared(values, found, values.peak if values.finite else 0.0)


def _compare_masked(
    reference: NDArray[Any], candidate: NDArray[Any], values: Values, format: Format, formats: tuple[Format, Format]
) -> Compared:
    fill = shared_fill(reference, candidate, formats)
    assert fill is not None
    peak = float(abs(candidate[~fill & np.isfinite(candidate)]).max(initial=0))
    x, y = np.isfinite(reference[fill]), np.isfinite(candidate[fill])
    counts = tuple(int(where.sum()) for where in (x & ~y, y & ~x, x & y))
    return Compared(values, difference(reference, candidate, format, ~fill), peak, counts)


def measured_pair(pair: Pair, found: Compared, computed_in: Format | None, label: Label) -> MeasuredPair:
    """If a side is quantised, that sets how much error to expect, and steps of the format mean nothing."""
    format: Target = yardstick(pair, computed_in)
    reference, shape = pair.reference.format, pair.reference.shape
    overflowed, clamped, finite = found.fill_counts
    if may_hold_mask(pair.name, label.role):
        # A run that adds scores to its own finfo.min takes some to -inf, and they still mask. A cast takes them all.
        overflowed, clamped = overflowed * (not finite), 0
    overflow = Difference(overflow=overflowed, mismatched=overflowed + clamped)
    row = value_measures(found.values)
    row |= difference_measures(found.difference + overflow, reference, yardstick(pair, computed_in))
    is_mask = 0 < found.fill_counts[0] == row["inf"] or infinities_are_mask(
        found.values, pair.name, label.role, label.op_type
    )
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
