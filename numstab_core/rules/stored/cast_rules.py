"""What does one format do to a stored tensor?"""

from typing import Any

import numpy as np

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.verdicts import CLEARED_DB
from numstab_core.results.vocabulary import Role, Severity
from numstab_core.rules.rule import FindingText, RuleTable
from numstab_core.rules.stored.stored_slices import FLATTENED_BASIS, flattened_text, is_flattened
from numstab_core.rules.stored.stored_tensor import Badness, StoredTensor

CAST: RuleTable[StoredTensor] = RuleTable()


def _wider_format(tensor: StoredTensor) -> str:
    """Name the cheapest format that holds its peak, with one bit of headroom above and six of normal range below."""

    def fits(name: str) -> bool:
        format = FORMATS[name]
        return bool(2**6 * format.smallest_normal < tensor.peak < format.largest / 2)

    if parse_target(tensor.format).bits <= 8 and fits("fp16"):
        return "fp16 or bf16"
    if tensor.format != "bf16" and fits("bf16"):
        return "bf16"
    return str(tensor.dtype)


@CAST.rule("overflow", Severity.UNSAFE, when=lambda tensor: tensor.overflow > 0, basis="The format's largest value.")
def overflow(tensor: StoredTensor) -> FindingText:
    format = parse_target(tensor.format)
    if tensor.max <= 0 and (tensor.role == Role.BUFFER or tensor.zeros):
        advice = "This looks like a mask's fill value. Build it from torch.finfo(dtype).min of the dtype in use."
    elif tensor.role == Role.OPTIMIZER:
        advice = "Leave optimizer state out of the cast, and keep it in fp32."
    elif format.bits == 8:
        advice = f"Scale this tensor into range before the cast, or keep it in {_wider_format(tensor)}."
    else:
        advice = f"Keep this tensor in {_wider_format(tensor)}, or scale it down and fold the factor into the next op."
    return FindingText(
        f"{tensor.name} has {counted(tensor.overflow, 'value')} beyond {format.name}'s largest, {format.largest:.6g}: "
        f"it reaches {tensor.peak:.6g}.",
        advice,
    )


def loses_range(
    excess_bits: Any, max_rel_error: Any, rms_error: Any, precision: Any, smallest: Any, limit: float
) -> Any:
    """Whether rounding costs more than `limit` bits in excess, and not by chance.

    A scalar, or one massive value among many, can round as well as the format allows, and still fall 1.24 bits short
    of the average. That is no underflow: below the normal range, no error exceeds half the smallest value.
    """
    by_chance = (max_rel_error <= 2.0**-precision) | (rms_error > 2 * smallest)
    return (excess_bits > limit) & ~np.asarray(by_chance)


def _is_lossy(tensor: StoredTensor) -> Any:
    """Whether the format costs it more than plain rounding would, without an overflow."""
    lossy = loses_range(
        excess_bits=tensor.excess_bits,
        max_rel_error=tensor.max_rel_error,
        rms_error=tensor.rms_error,
        precision=tensor.precision,
        smallest=tensor.smallest,
        limit=tensor.thresholds.max_excess_bits,
    )
    return lossy & (tensor.overflow == 0) & tensor.small_values_matter


EXCESS_BASIS = "max_excess_bits. Its default of 1 is twice the error that the format makes on a well-behaved tensor."
CLEARED_BASIS = (
    "Stored values can clear only a format that keeps them nearly exact. 35 dB parts int8 from fp8, in which "
    "every layer scores 31.5 dB, while the harm that they do to a model's output varies 18-fold."
)
DESTROYED_BASIS = "unsafe_sqnr_db. At its default, the error is a third of the values themselves."
NEEDS_A_RUN_ADVICE = "Only a run of the model can clear it, since one SQNR can mean very different harm to the output."


def _is_coarse(tensor: StoredTensor) -> Any:
    """Whether its SQNR is too low for stored values alone to show that the format is safe."""
    return (
        (tensor.sqnr_db < CLEARED_DB)
        & (tensor.overflow == 0)
        & (tensor.small_values_matter | (tensor.format_bits < 16))
    )


def _is_destroyed(tensor: StoredTensor) -> Any:
    """Whether its SQNR is so low that the format is unsafe, whatever a run would show."""
    return _is_coarse(tensor) & (tensor.sqnr_db < tensor.thresholds.unsafe_sqnr_db) & tensor.can_condemn


def _underflows(tensor: StoredTensor) -> Any:
    """Whether it loses bits because its values lie below the format's normal range."""
    return _is_lossy(tensor) & ~tensor.scaled


def _if_uncleared(tensor: StoredTensor) -> str:
    """Return the sentence that asks for a run of the model, if only that can settle it."""
    return f" {NEEDS_A_RUN_ADVICE}" if _is_coarse(tensor) and not _is_destroyed(tensor) else ""


@CAST.rule(
    "underflow", Severity.RISKY, when=lambda tensor: _underflows(tensor) & ~_is_destroyed(tensor), basis=EXCESS_BASIS
)
def underflow(tensor: StoredTensor) -> FindingText:
    format = FORMATS[tensor.format]
    if tensor.role == Role.OPTIMIZER:
        advice = "Keep optimizer state in fp32: a second moment that becomes zero makes the update explode."
    elif tensor.role == Role.GRADIENT and format.name == "fp16":
        advice = "Scale the loss up before the backward pass, or train in bf16."
    elif format.bits == 8:
        room = int(tensor.headroom_bits)
        advice = f"Cast with a scale: it has room to grow by 2^{room}. Or keep it in {_wider_format(tensor)}."
    else:
        advice = f"Keep this tensor in {_wider_format(tensor)}, or scale it up and fold the factor into the next op."
    flushed = f", and {tensor.flushed:.3g}% of them become zero" if tensor.underflow else ""
    return FindingText(
        f"{tensor.name} loses {tensor.excess_bits:.1f} bits more than plain rounding in {format.name} "
        f"({tensor.sqnr_db:.1f} dB, not {tensor.expected_db:.1f}): its values sink below the smallest normal, "
        f"{format.smallest_normal:.3g}{flushed}.",
        advice + _if_uncleared(tensor),
    )


total_underflow = CAST.rule(
    "underflow", Severity.UNSAFE, when=lambda tensor: _underflows(tensor) & _is_destroyed(tensor), basis=DESTROYED_BASIS
)(underflow.words)


@CAST.rule(
    "coarse", Severity.UNSAFE, when=lambda tensor: _is_destroyed(tensor) & ~_underflows(tensor), basis=DESTROYED_BASIS
)
def destroyed(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.name} has an SQNR of only {tensor.sqnr_db:.1f} dB in {tensor.format}: its error is "
        f"{10 ** (-tensor.sqnr_db / 20):.0%} of its own size.",
        "Use a format with more bits.",
    )


@CAST.rule(
    "coarse",
    Severity.RISKY,
    when=lambda tensor: _is_coarse(tensor) & ~_is_destroyed(tensor) & ~_is_lossy(tensor),
    basis=CLEARED_BASIS,
)
def coarse(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.name} has an SQNR of {tensor.sqnr_db:.1f} dB in {tensor.format}. Below {CLEARED_DB:g} dB, stored "
        "values alone cannot show that a format is safe.",
        NEEDS_A_RUN_ADVICE,
    )


def _is_flattened(tensor: StoredTensor) -> Any:
    """Whether its SQNR is high only because of a level that its values share."""
    varies = tensor.level_may_hide_error & (tensor.min < tensor.max)
    return varies & is_flattened(tensor.std, tensor.rms_error) & (tensor.sqnr_db >= CLEARED_DB) & tensor.can_condemn


@CAST.rule("flattened", Severity.RISKY, when=_is_flattened, basis=FLATTENED_BASIS)
def flattened(tensor: StoredTensor) -> FindingText:
    text = flattened_text(tensor.mean, tensor.rms_error, tensor.format)
    return text._replace(message=f"{tensor.name} {text.message}")


def _is_crowded_out(tensor: StoredTensor) -> Any:
    """Whether it loses bits because its largest values set a scale that is coarse for the rest."""
    return _is_lossy(tensor) & tensor.scaled & ~_is_destroyed(tensor)


@CAST.rule(
    "outliers", Severity.RISKY, when=lambda tensor: _is_crowded_out(tensor) & _is_coarse(tensor), basis=EXCESS_BASIS
)
def outliers(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.name} loses {tensor.excess_bits:.1f} bits more than a well-behaved tensor in {tensor.format} "
        f"({tensor.sqnr_db:.1f} dB, not {tensor.expected_db:.1f}): its largest values set a scale that is "
        "coarse for the rest.",
        "Use smaller blocks, or keep this tensor in a wider format." + _if_uncleared(tensor),
    )


mild_outliers = CAST.rule(
    "outliers",
    Severity.INFO,
    when=lambda tensor: _is_crowded_out(tensor) & ~_is_coarse(tensor),
    basis="More error never gets a better verdict, so a tensor that is nearly exact is safe however it got there.",
)(outliers.words)


def _is_erased(tensor: StoredTensor) -> Any:
    """Whether a scale that its outliers set turns most of its other values into zero."""
    is_ruined = (tensor.bulk_db < tensor.thresholds.unsafe_sqnr_db) & (tensor.flushed >= 50)
    return tensor.scaled & is_ruined & ~_is_destroyed(tensor) & (tensor.overflow == 0) & tensor.can_condemn


def _is_coarse_in_bulk(tensor: StoredTensor) -> Any:
    """Whether only its outliers lift its SQNR to where stored values could clear the format."""
    is_lifted = (tensor.bulk_db < CLEARED_DB) & ~_is_coarse(tensor)
    return tensor.scaled & is_lifted & ~_is_erased(tensor) & (tensor.overflow == 0)


_BULK_BASIS = "A few massive values can hold nearly all of a tensor's energy, and so its SQNR, whatever the rest lose."


@CAST.rule("outliers", Severity.RISKY, when=_is_coarse_in_bulk, basis=_BULK_BASIS)
def coarse_in_bulk(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.name} has an SQNR of {tensor.sqnr_db:.1f} dB in {tensor.format} only because of outliers of up to "
        f"{tensor.peak:.6g}. Its other values have about {max(tensor.bulk_db, 0):.0f} dB, and {tensor.flushed:.3g}% of "
        "them become zero.",
        "Use smaller blocks, or keep this tensor in a wider format.",
    )


erased = CAST.rule("outliers", Severity.UNSAFE, when=_is_erased, basis=_BULK_BASIS)(coarse_in_bulk.words)


HEADROOM_BASIS = "min_headroom_bits. At its default of 1, the sum of two such values overflows."


@CAST.rule(
    "headroom",
    Severity.RISKY,
    when=lambda tensor: (tensor.headroom_bits <= tensor.thresholds.min_headroom_bits) & (tensor.overflow == 0),
    basis=HEADROOM_BASIS,
)
def headroom(tensor: StoredTensor) -> FindingText:
    largest = parse_target(tensor.format).largest
    return FindingText(
        f"{tensor.name} reaches {tensor.peak:.6g}, or {tensor.peak / largest:.0%} of {tensor.format}'s largest, "
        f"{largest:.6g}.",
        "It fits, but one addition or more training could overflow. "
        f"Keep it in {_wider_format(tensor)}, or scale it down.",
    )


@CAST.rule(
    "mask",
    Severity.RISKY,
    when=lambda tensor: tensor.is_mask & ~tensor.has_infinity,
    basis="The format has no infinity.",
)
def lost_mask(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.name} is a mask with {counted(tensor.inf, 'infinite value')}, and {tensor.format} has no infinity.",
        "A cast gives NaN or a finite fill. Keep the mask in a wider format, or store it as booleans.",
    )


@CAST.rule(
    "underflow",
    Severity.INFO,
    when=lambda tensor: (tensor.flushed >= 1) & ~_is_lossy(tensor) & ~tensor.scaled & tensor.small_values_matter,
    basis="A few values near 0 vanish from any large tensor, so under 1% is no news.",
)
def flushing(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"{tensor.flushed:.3g}% of the nonzero values of {tensor.name} become zero in {tensor.format}, "
        f"though they carry little of its energy: its SQNR is {tensor.sqnr_db:.1f} dB.",
        "Usually harmless in a matmul. It matters if these values are divided by, or if their logarithm is taken.",
    )


@CAST.rule(
    "short_blocks",
    Severity.INFO,
    when=lambda tensor: tensor.width <= tensor.block / 2,
    basis="A row of half a block or less, such as a convolution's kernel, gets twice the usual scales or more.",
)
def short_blocks(tensor: StoredTensor) -> FindingText:
    return FindingText(
        f"The last axis of {tensor.name} is too short for the blocks of {tensor.format}, so it gets many more scales "
        "than usual: its error is smaller, and its size larger.",
        "Use a scale for each channel, or store it with a long axis last.",
    )


BADNESS: Badness = {
    lost_mask: lambda tensor: tensor.inf,
    **dict.fromkeys((overflow, headroom), lambda tensor: -tensor.headroom_bits),
    **dict.fromkeys((underflow, total_underflow, outliers, mild_outliers), lambda tensor: tensor.excess_bits),
    **dict.fromkeys((destroyed, coarse), lambda tensor: -tensor.sqnr_db),
    **dict.fromkeys((coarse_in_bulk, erased), lambda tensor: -tensor.bulk_db),
    flushing: lambda tensor: tensor.flushed,
}
