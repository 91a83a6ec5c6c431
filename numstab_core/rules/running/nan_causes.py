"""Why did an op give the first NaN or infinity? A trace and a recording share these words."""

import math
from dataclasses import dataclass

from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.results.outputs.origins import DIVISIONS, Cause, NonFiniteOrigin
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable

_FUSED_LOGS = {"softmax": "log_softmax", "sigmoid": "logsigmoid"}


@dataclass(frozen=True)
class FirstNonFinite:
    """The op that gave the first NaN or infinity."""

    origin: NonFiniteOrigin
    location: Location

    @property
    def peak(self) -> float:
        return self.origin.value or 0.0

    @property
    def operand(self) -> str:
        """The operand at which the op fails, in words, with the earlier op whose rounding gave it."""
        origin = self.origin
        if origin.value is None:
            return "these operands"
        if origin.rounded_in:
            return f"{origin.value:.4g}, which {origin.rounded_in} gave by rounding to {origin.format}"
        return f"{origin.value:.4g}"

    @property
    def stable_form(self) -> str:
        """The advice for a logarithm of something that has a fused one, or else nothing."""
        maker = self.origin.rounded_in
        fused = _FUSED_LOGS.get(maker.op) if maker and self.origin.site.op == "log" else None
        return f"Use {fused}." if fused else ""


ORIGIN: RuleTable[FirstNonFinite] = RuleTable()  # the first that fires

_RUN_IN_FLOAT64 = "The op was run again on the same operands, in float64."


def _has_cause(cause: Cause, case: FirstNonFinite) -> bool:
    return case.origin.cause is cause


@ORIGIN.rule(
    "overflow",
    Severity.UNSAFE,
    when=lambda op: _has_cause(Cause.OVERFLOW, op) and op.peak > FP32.largest,
    basis=_RUN_IN_FLOAT64,
)
def past_fp32(op: FirstNonFinite) -> FindingText:
    reach = "goes past even float64's largest value" if op.peak == math.inf else f"reaches {op.peak:.3g} in float64"
    return FindingText(
        f"{op.origin.site} overflows: it {reach}, and fp32 ends at {FP32.largest:.3g}.",
        "No format of 32 bits or fewer holds that. Bound its operand, or rewrite the formula so that the large factor "
        "is never formed, for example by subtracting exponents before taking exp.",
    )


@ORIGIN.rule("overflow", Severity.UNSAFE, when=lambda op: _has_cause(Cause.OVERFLOW, op), basis=_RUN_IN_FLOAT64)
def overflow(op: FirstNonFinite) -> FindingText:
    format = FORMATS[op.origin.format]
    if op.peak <= format.largest:
        what = f"gives values up to {op.peak:.3g} in float64, but a step inside it leaves the range of {format.name}"
    else:
        what = f"overflows: it reaches {op.peak:.4g}, and {format.name} ends at {format.largest:.6g}"
    advice = "Bound its operands."
    if format.bits < FP32.bits:
        advice = "Compute it in fp32, with whatever takes its result, or bound its operands."
    return FindingText(f"{op.origin.site} {what}.", f"{advice} No loss scale can help.")


@ORIGIN.rule("nan", Severity.UNSAFE, when=lambda op: _has_cause(Cause.DOMAIN, op), basis=_RUN_IN_FLOAT64)
def outside_its_domain(op: FirstNonFinite) -> FindingText:
    site = op.origin.site
    if "loss" in site.op or "entropy" in site.op or op.origin.value is None:
        advice = "Look for a batch with no labels, or a mean over nothing."
        return FindingText(f"{site} gives NaN or infinity from finite operands.", advice)
    what = "divides by" if site.op in DIVISIONS else "has no finite value at"
    advice = "Keep its operand away from that value, with a clamp or an epsilon that the format can hold."
    return FindingText(f"{site} {what} {op.operand}.", op.stable_form or advice)


@ORIGIN.rule("nan", Severity.UNSAFE, when=lambda op: _has_cause(Cause.SLOPE, op), basis="It got a finite gradient.")
def infinite_slope(op: FirstNonFinite) -> FindingText:
    return FindingText(
        f"The derivative of {op.origin.site} is not finite at {op.operand}.",
        op.stable_form or "Keep its operand away from that value, also in a branch whose result is not used.",
    )


@ORIGIN.rule(
    "nan",
    Severity.UNSAFE,
    when=lambda op: _has_cause(Cause.MASKED, op) or _has_cause(Cause.FILLED, op),
    basis=_RUN_IN_FLOAT64,
)
def from_a_mask(op: FirstNonFinite) -> FindingText:
    what = (
        "fills in an infinity that reaches the output"
        if _has_cause(Cause.FILLED, op)
        else "turns a mask's -inf into NaN"
    )
    return FindingText(f"{op.origin.site} {what}.", "Look for a fully masked row, and mask with a finite value there.")


@ORIGIN.rule("nan", Severity.UNSAFE, when=lambda op: _has_cause(Cause.CONSTANT, op), basis="It is among its arguments.")
def given_nan(op: FirstNonFinite) -> FindingText:
    return FindingText(f"{op.origin.site} is given a Python number that is NaN.", "Check how that number is computed.")


@ORIGIN.rule("nan", Severity.UNSAFE, when=lambda op: True, basis="It is what is left.")
def starts_here(op: FirstNonFinite) -> FindingText:
    what = (
        "is given a weight or an input that is not finite"
        if _has_cause(Cause.GIVEN, op)
        else "gives the first NaN or infinity"
    )
    return FindingText(f"{op.origin.site} {what}.", "No format can help. Check the weights and the inputs.")
