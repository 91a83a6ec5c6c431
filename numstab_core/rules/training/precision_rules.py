"""The rules that forecast how a recorded run would fare in another way of training."""

import math
from dataclasses import dataclass

from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable


@dataclass(frozen=True)
class TrainedIn:
    """What one way of training would do to a run. A figure that does not bear on that way is left at its default."""

    if_safe: str  # the reason
    forward: Finding | None = None  # the worst about a weight or an activation, in the format of the passes
    gradient_bits_lost: float = 0.0  # beyond plain rounding, by the worst gradient at the best loss scale
    lost_updates: float = 0.0  # their share over the whole run; NaN if it was not measured
    flushed: float = 0.0  # the share of the nonzero values of `flushed_tensor` that a scale shared by all makes zero
    flushed_tensor: str = ""
    is_partial: bool = False  # some of the model or of the run was not measured
    location = Location()


TRAINED_IN: RuleTable[TrainedIn] = RuleTable()  # the first that fires


@TRAINED_IN.rule(
    "forward",
    lambda way: Severity(way.forward.severity if way.forward else Severity.INFO),
    when=lambda way: way.forward,
    basis="No scale or master copy mends the forward pass.",
)
def forward_fails(way: TrainedIn) -> FindingText:
    assert way.forward
    return FindingText(way.forward.message, way.forward.advice)


@TRAINED_IN.rule(
    "underflow",
    Severity.RISKY,
    when=lambda way: way.gradient_bits_lost > 6,
    basis="That leaves fp16 under 5 bits, or the 25 dB that is the limit for an output.",
)
def gradients_span_too_much(way: TrainedIn) -> FindingText:
    return FindingText("The gradients span a wider range than the format does, at any loss scale.", "Use bf16.")


@TRAINED_IN.rule(
    "underflow",
    lambda way: Severity.UNSAFE if way.flushed >= 0.75 else Severity.RISKY,
    when=lambda way: way.flushed >= 0.25,
    basis="A healthy tensor has a few values near zero to lose. A quarter of them go only beside an outlier.",
)
def flushed_by_an_outlier(way: TrainedIn) -> FindingText:
    return FindingText(
        f"Under one scale for the whole tensor, {way.flushed:.0%} of {way.flushed_tensor} would become zero.",
        "Keep that layer in bf16, or scale it in blocks.",
    )


@TRAINED_IN.rule("lost_updates", Severity.RISKY, when=lambda way: math.isnan(way.lost_updates), basis="It is unknown.")
def updates_unknown(way: TrainedIn) -> FindingText:
    return FindingText("No update of an optimizer was measured.", "Pass the optimizer to the recorder.")


@TRAINED_IN.rule(
    "lost_updates",
    lambda way: Severity.UNSAFE if way.lost_updates >= 0.75 else Severity.RISKY,
    when=lambda way: way.lost_updates >= 0.25,
    basis="The smallest updates go first, and matter least. The tests hold both shares to real runs.",
)
def updates_lost(way: TrainedIn) -> FindingText:
    return FindingText(
        f"{way.lost_updates:.0%} of the updates would be rounded away, so it would learn more slowly, or stop.",
        "Keep fp32 master weights.",
    )


@TRAINED_IN.rule("unread", Severity.RISKY, when=lambda way: way.is_partial, basis="Unknown is never fine.")
def partly_measured(way: TrainedIn) -> FindingText:
    return FindingText("Nothing speaks against it in what was measured, but that is not all.", "Record all of it.")


@TRAINED_IN.rule("holds", Severity.INFO, when=lambda way: True, basis="It is what is left.")
def holds(way: TrainedIn) -> FindingText:
    return FindingText(way.if_safe, "")
