"""Is any part of a model's output ruined? The limits for its slices, and the sizes that engine/slices goes by.

An example is held to the limits of the whole output, so that healthy data beside it cannot improve its verdict. The
error of a few values scatters more, and gets an allowance for that.
"""

import math
from collections.abc import Iterable

from numstab_core.results.outputs.slices import OutputSlice, SliceMeasure
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import sqnr_text

# With fewer values, a slice's spread can be small by chance, and its error can be one outlier's.
ENOUGH_VALUES = 16
# With this many slices of a kind, they are one quantity, as an embedding's columns are, and no separate fields.
MANY_SLICES = 32
# A column this many times smaller than the typical one has a unit of its own, even if it has only a few values.
OTHER_UNIT = 100.0
FEWEST_IN_A_COLUMN = 4  # two or three inputs may happen to be alike, so their differences are no signal yet
# Of an example's largest value: eight steps of fp32. A smaller error is one that the reference could have made too.
NEGLIGIBLE_ERROR = 2.0**-20
LARGEST_NEIGHBOUR = 1024.0  # a larger value excuses no more error in the others, which may be scores beside a price
# Of a slice's level. A smaller spread is fp32's own rounding, so the slice never varies.
NEGLIGIBLE_SPREAD = 2.0**-20
# A single value is lost if it is within the first of these many times its error from zero. Where values cross zero
# smoothly, that befalls a tenth of those within the second. Surely more than twice that is no chance.
LOST_WITHIN = 3.0
NEAR_ZERO_WITHIN = 30.0
MOST_LOST_BY_CHANCE = 0.2
SURE_STANDARD_ERRORS = 3.0
RUN_LENGTHS = (1, 4, 16, 64, 256)  # of positions
BOX_QUANTILE = 0.9  # of the boxes' errors. A detector's few slivers may move by their whole width, and do no harm.
NEAR_TIE = 0.1  # a logit this near to zero gives a probability within 2.5% of a half, so either decision will do

# Times the risky limit of the whole, for one value or one row of logits. Errors have a long tail: in fp16, one frame of
# a healthy speech model has forty times the limit. A short slice's mean is all that one outlier's, so the allowance
# falls with the slice's size.
ALLOWANCE_OF_ONE = 80.0
_LEAST_ALLOWANCE_INSIDE = 3.0  # or 5 dB. However long they are, the rows of a healthy example differ beyond chance.
_UNSAFE_ALLOWANCE_OF_FEW = 10.0  # so that a few values inside an example are unsafe once their error is their spread
# For what a VAE's encoder gives, or 5 dB. Any use adds far more noise to that. And SDXL's encoder magnifies fp16's
# rounding at a few positions, which can leave only 28 dB in latents that decode to the same picture at 60 dB.
SLACK_OF_LATENTS = 3.0
_MOST_CHANGED = 0.5  # of a run of integers. Near ties change one here and there, or swap two.


def allowance(part: OutputSlice) -> float:
    """How many times the whole output's risky limit the slice may reach."""
    if part.is_strict:
        return 1.0
    return part.slack * max(ALLOWANCE_OF_ONE / part.size, 1.0 if part.is_example else _LEAST_ALLOWANCE_INSIDE)


def unsafe_allowance(part: OutputSlice) -> float:
    """How many times the whole output's unsafe limit the slice may reach."""
    if part.is_example:
        return 1.0
    if part.measure is SliceMeasure.NOISE:
        return 1.0 if part.size >= ENOUGH_VALUES else _UNSAFE_ALLOWANCE_OF_FEW
    return allowance(part)


def _limits(part: OutputSlice, thresholds: Thresholds) -> tuple[float, float]:
    """The errors above which the slice is risky and unsafe."""
    if part.measure is SliceMeasure.CHANGED:
        return _MOST_CHANGED, _MOST_CHANGED * unsafe_allowance(part)
    if part.measure is SliceMeasure.KL:
        risky, unsafe = thresholds.risky_kl, thresholds.unsafe_kl
    else:
        risky, unsafe = 10 ** (-thresholds.risky_sqnr_db / 10), 10 ** (-thresholds.unsafe_sqnr_db / 10)
    unsafe *= unsafe_allowance(part)
    return min(risky * allowance(part), unsafe), unsafe


def slice_severity(part: OutputSlice, thresholds: Thresholds) -> Severity:
    risky, unsafe = _limits(part, thresholds)
    if part.error > unsafe:
        return Severity.UNSAFE
    return Severity.RISKY if part.error > risky else Severity.INFO


def share_of_limit(part: OutputSlice, thresholds: Thresholds) -> float:
    """The slice's error as a share of its risky limit."""
    risky, _ = _limits(part, thresholds)
    if not part.error:
        return 0.0
    return part.error / risky if risky else math.inf


def worst_slice(parts: Iterable[OutputSlice], thresholds: Thresholds) -> OutputSlice | None:
    """The slice with the worst verdict, and of those the one that is furthest past its limit."""
    return max(
        parts, key=lambda part: (slice_severity(part, thresholds).rank, share_of_limit(part, thresholds)), default=None
    )


def slice_text(part: OutputSlice) -> str:
    """The slice and its error, as in "column output[:, 3] has an SQNR of 4.2 dB about its level"."""
    if part.measure is SliceMeasure.KL:
        return f"{part.name} moves by a KL of {part.error:.2g}"
    if part.measure is SliceMeasure.CHANGED:
        return f"{part.name} has {part.error:.0%} of its integers changed"
    sqnr_db = -10 * math.log10(part.error) if part.error else math.inf
    return f"{part.name} has {sqnr_text(sqnr_db)}{f', {part.remark}' if part.remark else ' about its level'}"
