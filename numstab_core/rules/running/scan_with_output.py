"""A scan's verdicts once its model has been run: the output decides for every tensor that reaches it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import pandas as pd
from msgspec.structs import replace as with_fields

from numstab_core.base.phrases import listed
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import OutputScore, ScanDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_first
from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.results.wording import sqnr_text
from numstab_core.rules.outputs import OUTPUT, OutputCase, failure_text, kl_severity, shortfalls, sqnr_severity
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.stored import cast_rules

Harms = Mapping[str, Mapping[str, float]]  # by tensor and format

_MOST_NAMED = 3
_SETTLED_BY_THE_RUN = "The model was run in this format, so go by its output."


@dataclass(frozen=True)
class FormatResult:
    """A run of the model in one format."""

    score: OutputScore
    findings: tuple[Finding, ...]
    left_wide: tuple[str, ...] = ()  # the tensors that were not rounded, as no tool would quantise them


@dataclass(frozen=True)
class Rounded:
    """A run in fp32, with the weights rounded to a format."""

    output: OutputCase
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
    outcome = case.output.outcome
    format = case.output.format
    if not outcome.scored:
        effect = f"is enough to {failure_text(outcome)}"
    elif outcome.kl is None:
        effect = f"leaves the output with {sqnr_text(outcome.sqnr_db)}"
    else:
        effect = f"moves the predictions by a KL of {outcome.kl:.2g}, and changes {1 - (outcome.top1 or 0):.0%} of them"
    sentences = [f"Rounding the weights to {format} {effect}."]
    sentences += shortfalls(case.output)
    worst = sorted(case.harms, key=lambda name: -case.harms[name][format])[:_MOST_NAMED]
    if worst:
        sentences.append(f"By estimate, most harm comes from {listed(worst)}.")
    return FindingText(" ".join(sentences), "Try a mix that keeps those wider, and measure it.")


def judge_by_output(
    run: Run, tried: Mapping[str, FormatResult], harms: Harms, logits: bool, evidence: str, made_up: bool = False
) -> Run:
    """Give a scan the verdicts of its model's output, in the formats that were `tried`.

    What stored values condemn stays condemned, and so does any doubt about a tensor that the run never reached.
    """
    tried = {format: result for format, result in tried.items() if format in run.verdicts}
    if not tried:
        return run
    left_wide = {(name, format) for format, result in tried.items() for name in result.left_wide}
    findings = [finding for result in tried.values() for finding in result.findings]
    for finding in run.findings:
        if (finding.name, finding.format) in left_wide:
            continue
        is_settled = finding.severity == Severity.RISKY and finding.format in tried and finding.name in harms
        if not is_settled:
            findings.append(finding)
        elif finding.kind != cast_rules.coarse.kind:  # which only said that a run was needed
            findings.append(replace(finding, severity=Severity.INFO, advice=_SETTLED_BY_THE_RUN))
    outputs = {format: result.score for format, result in tried.items()}
    return replace(
        run,
        table=_with_harm(run, tried, harms, logits, left_wide),
        verdicts={format: verdict_of(findings, format) for format in run.verdicts},
        findings=worst_first(findings),
        evidence=f"{_how_it_was_run(tried)} {evidence} {run.evidence}",
        details=with_fields(ScanDetails.of(run), outputs=outputs, made_up=made_up).as_dict(),
    )


def _how_it_was_run(tried: Mapping[str, FormatResult]) -> str:
    ways = []
    cast = [format for format in tried if format in MODEL_FORMATS]
    if cast:
        ways.append(f"cast whole to {listed(cast)}")
    quantised = [format for format in tried if format not in MODEL_FORMATS]
    if quantised:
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
    """The verdict on an output with this much harm, which is a KL for logits, and else the error's relative energy."""
    if logits:
        return kl_severity(harm, thresholds).verdict
    return sqnr_severity(-10 * math.log10(harm) if harm else math.inf, thresholds).verdict
