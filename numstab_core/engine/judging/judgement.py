"""What the judge gives: the checks, the findings and the verdict on one candidate."""

from dataclasses import dataclass, replace

from numstab_core.engine.evaluate import Evaluation
from numstab_core.engine.tracing.blame import Blame
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.results.checks import Check, all_passed, held_against
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Finding, verdict_of, worst_first, worst_verdict
from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.rules.coverage import unknown_findings
from numstab_core.rules.outputs import (
    OUTPUT,
    OutputCase,
)


@dataclass(frozen=True)
class OpTrace:
    """The candidate, traced op by op on its worst batches."""

    batch_indices: list[int]
    baseline: Baseline
    run: TracedRun
    blame: Blame


@dataclass(frozen=True)
class Judgement:
    """What the judge says of one candidate."""

    evaluation: Evaluation  # against fp64, if the fp32 reference could not be trusted
    output: OutputCase  # its figures, with the limits that apply to them
    checks: tuple[Check, ...]
    findings: tuple[Finding, ...]  # beside what the rules for the output say
    unread: tuple[Skipped, ...]  # the parts of the model, the ops and the outputs that were not measured
    op_trace: OpTrace | None = None

    @property
    def verdict(self) -> Verdict:
        """It is safe only if every check has passed. The findings say whether it is worse than risky."""
        by_checks = Verdict.SAFE if all_passed(self.checks) else Verdict.RISKY
        return worst_verdict([by_checks, OUTPUT.verdict(self.output), verdict_of(self.findings)])

    @property
    def objections(self) -> tuple[Finding, ...]:
        """The findings that keep it from being safe whatever its output's figures are, the worst first."""
        serious = (finding for finding in self.findings if finding.is_serious)
        return worst_first([*serious, *unknown_findings(self.unread)])

    @property
    def output_severity(self) -> Severity:
        """How bad the output's figures are by themselves."""
        return Severity.of(OUTPUT.verdict(self.output))

    def with_findings(self, *findings: Finding) -> "Judgement":
        """The judgement with an analysis's own findings too, which can only make its checks worse."""
        return replace(self, checks=held_against(self.checks, findings), findings=(*self.findings, *findings))

    def without_trace(self) -> "Judgement":
        """The same judgement without the values that its trace keeps in memory."""
        return replace(self, op_trace=None)
