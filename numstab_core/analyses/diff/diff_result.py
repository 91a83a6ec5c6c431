"""Makes the Run of a diff, from its outputs and from what its modules or nodes have shown."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from numstab_core.analyses.diff.model_pair import ModelPair
from numstab_core.analyses.trace.details.diffusion_details import diffusion_details
from numstab_core.engine.judging.checking import inputs_text
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.checks import held_against
from numstab_core.results.details import CompareDetails, OutputScore, SamplerGap, Unmatched
from numstab_core.results.outputs.outcome import CHANGED_INTEGERS
from numstab_core.results.outputs.slices import SliceMeasure
from numstab_core.results.run import Run
from numstab_core.results.showing.figures import score_text
from numstab_core.results.skipped import Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, verdict_of, worst_verdict
from numstab_core.results.vocabulary import RunKind, Status, Verdict
from numstab_core.results.wording import module_text
from numstab_core.rules import ports
from numstab_core.rules.coverage import unknown_findings, with_coverage
from numstab_core.rules.outputs import OUTPUT, shortfalls
from numstab_core.rules.rule import Location

# The kinds of finding that say that the two models part at a module.
_DIVERGENCES = (ports.other_mathematics.kind, ports.fewer_bits.kind, ports.overflows.kind)


@dataclass(frozen=True)
class Explanation:
    """What comparing the two models' modules or nodes has shown."""

    rows: Sequence[dict[str, Any]] = ()
    findings: Sequence[Finding] = ()
    evidence: tuple[str, ...] = ()
    unread: tuple[Skipped, ...] = ()
    unmatched: Sequence[Unmatched] = ()
    has_failed: bool = False  # the modules could not be compared
    compared_every_part: bool = True  # so that without a finding, nothing computes anything else
    sampler_gap: SamplerGap | None = None


def diff_result(model: LoadedModel, pair: ModelPair, judgement: Judgement, explanation: Explanation) -> Run:
    outcome = judgement.output.outcome
    first_divergence = next((finding.name for finding in explanation.findings if finding.kind in _DIVERGENCES), None)
    is_explained = first_divergence is not None or explanation.has_failed
    is_explained |= pair.own_files.comparison.changes_the_run
    own_findings = (*_part_findings(judgement, pair), *explanation.findings)
    findings = (
        *own_findings,
        *_range_findings(judgement, pair, explanation),
        *_output_findings(judgement, pair, explanation, is_explained),
    )
    device = model.executable.device_name
    evidence = (
        f"{outcome.extent}, against the reference in fp32, on {'CPU' if device == 'cpu' else device}.",
        inputs_text(judgement.evaluation),
        *explanation.evidence,
        *pair.own_files.notes,
        *model.notes,
        "Other inputs were not checked.",
    )
    details = CompareDetails(
        first_divergence=first_divergence,
        unmatched=list(explanation.unmatched),
        output=OutputScore.of(outcome),
        sampler_gap=explanation.sampler_gap,
        candidate_bytes=pair.candidate.size,
        diffusion=diffusion_details(model, judgement.evaluation),
        made_up=model.has_made_up_inputs,
        checks=list(held_against(judgement.checks, [*own_findings, *unknown_findings(explanation.unread)])),
    )
    run = Run(
        kind=RunKind.COMPARE,
        source=pair.title,
        table=from_rows(explanation.rows),
        verdicts={pair.format: worst_verdict([judgement.verdict, verdict_of(findings)])},
        findings=findings,
        evidence=" ".join(evidence),
        skipped=tuple(dict.fromkeys((*judgement.unread, *explanation.unread))),
        thresholds=judgement.output.thresholds,
        details=details.as_dict(),
    )
    return with_coverage(run)


def _part_findings(judgement: Judgement, pair: ModelPair) -> list[Finding]:
    """A finding for each of the candidate's tokenizer, processor and settings that is not the reference's."""
    return [
        ports.PORT_PART.choose(
            ports.PortPart(
                location=Location(format=pair.format),
                difference=difference,
                severity=judgement.output_severity,
                status=judgement.output.outcome.status,
                figures=_figures_text(judgement),
            )
        )
        for difference in pair.own_files.comparison.differences
    ]


def _range_findings(judgement: Judgement, pair: ModelPair, explanation: Explanation) -> list[Finding]:
    """What the judge holds against the candidate, each under the name of its module's row.

    A module that the comparison has found just as bad needs no second finding.
    """
    said = {(finding.module, finding.severity) for finding in explanation.findings}
    return [
        replace(finding, name=finding.module, format=pair.format)
        for finding in judgement.findings
        if finding.is_serious and (finding.module, finding.severity) not in said
    ]


def _output_findings(
    judgement: Judgement, pair: ModelPair, explanation: Explanation, is_explained: bool
) -> list[Finding]:
    """At most one finding, for an output whose error no module accounts for."""
    outcome = judgement.output.outcome
    if outcome.status is Status.REFERENCE_NOT_FINITE:
        return [replace(OUTPUT.choose(judgement.output), format=pair.format)]
    if outcome.status is Status.OTHER_SHAPE and pair.own_files.comparison.changes_the_run:
        return []
    worst_row = max(explanation.rows, key=_harm_of_row, default=None)
    other_metrics = {name: metric for name, metric in outcome.metrics.items() if name != CHANGED_INTEGERS}
    other_slices = tuple(part for part in outcome.slices if part.measure is not SliceMeasure.CHANGED)
    without_integers = replace(outcome, metrics=other_metrics, slices=other_slices)
    case = ports.PortOutput(
        location=Location(format=pair.format),
        severity=judgement.output_severity,
        status=outcome.status,
        figures=_figures_text(judgement),
        is_explained=is_explained,
        is_quantised=bool(pair.candidate.quantised_in) and pair.format not in ("fp32", *MODEL_FORMATS),
        worst=module_text(worst_row["name"]) if worst_row else "",
        only_integers_differ=OUTPUT.verdict(replace(judgement.output, outcome=without_integers)) is Verdict.SAFE,
        clears_all=explanation.compared_every_part,
    )
    return list(ports.PORT_OUTPUT.findings(case))[:1]


def _harm_of_row(row: dict[str, Any]) -> tuple[float, float]:
    """Orders rows by their share of the output's error where that is known, and else by their own error."""
    share = 0.0 if math.isnan(row["share"]) else row["share"]
    return share, math.inf if math.isnan(row["sqnr_db"]) else -row["sqnr_db"]


def _figures_text(judgement: Judgement) -> str:
    """What the candidate's output is like, as part of a sentence."""
    outcome = judgement.output.outcome
    raised = judgement.evaluation.first_raised()
    if raised:
        return f"it raises {raised.text.rstrip('.')}"
    text = score_text(OutputScore.of(outcome), {})
    if outcome.shapes:
        text += ", {} for the reference's {}".format(*outcome.shapes)
    beyond = shortfalls(judgement.output)
    if beyond:
        text += f". {beyond[0].rstrip('.')}"
    return text
