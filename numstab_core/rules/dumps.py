"""Where does a run go wrong? The rules for a dump of activations, in which error builds up from tensor to tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from numstab_core.base.phrases import counted
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import decibels_text, sqnr_text
from numstab_core.rules import pairs
from numstab_core.rules.outputs import SQNR_BASIS, sqnr_severity
from numstab_core.rules.rule import FindingText, Location, Rule, RuleTable
from numstab_core.rules.stored.stored_slices import RUINED_DB, Slice

FALL_DB = 12.0  # below all earlier tensors. Sound runs fall by 7.4 dB at most, and a real fault fell by 16.7.
_ROW_FALL_DB = 18.0  # the worst of many rows varies more
_RUINED_ROW_DB = 20.0  # rows of attention's weights fall to 26 dB in sound runs in bf16
_FEWEST_VALUES = 64
_BY_CHANCE_DB = 12.0  # the SQNR of fewer values can be this much lower by chance


@dataclass(frozen=True)
class SliceInRun:
    """A tensor's worst row or its worst column, with the worst of that kind before it."""

    worst: Slice
    level: float
    is_token: bool  # a long row; columns and short rows vary more

    @property
    def falls(self) -> bool:
        return self.worst.sqnr_db < min(self.level - _ROW_FALL_DB, _RUINED_ROW_DB if self.is_token else RUINED_DB)


@dataclass(frozen=True, kw_only=True)
class ActivationCase(pairs.PairCase):
    """One tensor of a dump against its reference, with the noise of the tensors before it."""

    sqnr_db: float  # that it is judged by
    slices: tuple[SliceInRun, ...]
    level: float  # the lowest SQNR before it, or what its own format allows
    after_nan: bool  # an earlier tensor holds one
    is_output: bool  # no later tensor shows what becomes of its error

    @property
    def is_small(self) -> bool:
        return bool(self.row["count"] < _FEWEST_VALUES)

    @property
    def falls(self) -> bool:
        """Whether its SQNR, or that of its worst row or column, is far below that of all before it."""
        return self.falls_whole or (any(slice.falls for slice in self.slices) and not self.after_nan)

    @property
    def falls_whole(self) -> bool:
        """Whether the SQNR of the whole tensor is far below that of all before it."""
        limit = FALL_DB + _BY_CHANCE_DB if self.is_small else FALL_DB
        return self.level - self.sqnr_db > limit and not self.after_nan

    @property
    def is_far_off(self) -> bool:
        """Whether it is an output with too much error, or is ruined, which no later tensor can make good."""
        if self.is_output:
            return bool(self.row["sqnr_db"] < self.thresholds.risky_sqnr_db)
        return self.level >= self.thresholds.unsafe_sqnr_db > self.sqnr_db and not self.is_small and not self.after_nan

    @property
    def tells_the_noise(self) -> bool:
        """Whether its SQNR is reliable enough to set the level for the tensors after it."""
        return math.isfinite(self.sqnr_db) and (self.falls or not self.is_small)


ACTIVATION: RuleTable[ActivationCase] = RuleTable()


def _unless_inherited(rule: Rule[pairs.PairCase]) -> None:
    """Add a rule about pairs to this table, but silent after the first NaN, which spreads."""
    ACTIVATION.rule(
        rule.kind, rule.severity, when=lambda case: rule.when(case) and not case.after_nan, basis=rule.basis
    )(rule.words)


_unless_inherited(pairs.mismatch)
_unless_inherited(pairs.shared_nan)
_unless_inherited(pairs.shared_infinity)


@ACTIVATION.rule(
    "divergence",
    pairs.risky_or_worse,
    when=lambda case: case.falls,
    basis="In sound runs of three models, in fp32, fp16 and bf16, no tensor fell more than 7.4 dB below all before it. "
    "A wrong activation in bf16 fell by 16.7.",
)
def added_error(case: ActivationCase) -> FindingText:
    if case.falls_whole:
        what, now, before = "its SQNR", case.sqnr_db, case.level
    else:
        fallen = next(slice for slice in case.slices if slice.falls)
        what, now, before = f"the SQNR of its {fallen.worst.name}", fallen.worst.sqnr_db, fallen.level
    return case.words(
        f"adds error that the run's noise does not explain: {what} falls from {decibels_text(before)} to "
        f"{decibels_text(now)}.",
        "The cause lies in it, or between it and the tensor before. If the candidate computes in a narrower format "
        "than it is stored in, say which. With both models at hand, `numstab diff` names the op.",
    )


@ACTIVATION.rule(
    "output",
    lambda case: sqnr_severity(case.row["sqnr_db"], case.thresholds),
    when=lambda case: case.is_far_off and not case.falls,
    basis=SQNR_BASIS,
)
def far_output(case: ActivationCase) -> FindingText:
    return case.words(
        f"is too far off: it has {sqnr_text(case.row['sqnr_db'])}.",
        "If no tensor adds error by itself, the error has built up from rounding, and a wider format will help.",
    )


def _is_fine_output(case: ActivationCase) -> bool:
    """Whether it is an output that the rules above have passed."""
    return case.is_output and case.row["sqnr_db"] >= case.thresholds.risky_sqnr_db and not case.falls


@ACTIVATION.rule(
    "output",
    Severity.RISKY,
    when=lambda case: _is_fine_output(case) and case.worst_slice.sqnr_db < RUINED_DB,
    basis="One wrong token in a thousand hardly shows in the whole, and may be the one that is sampled from.",
)
def far_slice(case: ActivationCase) -> FindingText:
    return case.words(
        f"ends the run, and its {case.worst_slice.name} is too far off, with {sqnr_text(case.worst_slice.sqnr_db)}.",
        "If that is padding, leave it out of the dumps.",
    )


ACTIVATION.rule(
    pairs.flattened.kind,
    pairs.flattened.severity,
    when=lambda case: _is_fine_output(case) and pairs.is_flattened(case),
    basis=pairs.flattened.basis,
)(pairs.flattened.words)


@dataclass(frozen=True)
class InheritedErrors:
    """The tensors that are off only because an earlier one is."""

    names: Sequence[str]
    location: Location  # of the first fault


INHERITED_ERRORS: RuleTable[InheritedErrors] = RuleTable()


@INHERITED_ERRORS.rule(
    "inherited", Severity.INFO, when=lambda case: case.names, basis="They say nothing that the fault does not."
)
def inherited(case: InheritedErrors) -> FindingText:
    return FindingText(
        f"The error of {case.location.name} carries on into {counted(len(case.names), 'later tensor')}, from "
        f"{case.names[0]} on.",
        "A smaller fault among those would be hidden, so compare again once that is fixed.",
        Location(format=case.location.format),
    )
