"""Measures a candidate tensor against its reference, as a row of a Run's table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.progress import silent
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import infinities_are_mask, may_have_fill, may_hold_mask, shared_fill
from numstab_core.numerics.measures import bit_measures, difference_measures, headroom_bits, value_measures
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.scaling import expected_db
from numstab_core.numerics.scaled.targets import Target
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import ValueStatistics
from numstab_core.results.verdicts import CLEARED_DB
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.rules.stored.stored_slices import Slice, rounding_may_ruin_a_slice, worst_slice
from numstab_core.tensors.comparing.matching import TensorPair
from numstab_core.tensors.naming import TensorLabel
from numstab_core.tensors.parallel.chunks import LOCAL_THREADS, ComputeOptions, reduce_chunks
from numstab_core.tensors.parallel.slice_sums import SliceSums, slice_sums

_AT_ONCE = 1 << 18  # values: their widened copies stay in the cache, and threads seldom wait for each other


@dataclass(frozen=True)
class ChunkComparison:
    """What comparing a range of a pair found. Those of a pair's chunks add up to that of the whole."""

    values: ValueStatistics  # of the candidate
    difference: Difference
    peak: float  # without a mask's fill
    # Elements of a mask's fill that are -inf in the candidate alone, -inf in the reference alone, or finite in both.
    fill_overflowed: int = 0
    fill_clamped: int = 0
    fill_finite: int = 0

    def __add__(self, other: "ChunkComparison") -> "ChunkComparison":
        return ChunkComparison(
            values=self.values + other.values,
            difference=self.difference + other.difference,
            peak=max(self.peak, other.peak),
            fill_overflowed=self.fill_overflowed + other.fill_overflowed,
            fill_clamped=self.fill_clamped + other.fill_clamped,
            fill_finite=self.fill_finite + other.fill_finite,
        )


def expected_rounding(pair: TensorPair, computed_in: Format | None) -> Format:
    """The rounding to expect between the two: the coarsest of their precisions, and the narrowest of their ranges."""
    formats = [pair.candidate.format, pair.reference.format]
    if computed_in:
        formats.append(computed_in)
    coarsest = min(formats, key=lambda format: format.precision)
    return replace(coarsest, min_exponent=max(format.min_exponent for format in formats))


def compare_chunk(computed_in: Format | None, pair: TensorPair, start: int, stop: int) -> ChunkComparison:
    """Compare the elements of a pair from `start` to `stop`, leaving out the fill of a mask that both share."""
    reference, candidate = pair.reference.read(start, stop), pair.candidate.read(start, stop)
    values = summarise(candidate).values
    format = expected_rounding(pair, computed_in)
    narrowest = format if format.largest <= pair.candidate.format.largest else pair.candidate.format
    total = Difference()
    for offset in range(0, stop - start, _AT_ONCE):
        part = widen(reference[offset : offset + _AT_ONCE])
        if may_have_fill(part, pair.reference.format):
            return _compare_masked(
                widen(reference), widen(candidate), values, format, (pair.reference.format, narrowest)
            )
        total += difference(part, candidate[offset : offset + _AT_ONCE], format)
    return ChunkComparison(values, total, peak=values.peak if values.finite else 0.0)


def _compare_masked(
    reference: NDArray[Any],
    candidate: NDArray[Any],
    values: ValueStatistics,
    format: Format,
    formats: tuple[Format, Format],
) -> ChunkComparison:
    fill = shared_fill(reference, candidate, formats)
    assert fill is not None
    peak = float(abs(candidate[~fill & np.isfinite(candidate)]).max(initial=0))
    reference_finite, candidate_finite = np.isfinite(reference[fill]), np.isfinite(candidate[fill])
    return ChunkComparison(
        values=values,
        difference=difference(reference, candidate, format, ~fill),
        peak=peak,
        fill_overflowed=int((reference_finite & ~candidate_finite).sum()),
        fill_clamped=int((candidate_finite & ~reference_finite).sum()),
        fill_finite=int((reference_finite & candidate_finite).sum()),
    )


def measured_pair(
    pair: TensorPair, comparison: ChunkComparison, computed_in: Format | None, label: TensorLabel
) -> MeasuredPair:
    """Turn the comparison of a whole pair into its row of the table.

    If a side is quantised, that sets how much error to expect, and steps of the format mean nothing.
    """
    rounding = expected_rounding(pair, computed_in)
    reference, shape = pair.reference.format, pair.reference.shape
    overflowed, clamped = comparison.fill_overflowed, comparison.fill_clamped
    if may_hold_mask(pair.name, label.role):
        clamped = 0
        # A run that adds scores to its own finfo.min takes some to -inf, and they still mask. A cast takes them all.
        if comparison.fill_finite:
            overflowed = 0
    fill_difference = Difference(overflow=overflowed, mismatched=overflowed + clamped)
    row = value_measures(comparison.values)
    row |= difference_measures(comparison.difference + fill_difference, reference, rounding)
    only_fill_is_infinite = 0 < comparison.fill_overflowed == row["inf"]
    is_mask = only_fill_is_infinite or infinities_are_mask(comparison.values, pair.name, label.role, label.op_type)

    format: Target = rounding
    for side in (pair.candidate, pair.reference):
        if side.quantised:
            quantised_db = expected_db(side.quantised.like, shape)
            if quantised_db < row["expected_db"]:
                format = side.quantised.like
                row |= bit_measures(row["sqnr_db"], reference, quantised_db) | {"max_ulp_error": math.nan}
    peak = comparison.peak if comparison.values.finite else math.nan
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
    return MeasuredPair(row, format, comparison.difference.noise.root_mean(max(comparison.values.finite, 1)))


def with_worst_slices(
    measured: Sequence[MeasuredPair], pairs: Mapping[str, TensorPair], compute: ComputeOptions = LOCAL_THREADS
) -> list[MeasuredPair]:
    """Give each pair its worst row or column. Only those in which one could be ruined are read again."""
    suspects = [pair.row for pair in measured if _may_have_a_ruined_slice(pair.row)]
    all_sums = reduce_chunks([pairs[row["name"]] for row in suspects], _sum_slices, silent, compute)
    worst = {
        row["name"]: worst_slice(sums.rows, sums.columns, row) for row, sums in zip(suspects, all_sums, strict=True)
    }
    return [replace(pair, worst_slice=worst.get(pair.row["name"], Slice())) for pair in measured]


def _may_have_a_ruined_slice(row: dict[str, Any]) -> bool:
    if min(matrix_shape(row["shape"])) == 1 or not CLEARED_DB <= row["sqnr_db"] < math.inf:
        return False
    is_only_rounded = row["max_ulp_error"] <= 1  # once or twice
    return not is_only_rounded or rounding_may_ruin_a_slice(row["shape"], row["underflow"], row["zeros"])


def _sum_slices(pair: TensorPair, start: int, stop: int) -> SliceSums:
    return slice_sums(pair.read, matrix_shape(pair.reference.shape), start, stop)
