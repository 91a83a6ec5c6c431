"""A scan's verdicts once its model has been run: the output decides for every tensor that reaches it."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from msgspec.structs import replace as with_fields

from numstab_core.base.phrases import listed
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import OutputScore, ScanDetails
from numstab_core.results.outcome import Outcome
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_first
from numstab_core.results.vocabulary import Severity, Status, Verdict
from numstab_core.results.wording import sqnr_text
from numstab_core.rules import stored_tensors
from numstab_core.rules.outputs import OUTPUT, Output, failure_text
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.task_measures import beyond_limits

Harms = Mapping[str, Mapping[str, float]]  # by tensor and format

_MOST_NAMED = 3
_NOT_RUN = re.compile(rf" (?:Weights|Stored tensors) {re.escape(stored_tensors.NOT_RUN)}")


@dataclass(frozen=True)
class FormatResult:
    """A run of the model in one format."""

    score: OutputScore
    findings: tuple[Finding, ...]
    left_wide: tuple[str, ...] = ()  # the tensors that were not rounded, as no tool would quantise them


@dataclass(frozen=True)
class Rounded:
    """A run in fp32, with the weights rounded to a format."""

    output: Output
    harms: Harms

    @property
    def location(self) -> Location:
        return self.output.location


ROUNDED: RuleTable[Rounded] = RuleTable()


@ROUNDED.rule(
    "output",
    lambda case: Severity(OUTPUT.verdict(case.output)),
    when=lambda case: OUTPUT.verdict(case.output) is not Verdict.SAFE,
    basis="The rules for any model's output.",
)
def harmed_output(case: Rounded) -> FindingText:
    outcome, format = case.output.outcome, case.output.format
    if not outcome.scored:
        effect = f"is enough to {failure_text(outcome)}"
    elif outcome.kl is None:
        effect = f"leaves the output with {sqnr_text(outcome.sqnr_db)}"
    else:
        effect = f"moves the predictions by a KL of {outcome.kl:.2g}, and changes {1 - (outcome.top1 or 0):.0%} of them"
    beyond = "".join(f" {each.sentence}" for each in beyond_limits(outcome.metrics, case.output.thresholds))
    worst = sorted(case.harms, key=lambda name: -case.harms[name][format])[:_MOST_NAMED]
    return FindingText(
        f"Rounding the weights to {format} {effect}.{beyond} By estimate, most harm comes from {listed(worst)}.",
        "Try a mix that keeps those wider, and measure it.",
    )


def judge_by_output(run: Run, tried: Mapping[str, FormatResult], harms: Harms, logits: bool, evidence: str) -> Run:
    """What stored values condemn stays condemned, and so does any doubt about a tensor that the run never reached."""
    if not (tried := {format: found for format, found in tried.items() if format in run.verdicts}):
        return run
    findings = [finding for found in tried.values() for finding in found.findings]
    left_wide = {(name, format) for format, result in tried.items() for name in result.left_wide}
    for finding in run.findings:
        if (finding.name, finding.format) in left_wide:
            continue
        if finding.severity != Severity.RISKY or finding.format not in tried or finding.name not in harms:
            findings.append(finding)
        elif finding.kind != stored_tensors.coarse.kind:
            advice = finding.advice.removesuffix(stored_tensors.NEEDS_A_RUN_ADVICE).strip()
            findings.append(replace(finding, severity=Severity.INFO, advice=advice))
    outputs = {format: found.score for format, found in tried.items()}
    return replace(
        run,
        table=_with_harm(run, tried, harms, logits, left_wide),
        verdicts={format: verdict_of(findings, format) for format in run.verdicts},
        findings=worst_first(findings),
        evidence=f"{_how_it_was_run(tried)} {evidence} {_NOT_RUN.sub('', run.evidence)}",
        details=with_fields(ScanDetails.of(run), outputs=outputs).as_dict(),
    )


def _how_it_was_run(tried: Mapping[str, FormatResult]) -> str:
    ways = []
    if cast := [format for format in tried if format in MODEL_FORMATS]:
        ways.append(f"cast whole to {listed(cast)}")
    if quantised := [format for format in tried if format not in MODEL_FORMATS]:
        ways.append(f"in fp32 with its layers' weights, but no embedding or head, rounded to {listed(quantised)}")
    return f"The verdicts rest on the model's output: it was run {', and '.join(ways)}. Other inputs were not checked."


def _with_harm(
    run: Run, tried: Mapping[str, FormatResult], harms: Harms, logits: bool, left_wide: Collection[tuple[str, str]]
) -> pd.DataFrame:
    """The table with each row's estimated harm, and its verdict by that, which is never worse than its format's."""
    format_verdicts = {format: verdict_of(result.findings) for format, result in tried.items()}
    row_harms, verdicts, exemptions = [], [], []
    for name, format, is_exempt, verdict in run.table[["name", "format", "exempt", "verdict"]].itertuples(index=False):
        harm = math.nan
        if (name, format) in left_wide:
            is_exempt, verdict = True, Verdict.SAFE
        elif name in harms and format in tried and not is_exempt:
            harm = harms[name][format]
            if verdict != Verdict.UNSAFE:
                by_harm = _verdict_of_harm(harm, logits, run.thresholds)
                verdict = min(by_harm, format_verdicts[format], key=lambda verdict: verdict.rank)
        row_harms.append(harm)
        verdicts.append(str(verdict))
        exemptions.append(is_exempt)
    return run.table.assign(harm=row_harms, verdict=pd.array(verdicts, "str"), exempt=exemptions)


def _verdict_of_harm(harm: float, logits: bool, thresholds: Thresholds) -> Verdict:
    with np.errstate(divide="ignore"):
        outcome = Outcome(Status.SCORED, -10 * np.log10(harm), harm if logits else None, noise=None if logits else harm)
    return OUTPUT.verdict(Output(outcome, thresholds, ""))
