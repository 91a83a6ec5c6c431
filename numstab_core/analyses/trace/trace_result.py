"""Traces one candidate op by op on a few batches, and makes its Run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from numstab_core.analyses.trace.backward_pass import BackwardPass, trace_backward
from numstab_core.analyses.trace.calibration import CalibratedScheme
from numstab_core.analyses.trace.data_details import data_details
from numstab_core.analyses.trace.layer_findings import LayerExplainer
from numstab_core.analyses.trace.op_table import tabulate
from numstab_core.analyses.trace.tried_advice import with_tried_advice
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.engine.baseline import Baseline, TracedRun
from numstab_core.engine.blame import Blame, assign_blame
from numstab_core.engine.evaluate import Sweep
from numstab_core.engine.op_findings import Explainer
from numstab_core.engine.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.engine.schemes import activations_name
from numstab_core.models.sources.subject import EvalSet, GraphSubject
from numstab_core.models.tasks.generated_text import Writer
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import DataDetails, OutputScore, SchemeDetails, TraceDetails
from numstab_core.results.outcome import Outcome
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds, verdict_of, worst_first, worst_verdict
from numstab_core.results.vocabulary import Recipe, RunKind, Severity, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.outputs import OUTPUT, Output, by_size_of_error
from numstab_core.rules.running.layer_causes import of_a_scheme


@dataclass(frozen=True)
class Overall:
    """The candidate on all of the subject's batches, where the baseline has only some."""

    swept: Sweep
    blamed: Sequence[int]  # the places of the baseline's batches


def trace_precision(
    subject: EvalSet,
    baseline: Baseline,
    precision: Precision,
    thresholds: Thresholds,
    backward: bool = False,
    progress: Progress = silent,
    overall: Overall | None = None,
    writer: Writer | None = None,
    quantised: CalibratedScheme | None = None,
) -> Run:
    """The four stages of a trace: run the candidate, blame its ops, put that into words, and tabulate."""
    runner, activity = baseline.runner, f"Running {name_of(precision, quantised)}"

    def experiment(ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        progress(0.85, f"{activity}: confirming suspects")
        return baseline.round_only(precision, ops, clip)

    trial = baseline.trace(precision, part_of(progress, 0.1, 0.8, activity))
    tallies, outcome, generated = trial.tallies, trial.outcome, None
    if overall:
        trial, tallies = trial.with_peaks(overall.swept.highest_peaks()), overall.swept.tallies
        pooled = subject.task.outcome(tallies)
        outcome = pooled if outcome.scored else replace(outcome, extent=pooled.extent)
    if writer:
        progress(0.8, f"{activity}: writing text")
        outcome, generated = writer.add_to(outcome, precision)
    output = Output(outcome, thresholds, precision.name, baseline.first_non_finite)

    blame = assign_blame(trial, by_size_of_error(output) is Verdict.SAFE, experiment)

    explainer, back = Explainer(trial), BackwardPass()
    findings = explainer.forward_findings(blame, output)
    progress(0.9, f"{activity}: trying remedies")
    if not quantised:
        findings = with_tried_advice(findings, baseline, trial, output)
    else:
        findings = [of_a_scheme(finding, precision.name) for finding in findings]
        findings[:0] = LayerExplainer(quantised, trial, blame, baseline.run).findings(
            Severity.of(by_size_of_error(output))
        )
    if backward := backward and not trial.raised:
        progress(0.9, f"{activity}: the backward pass")
        back = trace_backward(runner, subject.task, explainer, thresholds, findings)
        findings += filter(None, [back.finding])

    verdict = worst_verdict([OUTPUT.verdict(output), verdict_of(findings)])
    data = data_details(subject, tallies, overall.blamed if overall else range(len(tallies)), output, verdict)
    scheme = _scheme_details(quantised, blame) if quantised else None
    about, is_graph = (Recipe(precision.recipe), runner.device_name), isinstance(subject, GraphSubject)
    run = Run(
        RunKind.TRACE,
        subject.label,
        tabulate(trial, blame, back.gradients, findings, runner.reference_format, runner.numbered_classes()),
        {precision.name: verdict},
        worst_first(findings),
        _evidence(subject, baseline, trial, outcome, data, backward, quantised),
        (*subject.unread, *trial.unmeasured),
        thresholds=thresholds,
        details=TraceDetails(
            *about, OutputScore.of(outcome), back.score, back.scales, generated, data, scheme, is_graph
        ).as_dict(),
    )
    return with_coverage(run)


def name_of(precision: Precision, quantised: CalibratedScheme | None) -> str:
    """Such as "cast fp16" or "W4A16"."""
    name = quantised.asked.title if quantised else precision.format
    return f"{precision.recipe} {name}" if precision.format in MODEL_FORMATS else name


def _scheme_details(quantised: CalibratedScheme, blame: Blame) -> SchemeDetails:
    scheme, shares = quantised.asked.scheme, Counter[str]()
    for op, share in blame.shares.items():
        if op.layer:
            weights, inputs = op.layer.split(share)
            shares.update({"weights": weights, "activations" if op.layer.weights else "kv_cache": inputs})
    activations, cache = (activations_name(own) if own else None for own in (scheme.activations, scheme.kv_cache))
    return SchemeDetails(
        quantised.asked.title, scheme.weights.name, activations, cache, list(quantised.asked.keep), dict(+shares)
    )


def _evidence(
    subject: EvalSet,
    baseline: Baseline,
    trial: TracedRun,
    outcome: Outcome,
    data: DataDetails,
    backward: bool,
    quantised: CalibratedScheme | None,
) -> str:
    extent, runner = f"{outcome.extent}, {counted(len(trial.ops), 'op')}", baseline.runner
    parts = [f"{extent}, against {runner.reference_format.name}, {runner.place(trial.precision)}."]
    if quantised:
        idle = trial.precision.layers.keys() - {op.layer.name for op in trial.ops if op.layer}
        parts += quantised.notes
        parts += [f"The traced inputs never reach {counted(len(idle), 'layer')}, such as {min(idle)}."] if idle else []
    if (blamed := len(data.blamed)) < data.batches:
        traced = "ops and gradients" if backward else "ops"
        parts.append(f"The verdict and the peaks cover all {data.batches:,} batches.")
        parts.append(f"The {traced} were traced on the worst {blamed if blamed > 1 else 'one'}.")
    parts += [*subject.notes, *outcome.extent.notes]
    if trial.unmeasured:
        parts.append(
            f"{counted(len(trial.unmeasured), 'op')} could not be measured, such as {trial.unmeasured[0].name}."
        )
    if not baseline.differentiable:
        parts.append("There are no gradients, so the shares come from rounding groups of ops.")
    parts.append("Other inputs were not checked." if backward else "Gradients and other inputs were not checked.")
    return " ".join(parts)
