"""Runs what a trace's first finding would advise, so that the advice can say whether it works."""

from dataclasses import replace

from numstab_core.engine.baseline import Baseline, TracedRun
from numstab_core.engine.module_names import inside
from numstab_core.engine.precision import expand_recipe
from numstab_core.numerics.formats import MODEL_FORMATS, Format
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.outcome import Outcome
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Status, Verdict
from numstab_core.rules.outputs import Output, by_size_of_error
from numstab_core.rules.running.causes import CAUSES
from numstab_core.rules.running.remedies import TriedRemedies


def with_tried_advice(findings: list[Finding], baseline: Baseline, trial: TracedRun, output: Output) -> list[Finding]:
    """On the batches that were traced."""
    first = next((finding for finding in findings if finding.is_serious and finding.op), None)
    if first is None or output.outcome.status is Status.REFERENCE_NOT_FINITE:
        return findings

    def is_safe(outcome: Outcome) -> bool:
        return by_size_of_error(replace(output, outcome=outcome)) is Verdict.SAFE

    precision, keeping_helps = trial.precision, None
    if (
        first.kind in {rule.kind for rule in CAUSES.rules} - {"constant"}
        and not is_safe(trial.outcome)
        and first.module
    ):
        others = [op for op in trial.ops if op.inexact and not inside(op.site.module, first.module)]
        keeping_helps = is_safe(baseline.round_only(precision, others))
    other = None
    if precision.format in MODEL_FORMATS:
        swapped = expand_recipe(precision.recipe, next(name for name in MODEL_FORMATS if name != precision.format))
        other = swapped.format if _has_room(trial, swapped.narrow, output) and is_safe(baseline.run(swapped)) else None
    tried = replace(first, advice=f"{first.advice} {TriedRemedies(other, keeping_helps).advice}".strip())
    return [tried if finding is first else finding for finding in findings]


def _has_room(trial: TracedRun, format: Format, output: Output) -> bool:
    narrow = trial.precision.narrow
    peak = max((trial.peak(op) for op in trial.ops if op.format == narrow), default=0.0)
    return format.largest > narrow.largest or headroom_bits(peak, format) > output.thresholds.min_headroom_bits
