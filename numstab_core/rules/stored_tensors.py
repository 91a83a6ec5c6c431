"""Does a stored tensor fit a format? The rules for a scan, a recording and a tensor's history."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Role, Severity
from numstab_core.rules.rule import Location, Rule, RuleTable, Words


def takes_narrow(axes: Any, role: Any) -> Any:
    """Whether a tensor, or each of many, goes below 16 bits unasked. No kernel takes biases, norms or buffers so."""
    return (axes > 1) & (role != Role.BUFFER) & (role != Role.OPTIMIZER)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a format, under the names of the table's columns.

    A rule's condition gets all rows at once, with an array in each field, and its words get one row.
    """

    thresholds: Thresholds
    location: Location
    role: Any
    dtype: Any
    format: Any
    count: Any
    nan: Any
    inf: Any
    zeros: Any
    is_mask: Any
    max: Any
    peak: Any
    mean: Any
    std: Any
    overflow: Any
    underflow: Any
    sqnr_db: Any
    expected_db: Any
    max_rel_error: Any
    excess_bits: Any
    headroom_bits: Any
    outlier_ratio: Any
    outlier_channel: Any
    exempt: Any  # no tool would put it in this format, so what the format does to it is not judged
    can_condemn: Any  # not in a recording, whose run has a loss to go by
    flushed: Any  # percent of the nonzero values
    small_values_matter: Any  # not where they are noise, or gradients that a loss scale lifts
    width: Any  # of its last axis; infinite for a vector, and unless its format has blocks
    # Of its format.
    scaled: Any
    format_bits: Any
    block: Any  # 0 if it has none
    precision: Any
    smallest: Any  # infinite if it is scaled
    has_infinity: Any

    @property
    def name(self) -> str:
        return self.location.name


VALUES: RuleTable[StoredTensor] = RuleTable()  # faults that hold in every format
CAST: RuleTable[StoredTensor] = RuleTable()  # what one format does
REMARKS: RuleTable[StoredTensor] = RuleTable()  # about the values, in every format

_COMPUTED = (Role.ACTIVATION, Role.GRADIENT)


@VALUES.rule(
    "nan", Severity.UNSAFE, when=lambda t: t.nan > 0, basis="One NaN spreads through every sum that it enters."
)
def nan(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} holds {tensor.nan:,} NaN among {counted(tensor.count, 'value')}.",
        "No format can repair this. "
        + (
            "Look at the op that made it, and at any infinity before that."
            if tensor.role in _COMPUTED
            else "Go back to a checkpoint from before the NaN appeared."
        ),
    )


@VALUES.rule(
    "inf",
    Severity.UNSAFE,
    when=lambda t: (t.inf > 0) & ~t.is_mask,
    basis="An infinity times 0 is NaN. numerics/masks.py says which infinities are there on purpose.",
)
def inf(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} holds {counted(tensor.inf, 'infinite value')} among {tensor.count:,}, and is not a mask.",
        "If the op that made it overflowed, run that in a wider format, or scale its input down."
        if tensor.role in _COMPUTED
        else "Unless it is a placeholder, it overflowed before it was saved: go back to an earlier or a wider copy.",
    )


def _wider(tensor: StoredTensor) -> str:
    """The cheapest format that holds its peak with a bit of headroom above, and six bits of normal range below."""
    fp16, bf16 = FORMATS["fp16"], FORMATS["bf16"]
    in_fp16, in_bf16 = (2**6 * f.smallest_normal < tensor.peak < f.largest / 2 for f in (fp16, bf16))
    if parse_target(tensor.format).bits <= 8 and in_fp16:
        return "fp16 or bf16"
    return "bf16" if tensor.format != "bf16" and in_bf16 else str(tensor.dtype)


@CAST.rule("overflow", Severity.UNSAFE, when=lambda t: t.overflow > 0, basis="The format's largest value.")
def overflow(tensor: StoredTensor) -> Words:
    format = parse_target(tensor.format)
    if tensor.max <= 0 and (tensor.role == Role.BUFFER or tensor.zeros):
        advice = "This looks like a mask's fill value. Build it from torch.finfo(dtype).min of the dtype in use."
    elif tensor.role == Role.OPTIMIZER:
        advice = "Leave optimizer state out of the cast, and keep it in fp32."
    elif format.bits == 8:
        advice = f"Scale this tensor into range before the cast, or keep it in {_wider(tensor)}."
    else:
        advice = f"Keep this tensor in {_wider(tensor)}, or scale it down and fold the factor into the next op."
    return Words(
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


def _is_lossy(t: StoredTensor) -> Any:
    rms_error = np.hypot(t.mean, t.std) * 10 ** (-t.sqnr_db / 20)
    limit = t.thresholds.max_excess_bits
    lossy = loses_range(t.excess_bits, t.max_rel_error, rms_error, t.precision, t.smallest, limit)
    return lossy & (t.overflow == 0) & t.small_values_matter


EXCESS_BASIS = "max_excess_bits. Its default of 1 is twice the error that the format makes on a well-behaved tensor."
CLEARED_DB = 35.0
CLEARED_BASIS = (
    "Stored values can clear only a format that keeps them nearly exact. 35 dB parts int8 from fp8, in which "
    "every layer scores 31.5 dB, while the harm that they do to a model's output varies 18-fold."
)
DESTROYED_BASIS = "unsafe_sqnr_db. At its default, the error is a third of the values themselves."
NOT_RUN = "only: activations were not checked, and a model whose weights fit can still overflow as it runs."
ONLY_A_RUN = "Only a run of the model can clear it, since one SQNR can mean very different harm to the output."


def _is_coarse(t: StoredTensor) -> Any:
    return (t.sqnr_db < CLEARED_DB) & (t.overflow == 0) & (t.small_values_matter | (t.format_bits < 16))


def _is_destroyed(t: StoredTensor) -> Any:
    return _is_coarse(t) & (t.sqnr_db < t.thresholds.unsafe_sqnr_db) & t.can_condemn


def _sinks(t: StoredTensor) -> Any:
    return _is_lossy(t) & ~t.scaled


def _if_uncleared(tensor: StoredTensor) -> str:
    return f" {ONLY_A_RUN}" if _is_coarse(tensor) and not _is_destroyed(tensor) else ""


@CAST.rule("underflow", Severity.RISKY, when=lambda t: _sinks(t) & ~_is_destroyed(t), basis=EXCESS_BASIS)
def underflow(tensor: StoredTensor) -> Words:
    format = FORMATS[tensor.format]
    if tensor.role == Role.OPTIMIZER:
        advice = "Keep optimizer state in fp32: a second moment that becomes zero makes the update explode."
    elif tensor.role == Role.GRADIENT and format.name == "fp16":
        advice = "Scale the loss up before the backward pass, or train in bf16."
    elif format.bits == 8:
        room = int(tensor.headroom_bits)
        advice = f"Cast with a scale: it has room to grow by 2^{room}. Or keep it in {_wider(tensor)}."
    else:
        advice = f"Keep this tensor in {_wider(tensor)}, or scale it up and fold the factor into the next op."
    flushed = f", and {tensor.flushed:.3g}% of them become zero" if tensor.underflow else ""
    return Words(
        f"{tensor.name} loses {tensor.excess_bits:.1f} bits more than plain rounding in {format.name} "
        f"({tensor.sqnr_db:.1f} dB, not {tensor.expected_db:.1f}): its values sink below the smallest normal, "
        f"{format.smallest_normal:.3g}{flushed}.",
        advice + _if_uncleared(tensor),
    )


total_underflow = CAST.rule(
    "underflow", Severity.UNSAFE, when=lambda t: _sinks(t) & _is_destroyed(t), basis=DESTROYED_BASIS
)(underflow.words)


@CAST.rule("coarse", Severity.UNSAFE, when=lambda t: _is_destroyed(t) & ~_sinks(t), basis=DESTROYED_BASIS)
def destroyed(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} has an SQNR of only {tensor.sqnr_db:.1f} dB in {tensor.format}: its error is "
        f"{10 ** (-tensor.sqnr_db / 20):.0%} of its own size.",
        "Use a format with more bits.",
    )


@CAST.rule(
    "coarse", Severity.RISKY, when=lambda t: _is_coarse(t) & ~_is_destroyed(t) & ~_is_lossy(t), basis=CLEARED_BASIS
)
def coarse(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} has an SQNR of {tensor.sqnr_db:.1f} dB in {tensor.format}. Below {CLEARED_DB:g} dB, stored "
        "values alone cannot show that a format is safe.",
        ONLY_A_RUN,
    )


def _is_crowded_out(t: StoredTensor) -> Any:
    return _is_lossy(t) & t.scaled & ~_is_destroyed(t)


@CAST.rule("outliers", Severity.RISKY, when=lambda t: _is_crowded_out(t) & _is_coarse(t), basis=EXCESS_BASIS)
def outliers(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} loses {tensor.excess_bits:.1f} bits more than a well-behaved tensor in {tensor.format} "
        f"({tensor.sqnr_db:.1f} dB, not {tensor.expected_db:.1f}): its largest values set a scale that is "
        "coarse for the rest.",
        "Use smaller blocks, or keep this tensor in a wider format." + _if_uncleared(tensor),
    )


mild_outliers = CAST.rule(
    "outliers",
    Severity.INFO,
    when=lambda t: _is_crowded_out(t) & ~_is_coarse(t),
    basis="More error never gets a better verdict, so a tensor that is nearly exact is safe however it got there.",
)(outliers.words)


@CAST.rule(
    "outliers",
    Severity.RISKY,
    when=lambda t: t.scaled & (t.flushed >= 90) & ~_is_coarse(t) & (t.overflow == 0),
    basis="A few massive values can hold nearly all of a tensor's energy, and so its SQNR, while the rest is erased.",
)
def erased(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.flushed:.3g}% of the nonzero values of {tensor.name} become zero in {tensor.format}. Its "
        f"SQNR of {tensor.sqnr_db:.1f} dB reflects only the few large values that set the scale.",
        "Use smaller blocks, or keep this tensor in a wider format.",
    )


HEADROOM_BASIS = "min_headroom_bits. At its default of 1, the sum of two such values overflows."


@CAST.rule(
    "headroom",
    Severity.RISKY,
    when=lambda t: (t.headroom_bits <= t.thresholds.min_headroom_bits) & (t.overflow == 0),
    basis=HEADROOM_BASIS,
)
def headroom(tensor: StoredTensor) -> Words:
    largest = parse_target(tensor.format).largest
    return Words(
        f"{tensor.name} reaches {tensor.peak:.6g}, or {tensor.peak / largest:.0%} of {tensor.format}'s largest, "
        f"{largest:.6g}.",
        f"It fits, but one addition or more training could overflow. Keep it in {_wider(tensor)}, or scale it down.",
    )


@CAST.rule("mask", Severity.RISKY, when=lambda t: t.is_mask & ~t.has_infinity, basis="The format has no infinity.")
def lost_mask(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} is a mask with {counted(tensor.inf, 'infinite value')}, and {tensor.format} has no infinity.",
        "A cast gives NaN or a finite fill. Keep the mask in a wider format, or store it as booleans.",
    )


@CAST.rule(
    "underflow",
    Severity.INFO,
    when=lambda t: (t.flushed >= 1) & ~_is_lossy(t) & ~t.scaled & t.small_values_matter,
    basis="A few values near 0 vanish from any large tensor, so under 1% is no news.",
)
def flushing(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.flushed:.3g}% of the nonzero values of {tensor.name} become zero in {tensor.format}, "
        f"though they carry little of its energy: its SQNR is {tensor.sqnr_db:.1f} dB.",
        "Usually harmless in a matmul. It matters if these values are divided by, or if their logarithm is taken.",
    )


@CAST.rule(
    "short_blocks",
    Severity.INFO,
    when=lambda t: t.width <= t.block / 2,
    basis="A row of half a block or less, such as a convolution's kernel, gets twice the usual scales or more.",
)
def short_blocks(tensor: StoredTensor) -> Words:
    return Words(
        f"The last axis of {tensor.name} is too short for the blocks of {tensor.format}, so it gets many more scales "
        "than usual: its error is smaller, and its size larger.",
        "Use a scale for each channel, or store it with a long axis last.",
    )


@REMARKS.rule(
    "outlier_channel",
    Severity.INFO,
    when=lambda t: t.outlier_ratio >= 20,
    basis="The outlier features in LLM.int8() (Dettmers et al., 2022) are about 20 times the others.",
)
def outlier_channel(tensor: StoredTensor) -> Words:
    return Words(
        f"In {tensor.name}, {tensor.outlier_channel} peaks at {tensor.outlier_ratio:.3g} times the typical peak.",
        "A plain cast is not affected. One scale for the whole tensor would be, so scale it per channel or block.",
    )


@REMARKS.rule("all_zero", Severity.INFO, when=lambda t: t.zeros == t.count, basis="It has no threshold.")
def all_zero(tensor: StoredTensor) -> Words:
    return Words(
        f"{tensor.name} is all zeros ({counted(tensor.count, 'value')}).",
        "Expected of a fresh bias or adapter. Otherwise it never trained, or was flushed by an earlier cast.",
    )


# What puts each rule's findings in order: the higher, the worse.
BADNESS: dict[Rule[StoredTensor], Callable[[StoredTensor], Any]] = {
    nan: lambda t: t.nan,
    **dict.fromkeys((inf, lost_mask), lambda t: t.inf),
    **dict.fromkeys((overflow, headroom), lambda t: -t.headroom_bits),
    **dict.fromkeys((underflow, total_underflow, outliers, mild_outliers), lambda t: t.excess_bits),
    **dict.fromkeys((destroyed, coarse), lambda t: -t.sqnr_db),
    **dict.fromkeys((flushing, erased), lambda t: t.flushed),
    outlier_channel: lambda t: t.outlier_ratio,
}
