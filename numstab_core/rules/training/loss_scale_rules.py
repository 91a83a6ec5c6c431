"""The rules for a loss scale: which scales are safe, and what one mixed-precision setting would do."""

import math
from dataclasses import dataclass

import pandas as pd

from numstab_core.base.phrases import power_text
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import DB_PER_BIT, plain_rounding_db
from numstab_core.results.details import ScaleWindow
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import module_text, sqnr_text
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.stored.cast_rules import EXCESS_BASIS
from numstab_core.rules.training.update_rules import NOTABLE_UPDATES, lost_updates

_AS_GOOD_DB = 0.5  # a scale this near the best is as good, since the sweep is an estimate from histograms
_HEALTHY_DB = 6.0  # a gradient that falls a bit short of plain rounding counts as damaged, as a stored tensor does
# The peaks of steps that were not recorded, and of gradients inside a layer, are unseen. They get one bit of headroom.
_UNSEEN_MARGIN = 2.0


def may_overflow(scaled_peaks: "pd.Series[float]", format: Format) -> "pd.Series[bool]":
    """Whether a run whose largest recorded gradient has each of these scaled peaks must be expected to overflow."""
    return scaled_peaks >= format.largest / _UNSEEN_MARGIN


def scale_window(
    swept: pd.DataFrame, format: Format, forward_overflow: str | None = None, lately: pd.DataFrame | None = None
) -> ScaleWindow:
    """Find the safe loss scales in a sweep, and the one in their middle, with the advice in words.

    `forward_overflow` names where the forward pass overflows, if it does. `lately` is the sweep of a run's last steps.
    """
    if forward_overflow is not None:
        module = module_text(forward_overflow, "the model")
        return _no_window(f"No loss scale can help: the forward pass overflows {format.name}, in {module}.")
    if swept.empty:
        return _no_window("No loss scale can help: the gradients are zero or not finite.")
    fitting = swept[swept["overflow"] == 0]
    if fitting.empty:
        return _no_window("No loss scale can help: the gradients overflow at every scale.")

    best_db = fitting["sqnr_db"].max()
    high = fitting["scale"].max()
    if lately is not None and best_db < min(plain_rounding_db(format), lately["sqnr_db"].max()) - _HEALTHY_DB:
        return _no_window(
            f"No fixed loss scale suits the whole run. Above {power_text(high)} its largest gradients overflow "
            f"{format.name}, and at that scale its smallest have an SQNR of only {best_db:.0f} dB. Use a dynamic scale."
        )
    low = fitting["scale"][fitting["sqnr_db"] >= best_db - _AS_GOOD_DB].min()
    if low <= 1 and high == swept["scale"].max():
        return ScaleWindow(min=low, max=high, recommended=1.0, advice=f"No loss scale is needed in {format.name}.")
    middle = 2.0 ** (math.log2(low * high) // 2)
    if best_db < plain_rounding_db(format) - _HEALTHY_DB:
        advice = (
            f"A loss scale of {power_text(middle)} is the best there is, yet the smallest gradients have an "
            f"SQNR of only {best_db:.0f} dB: the gradients span a wider range than {format.name} does."
        )
    else:
        advice = (
            f"Use a loss scale of {power_text(middle)}. In {format.name}, scales from {power_text(low)} to "
            f"{power_text(high)} are safe."
        )
    return ScaleWindow(min=low, max=high, recommended=middle, advice=advice)


def _no_window(advice: str) -> ScaleWindow:
    return ScaleWindow(min=None, max=None, recommended=None, advice=advice)


FLUSHED_FOR_GOOD = _no_window(
    "This run flushed its gradients to zero, so it cannot show which scale would keep them. Use a dynamic loss scale, "
    "or record a few steps in bf16 or fp32."
)


@dataclass(frozen=True)
class ScaledStep:
    """A training step under one setting."""

    format: Format  # of the passes
    scale: float | None
    thresholds: Thresholds
    sqnr_db: float  # of the worst gradient
    underflow: float  # shares of all gradients' values
    overflow: float
    weights: str  # the format of those that the optimizer updates
    lost_updates: float  # their share; NaN if it was not measured

    @property
    def location(self) -> Location:
        return Location(format=self.format.name)

    @property
    def setting(self) -> str:
        """The format and the scale, as the start of a sentence."""
        how = "with no scaling" if self.scale is None else f"at a scale of {power_text(self.scale)}"
        return f"In {self.format.name} {how}"

    @property
    def excess_bits(self) -> float:
        return max((plain_rounding_db(self.format) - self.sqnr_db) / DB_PER_BIT, 0.0)


SCALED_STEP: RuleTable[ScaledStep] = RuleTable()


@SCALED_STEP.rule("overflow", Severity.UNSAFE, when=lambda step: step.overflow, basis="The format's largest value.")
def overflow(step: ScaledStep) -> FindingText:
    return FindingText(f"{step.setting}, the gradients overflow, and the step is lost.", "Lower the scale.")


@SCALED_STEP.rule(
    "underflow",
    lambda step: Severity.RISKY if step.excess_bits > step.thresholds.max_excess_bits else Severity.INFO,
    when=lambda step: not step.overflow,
    basis=EXCESS_BASIS,
)
def underflow(step: ScaledStep) -> FindingText:
    return FindingText(
        f"{step.setting}, the worst gradient has {sqnr_text(step.sqnr_db)}, which is {step.excess_bits:.1f} bits short "
        f"of plain rounding, and {step.underflow:.1%} of all values become zero.",
        "Raise the scale.",
    )


@SCALED_STEP.rule(
    "lost_updates",
    lambda step: Severity.RISKY if step.lost_updates >= NOTABLE_UPDATES else Severity.INFO,
    when=lambda step: True,
    basis=lost_updates.basis,
)
def updates(step: ScaledStep) -> FindingText:
    if step.weights == "fp32":
        message = "The fp32 weights keep their updates."
    elif math.isnan(step.lost_updates):
        message = f"What {step.weights} weights do to the updates was not measured."
    else:
        message = f"{step.weights} weights round away {step.lost_updates:.1%} of the updates."
    return FindingText(message, "Keep fp32 master weights.")
