"""The rules for an op of a trace that raises, or whose error no rounding explains."""

from dataclasses import dataclass, replace

from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.outputs import SQNR_BASIS
from numstab_core.rules.rule import FindingText, RuleTable
from numstab_core.rules.running.ops import TracedOp


@dataclass(frozen=True)
class RaisingOp(TracedOp):
    """An op that raises in the narrow format, though it runs in the reference."""

    text: str  # of the error
    constants: tuple[float, ...]
    constant_overflows: bool  # the error is that a constant does not fit the format
    no_kernel: bool  # the error is that the op is not implemented for the format
    follows_rounding: bool  # the op itself is the reference's, so only its operands can be the cause

    @property
    def raises(self) -> str:
        return f"{self.site} raises {self.text.rstrip('.')}."


RAISING: RuleTable[RaisingOp] = RuleTable()  # the first that fires

_NO_OUTPUT = "A model that raises has no output."


@RAISING.rule("constant", Severity.UNSAFE, when=lambda op: op.constant_overflows, basis=_NO_OUTPUT)
def constant_too_large(op: RaisingOp) -> FindingText:
    which = f" The constant {op.constants[0]:g} does not fit {op.format.name}." if op.constants else ""
    return FindingText(
        op.raises + which, "Take the constant from torch.finfo of the dtype in use, such as finfo(x.dtype).min."
    )


@RAISING.rule("exception", Severity.UNSAFE, when=lambda op: op.no_kernel, basis=_NO_OUTPUT)
def no_kernel(op: RaisingOp) -> FindingText:
    return FindingText(op.raises, f"torch has no such kernel on this device; another may have one. {op.keep_wide}.")


@RAISING.rule("exception", Severity.UNSAFE, when=lambda op: op.follows_rounding, basis=_NO_OUTPUT)
def fails_on_rounded_values(op: RaisingOp) -> FindingText:
    return FindingText(f"{op.site} {op.text}.", "It runs in fp32, so keep in fp32 whatever computes its operands.")


@RAISING.rule("exception", Severity.UNSAFE, when=lambda op: True, basis=_NO_OUTPUT)
def exception(op: RaisingOp) -> FindingText:
    return FindingText(op.raises, f"{op.keep_wide}, or cast its operands to one dtype.")


@dataclass(frozen=True)
class UnexplainedDivergence(TracedOp):
    """An op whose error no rounding explains. The cause is a branch on the dtype, or lies inside a kernel."""

    sqnr_db: float
    thresholds: Thresholds
    severity: Severity  # the output's


DRIFT: RuleTable[UnexplainedDivergence] = RuleTable()

_NO_CULPRIT_ADVICE = "Look for code that branches on the dtype, or for work done outside torch."


def without_a_culprit(finding: Finding) -> Finding:
    """A finding about the size of the output's error, for a trace in which no op was found to cause it."""
    if finding.kind != astray.kind:
        return finding
    return replace(finding, message=f"{finding.message} No single op diverges.", advice=_NO_CULPRIT_ADVICE)


@DRIFT.rule(
    "divergence",
    lambda op: op.severity,
    when=lambda op: not op.sqnr_db >= op.thresholds.risky_sqnr_db,
    basis=SQNR_BASIS,
)
def astray(op: UnexplainedDivergence) -> FindingText:
    return FindingText(f"{op.site} is the first op to diverge from the reference.", _NO_CULPRIT_ADVICE)
