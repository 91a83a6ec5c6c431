"""Does a tensor agree with its reference? The rules for `compare` and for `PrecisionTracker`."""

import math
from dataclasses import dataclass, field
from typing import Any

from numstab_core.base.phrases import counted
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.results.details import Unmatched
from numstab_core.results.verdicts import CLEARED_DB, Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import sqnr_text
from numstab_core.rules.outputs import sqnr_severity
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.stored import cast_rules, stored_slices, value_rules
from numstab_core.rules.stored.stored_slices import Slice


@dataclass(frozen=True)
class MeasuredPair:
    """A candidate tensor against its reference."""

    row: dict[str, Any]  # of a Run's table
    format: Target  # whose rounding is to be expected between the two
    rms_error: float
    worst_slice: Slice = field(default=Slice(), kw_only=True)  # measured only where one could be ruined


@dataclass(frozen=True)
class PairCase(MeasuredPair):
    """A measured pair, with the thresholds that it is judged by."""

    thresholds: Thresholds
    step: int | None = None

    @property
    def location(self) -> Location:
        return Location(self.row["name"], self.row["module"], self.row["op"], self.format.name, self.step)

    def words(self, what: str, advice: str) -> FindingText:
        """Make a finding's text, in which `what` follows the tensor's name."""
        when = "" if self.step is None else f", at step {self.step:,},"
        return FindingText(f"{self.row['name']}{when} {what}", advice)


PAIR: RuleTable[PairCase] = RuleTable()


@PAIR.rule(
    "mismatch",
    Severity.UNSAFE,
    when=lambda pair: pair.row["mismatched"],
    basis="No rounding makes a NaN or an infinity, or takes one away.",
)
def mismatch(pair: PairCase) -> FindingText:
    overflow = f" ({pair.row['overflow']:,} overflowed)" if pair.row["overflow"] else ""
    return pair.words(
        f"has {counted(pair.row['mismatched'], 'value')} that only one side holds as NaN or infinite{overflow}.",
        "Look at the op that made it, or at the range of the cast.",
    )


def risky_or_worse(pair: PairCase) -> Severity:
    """Return the severity that the pair's SQNR earns, but at least risky."""
    return sqnr_severity(pair.row["sqnr_db"], pair.thresholds).risky_or_worse


def _diverges(pair: PairCase) -> bool:
    row = pair.row
    step_at_peak = row["peak"] * 2.0 ** (1 - pair.format.precision)
    stands_out = row["excess_bits"] > pair.thresholds.max_excess_bits or row["max_abs_error"] > 4 * step_at_peak
    is_within_one_step = row["max_ulp_error"] <= 1
    return stands_out and not is_within_one_step


@PAIR.rule(
    "divergence",
    risky_or_worse,
    when=_diverges,
    basis="Rounding once moves a value by half a step at most, and twice by one. Beyond that, the error must show: in "
    "the sums, by max_excess_bits, or in one element, by four steps at the peak. It is unsafe below unsafe_sqnr_db, "
    "as a model's output is.",
)
def divergence(pair: PairCase) -> FindingText:
    row = pair.row
    excess = ""
    if math.isfinite(row["excess_bits"]):
        excess = f", which is {row['excess_bits']:.1f} bits worse than rounding"
    return pair.words(
        f"differs by more than rounding to {pair.format.name} explains: it has {sqnr_text(row['sqnr_db'])}{excess}, "
        f"and errors of up to {row['max_abs_error']:.3g}.",
        "The first such tensor is nearest to the cause. If the candidate was computed in a narrower format than it is "
        "stored in, say which.",
    )


_BOTH_BROKEN = "The reference is broken too."


@PAIR.rule(
    "nan",
    Severity.UNSAFE,
    when=lambda pair: pair.row["nan"] and not mismatch.when(pair),
    basis=value_rules.nan.basis,
)
def shared_nan(pair: PairCase) -> FindingText:
    return pair.words(f"holds {pair.row['nan']:,} NaN on both sides.", _BOTH_BROKEN)


@PAIR.rule(
    "inf",
    Severity.UNSAFE,
    when=lambda pair: pair.row["inf"] and not pair.row["is_mask"] and not mismatch.when(pair),
    basis=value_rules.inf.basis,
)
def shared_infinity(pair: PairCase) -> FindingText:
    return pair.words(
        f"is infinite on both sides, in {counted(pair.row['inf'], 'value')}.",
        f"{_BOTH_BROKEN} If it is -inf that masks, put mask, scores or logits in the tensor's name.",
    )


def _underflows(pair: PairCase) -> bool:
    if isinstance(pair.format, ScaledFormat) or _diverges(pair):
        return False
    loses_range = cast_rules.loses_range(
        excess_bits=pair.row["excess_bits"],
        max_rel_error=pair.row["max_rel_error"],
        rms_error=pair.rms_error,
        precision=pair.format.precision,
        smallest=pair.format.smallest,
        limit=pair.thresholds.max_excess_bits,
    )
    return bool(loses_range)


@PAIR.rule("underflow", risky_or_worse, when=_underflows, basis=cast_rules.underflow.basis)
def underflow(pair: PairCase) -> FindingText:
    return pair.words(
        f"is rounded correctly, but its values are subnormal, so it loses {pair.row['excess_bits']:.1f} bits more "
        "than plain rounding would.",
        "Keep it in a format with more range, or scale it up.",
    )


@PAIR.rule(
    "coarse",
    risky_or_worse,
    when=lambda pair: pair.row["sqnr_db"] < CLEARED_DB and not _diverges(pair) and not _underflows(pair),
    basis=cast_rules.CLEARED_BASIS,
)
def coarse(pair: PairCase) -> FindingText:
    return pair.words(
        f"is as close as rounding to {pair.format.name} allows, but its SQNR is only {pair.row['sqnr_db']:.1f} dB.",
        cast_rules.NEEDS_A_RUN_ADVICE if risky_or_worse(pair) is Severity.RISKY else "Use a format with more bits.",
    )


def _looks_fine(pair: PairCase) -> bool:
    """Whether the figures of the whole tensor show nothing wrong."""
    return bool(pair.row["sqnr_db"] >= CLEARED_DB) and not _diverges(pair) and not _underflows(pair)


@PAIR.rule(
    "slice",
    Severity.RISKY,
    when=lambda pair: pair.worst_slice.sqnr_db < stored_slices.RUINED_DB and _looks_fine(pair),
    basis=stored_slices.SLICE_BASIS,
)
def ruined_slice(pair: PairCase) -> FindingText:
    return stored_slices.ruined_slice.words(stored_slices.SliceCase(pair.location, pair.worst_slice))


def is_flattened(pair: PairCase) -> bool:
    """Whether the pair's SQNR is high only because of a level that its values share."""
    row = pair.row
    is_constant = row["min"] == row["max"] and math.isclose(pair.rms_error, row["max_abs_error"], rel_tol=1e-6)
    may_hide_error = stored_slices.level_may_hide_error(row["role"], row["op_type"], row["count"])
    return bool(may_hide_error and not is_constant and stored_slices.is_flattened(row["std"], pair.rms_error))


@PAIR.rule(
    "flattened",
    Severity.RISKY,
    when=lambda pair: is_flattened(pair) and _looks_fine(pair),
    basis=stored_slices.FLATTENED_BASIS,
)
def flattened(pair: PairCase) -> FindingText:
    text = stored_slices.flattened_text(pair.row["mean"], pair.rms_error, pair.format.name)
    return pair.words(text.message, text.advice)


@dataclass(frozen=True)
class UnmatchedTensors:
    """The tensors of a comparison that found no partner on the other side."""

    unmatched: list[Unmatched]  # those whose shapes differ come first, as they say most
    location = Location()


MATCHING: RuleTable[UnmatchedTensors] = RuleTable()


@MATCHING.rule("unmatched", Severity.RISKY, when=lambda matching: matching.unmatched, basis="Unknown is never fine.")
def unmatched(matching: UnmatchedTensors) -> FindingText:
    first = matching.unmatched[0]
    return FindingText(
        f"{counted(len(matching.unmatched), 'tensor')} could not be compared, such as {first.name}: {first.reason}.",
        "Check that both hold the same model, under the same names, or map the names.",
    )


@dataclass(frozen=True)
class IntegerPair:
    """A tensor of integers or booleans that both sides of a comparison have."""

    location: Location
    differing: int


INTEGERS: RuleTable[IntegerPair] = RuleTable()


@INTEGERS.rule("integers", Severity.RISKY, when=lambda pair: pair.differing, basis="No cast changes an integer.")
def integers(pair: IntegerPair) -> FindingText:
    return FindingText(
        f"{pair.location.name} holds other integers in the candidate, in {counted(pair.differing, 'place')}.",
        "If they are inputs, give both sides the same. If they are results, such as labels, a decision has changed.",
    )
