"""Reads each tensor before anything is written, to find what its cast would do to it."""

from dataclasses import dataclass, replace

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress
from numstab_core.files.writers.carrying import Notes
from numstab_core.files.writers.notes import abridged_list
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.numerics.summary import Summary
from numstab_core.tensors.converting.chunk_cast import TensorCast, survey_chunk
from numstab_core.tensors.parallel.chunks import reduce_chunks

OVERFLOW_CHOICES = ("refuse", "keep", "saturate")
_NOTED_FLUSHED_SHARE = 0.1  # a note names each tensor in which this share of the nonzero values becomes zero


@dataclass(frozen=True)
class CastSurvey:
    """The casts as they will be written, and the tensors that the user must be told of."""

    casts: dict[str, TensorCast]  # by the tensor's name, each with the peak that its scales need
    overflowed: list[str]
    with_nan: list[str]
    notes: Notes


def survey_casts(casts: list[TensorCast], overflow: str, progress: Progress) -> CastSurvey:
    """Read each tensor once, and deal with those that overflow as `overflow` says.

    Raises NumstabError if one overflows and `overflow` is "refuse".
    """
    final_casts = {}
    overflowed = []
    with_nan = []
    flushed = []
    for cast, summary in zip(casts, reduce_chunks(casts, survey_chunk, progress), strict=True):
        format = cast.format
        if _overflows(format, summary):
            overflowed.append(cast.name)
            if overflow == "keep":
                format = None
        if _flushes_many_to_zero(format, summary):
            flushed.append(cast.name)
        if summary.values.nan:
            with_nan.append(cast.name)
        peak = summary.values.peak if summary.values.finite else 0.0
        final_casts[cast.name] = replace(cast, format=format, peak=peak)
    if overflowed and overflow == "refuse":
        raise NumstabError(
            f"Nothing was written, since {counted(len(overflowed), 'tensor')} would overflow: "
            f"{abridged_list(overflowed)}. Set overflow to keep, which leaves those as they are, or to saturate."
        )

    treatment = "Kept as they were" if overflow == "keep" else "Saturated"
    notes = {
        f"{treatment}, as they overflow": overflowed,
        f"{_NOTED_FLUSHED_SHARE:.0%} or more of the nonzero values became zero in": flushed,
        "These hold NaN, which stays NaN": with_nan,
    }
    return CastSurvey(casts=final_casts, overflowed=overflowed, with_nan=with_nan, notes=notes)


def _overflows(format: Target | None, summary: Summary) -> bool:
    """Whether the tensor has a value that the format cannot hold. An infinity counts too, if the format has none."""
    if format is None:
        return False
    has_infinities = bool(summary.values.positive_inf + summary.values.negative_inf)
    if isinstance(format, ScaledFormat):
        return has_infinities or summary.values.peak > format.largest
    return bool(summary.damage[0].overflow) or (has_infinities and not format.has_infinity)


def _flushes_many_to_zero(format: Target | None, summary: Summary) -> bool:
    if not isinstance(format, Format):
        return False
    nonzero = summary.values.finite - summary.values.zeros
    return bool(summary.damage[0].underflow >= max(_NOTED_FLUSHED_SHARE * nonzero, 1))
