"""The rules for the backward pass of a trace."""

from dataclasses import dataclass

from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import module_text, sqnr_text
from numstab_core.rules.outputs import sqnr_severity
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.running.ops import TracedOp


@dataclass(frozen=True)
class FailedBackward:
    """A backward pass that raises."""

    text: str  # of the error
    location: Location


FAILED_BACKWARD: RuleTable[FailedBackward] = RuleTable()


@FAILED_BACKWARD.rule("exception", Severity.UNSAFE, when=lambda _: True, basis="It leaves no gradient to train with.")
def exception(backward: FailedBackward) -> FindingText:
    message = f"The backward pass raises {backward.text.rstrip('.')}."
    return FindingText(message, "Look for a hand-written backward that assumes fp32.")


@dataclass(frozen=True)
class BrokenGradient(TracedOp):
    """The first gradient that is not finite, in a pass where that reaches a parameter or an input."""

    made_by: Site  # the op whose backward step gave it
    in_reference: bool
    reference_peak: float

    @property
    def at_maker(self) -> Location:
        """The location of the op that made the gradient, in place of that of the op which it belongs to."""
        return self.location._replace(module=self.made_by.module, op=self.made_by.op)


BROKEN_GRADIENT: RuleTable[BrokenGradient] = RuleTable()  # the first that fires

_RUINS_THE_WEIGHTS = "One update that is not finite spoils the weights for good."


@BROKEN_GRADIENT.rule("nan", Severity.UNSAFE, when=lambda gradient: gradient.in_reference, basis=_RUINS_THE_WEIGHTS)
def broken_in_reference(gradient: BrokenGradient) -> FindingText:
    return FindingText(
        f"The backward step of {gradient.made_by} gives a gradient that is not finite, at full precision too.",
        "No format can help. Keep the op's input inside its domain, also in a branch that is not taken.",
        gradient.at_maker,
    )


@BROKEN_GRADIENT.rule(
    "overflow",
    Severity.UNSAFE,
    when=lambda gradient: gradient.reference_peak > gradient.format.largest,
    basis="The format's largest value.",
)
def gradient_overflow(gradient: BrokenGradient) -> FindingText:
    return FindingText(
        f"The gradient of {gradient.site} reaches {gradient.reference_peak:,.6g}, past {gradient.format.name}'s "
        "largest value.",
        "Scale the loss down, or use bf16.",
    )


@BROKEN_GRADIENT.rule("nan", Severity.UNSAFE, when=lambda gradient: True, basis=_RUINS_THE_WEIGHTS)
def broken_in_backward(gradient: BrokenGradient) -> FindingText:
    return FindingText(
        f"The backward step of {gradient.made_by} gives a gradient that is not finite.",
        f"Keep {module_text(gradient.made_by.module, 'this op')} in fp32.",
        gradient.at_maker,
    )


_ALLOWANCE_DB = 15.0
_NOISE_BASIS = (
    "risky_sqnr_db and unsafe_sqnr_db, each less 15 dB. ReLU's kinks alone hold a healthy bf16 gradient near 25 dB, "
    "far below the output that it comes from."
)


def gradient_severity(sqnr_db: float, thresholds: Thresholds) -> Severity:
    """Judge a gradient's SQNR by the limits for an output, less an allowance: see _NOISE_BASIS."""
    return sqnr_severity(sqnr_db + _ALLOWANCE_DB, thresholds)


@dataclass(frozen=True)
class NoisyGradient(TracedOp):
    """The first gradient whose SQNR counts against the pass."""

    lowest_sqnr_db: float  # over all parameters and inputs, or of a matrix whose gradient underflows
    reference_peak: float
    thresholds: Thresholds

    def words(self, advice: str) -> FindingText:
        return FindingText(
            f"Gradients have {sqnr_text(self.lowest_sqnr_db, 'an SQNR as low as')}. The first that is too noisy is "
            f"that of {self.site}, which peaks at {self.reference_peak:.3g}.",
            advice,
        )


NOISY_GRADIENT: RuleTable[NoisyGradient] = RuleTable()  # the first that fires


@NOISY_GRADIENT.rule(
    "underflow",
    lambda gradient: gradient_severity(gradient.lowest_sqnr_db, gradient.thresholds),
    when=lambda gradient: gradient.reference_peak < 16 * gradient.format.smallest_normal,
    basis="Most values lie a few bits under the peak, so a peak 4 bits into the normal range leaves them below it.",
)
def gradient_underflow(gradient: NoisyGradient) -> FindingText:
    return gradient.words("Scale the loss up, or use bf16.")


@NOISY_GRADIENT.rule(
    "rounding",
    lambda gradient: gradient_severity(gradient.lowest_sqnr_db, gradient.thresholds),
    when=lambda gradient: True,
    basis=_NOISE_BASIS,
)
def gradient_rounding(gradient: NoisyGradient) -> FindingText:
    return gradient.words("Keep the ops that follow it in fp32.")
