"""Passes the check of range without a trace, where a trace would have nothing to weigh.

A trace tells an overflow that does harm from one that does none, such as a mask's. Most runs have neither.
"""

from numstab_core.engine.evaluate import Evaluation
from numstab_core.engine.executable import HoldsTensors, Traceable
from numstab_core.engine.judging.growth import growing_in, has_less_range
from numstab_core.numerics.formats import FP32
from numstab_core.results.checks import Check
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules import checks

_SPARE_BITS = 0.1  # a trace goes by each op's unrounded result, which may be a little higher


def range_without_a_trace(evaluation: Evaluation, model: Traceable | None, thresholds: Thresholds) -> Check | None:
    """The passed check, or None if only a trace can settle it. `model` is the candidate at full precision."""
    candidate = evaluation.candidate
    format = candidate.precision.narrow
    peaks = evaluation.highest_peaks()
    if format is FP32 and not peaks:
        return checks.RANGE_OF_FP32
    if not (isinstance(model, HoldsTensors) and all(result.is_finite_throughout for result in evaluation.results)):
        return None
    peak = max(peaks.values(), default=0.0)
    is_near_the_limit = peak * 2 ** (max(thresholds.min_headroom_bits, 0) + _SPARE_BITS) >= format.largest
    if is_near_the_limit or model.infinite_tensors(candidate.precision):
        return None
    if has_less_range(format) and growing_in(evaluation, peaks):
        return None
    return checks.range_check([], peak, format)
