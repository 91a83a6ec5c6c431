"""Why does quantising a layer do harm? Blame picks it, and the first of these rules that fires names the cause."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from numstab_core.numerics.scaled.spread import MagnitudeSpread
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import decibels_text
from numstab_core.rules.outputs import worse_at_its_task
from numstab_core.rules.rule import FindingText, Location, RuleTable

# Of the error. Quantisation spreads it over hundreds of layers, so this is many times a fair share.
NOTABLE_LAYER_SHARE = 0.05
_WORKS = 0.97  # a remedy leaves at most this much of the harm, so that the change shows in two digits


class Remedy(NamedTuple):
    """A change to the scheme, which was run."""

    words: str  # the start of a sentence, such as "Leaving x unquantised"
    outcome: Outcome


@dataclass(frozen=True)
class HarmfulLayer:
    """A quantised layer that is to blame for the output's error, with the remedies that were tried on it."""

    location: Location
    layer: str
    severity: Severity  # the output's
    effect: str  # a sentence on what it does to the output
    side: str  # what does most of that: its "weights", its "inputs", or its "keys or values"
    format: str  # of that side
    spread: MagnitudeSpread  # of that side
    inputs: MagnitudeSpread | None
    before: Outcome  # on the batches that the remedies were run on
    remedies: Sequence[Remedy]
    can_be_written: bool  # by `quantize`

    def words(self, cause: str) -> FindingText:
        """Make a finding's text. Its advice is the remedies that were seen to work."""
        working = [remedy for remedy in self.remedies if remedy.outcome.harm < _WORKS * self.before.harm]
        advice = [f"{remedy.words} {_change(self.before, remedy.outcome)}." for remedy in working]
        advice.append("That was measured on the traced inputs." if working else "No change that was tried helps.")
        if self.side == "weights" and self.can_be_written:
            advice.append("`numstab quantize` finds the best mix for a budget, and rounds with error feedback.")
        return FindingText(f"{self.layer} {cause} {self.effect}", " ".join(advice))


def _change(before: Outcome, after: Outcome) -> str:
    """Say what a remedy does to the output, as the end of a sentence."""
    if not before.scored:
        return "gives a usable output again"
    if before.kl is not None and before.kl_is_harm:
        return f"takes the KL from {before.kl:.3g} to {after.kl:.3g}"
    return f"takes the SQNR from {decibels_text(before.sqnr_db)} to {decibels_text(after.sqnr_db)}"


def for_quantised_run(finding: Finding, name: str) -> Finding:
    """Adapt a finding of the other tables to a run with quantised layers, whose scheme is called `name`.

    What `plan` can mend is no help there, so that advice is replaced.
    """
    advice = "Quantise fewer layers, or use more bits." if finding.kind == worse_at_its_task.kind else finding.advice
    return replace(finding, format=finding.format and name, advice=advice)


LAYER_CAUSES: RuleTable[HarmfulLayer] = RuleTable()


def _output_severity(layer: HarmfulLayer) -> Severity:
    return layer.severity


@LAYER_CAUSES.rule(
    "clipping",
    _output_severity,
    when=lambda layer: layer.spread.clipped > 0.5,
    basis="Clipping makes most of the error.",
)
def clipping(layer: HarmfulLayer) -> FindingText:
    return layer.words(
        f"has {layer.side} up to {layer.spread.peak:,.4g}, past what their scale reaches in {layer.format}. "
        f"Clipping makes {layer.spread.clipped:.0%} of their error."
    )


@LAYER_CAUSES.rule(
    "scale_underflow",
    _output_severity,
    when=lambda layer: layer.spread.underflow > 0.5,
    basis="Most of the error is where a block's scale, or a value over its scale, is below the normal range.",
)
def scale_underflow(layer: HarmfulLayer) -> FindingText:
    spread = layer.spread
    what = "the scales of their blocks" if layer.format == "nvfp4" else "they"
    return layer.words(
        f"has {layer.side} near {spread.typical:.3g}, with a peak of {spread.peak:,.4g}. In {layer.format}, {what} "
        f"fall below the normal range, which makes {spread.underflow:.0%} of their error."
    )


@LAYER_CAUSES.rule(
    "massive_activation",
    _output_severity,
    when=lambda layer: (
        layer.inputs and layer.inputs.row_ratio >= 16 and layer.inputs.peak >= 100 * layer.inputs.typical
    ),
    basis="A token with 16 times the usual peak takes 4 bits from all that share its scale. Sun and others (2024) "
    "find such values at hundreds of times the typical one.",
)
def massive_activation(layer: HarmfulLayer) -> FindingText:
    assert layer.inputs
    if layer.side == "weights":
        harm = f"It magnifies the error of the {layer.format} weights that it multiplies."
    else:
        harm = f"In {layer.format}, it sets the scale of the small values beside it."
    return layer.words(
        f"gets an input of {layer.inputs.peak:,.4g}, which is {layer.inputs.row_ratio:,.0f} times the peak of a usual "
        f"token. {harm}"
    )


def _with_outliers(layer: HarmfulLayer) -> MagnitudeSpread | None:
    """Return the spread that has an outlier channel: that of the harmful side, or else of the inputs."""
    return next((spread for spread in (layer.spread, layer.inputs) if spread and spread.column_ratio >= 8), None)


@LAYER_CAUSES.rule(
    "outlier_channels",
    _output_severity,
    when=_with_outliers,
    basis="A channel that is 8 times the others in most rows takes 3 bits from all that share its scale.",
)
def outlier_channels(layer: HarmfulLayer) -> FindingText:
    spread = _with_outliers(layer)
    assert spread
    if spread is layer.spread:
        side = layer.side
        harm = f"sets the scale of the rest in {layer.format}"
    else:
        side = "inputs"
        harm = f"magnifies the error of its {layer.format} weights"
    return layer.words(
        f"has {side} whose channel {spread.column:,} is {spread.column_ratio:,.0f} times as large as the others, "
        f"which {harm}."
    )


@LAYER_CAUSES.rule(
    "rounding", _output_severity, when=lambda layer: True, basis="It is what is left when no other cause fits."
)
def rounding(layer: HarmfulLayer) -> FindingText:
    return layer.words(f"has ordinary {layer.side}, but the output is too sensitive to them for {layer.format}.")
