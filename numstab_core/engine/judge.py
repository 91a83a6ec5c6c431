"""Turns an evaluation into findings and a verdict. Every command and page that runs a model asks this one judge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.engine.evaluate import BatchResult, Evaluation, evaluate
from numstab_core.engine.executable import Executable, Raised, Traceable
from numstab_core.engine.tracing.blame import Blame, assign_blame, harmful_overflows
from numstab_core.engine.tracing.op_findings import OpExplainer
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.engine.tracing.worst_batches import worst_batches
from numstab_core.numerics.formats import FP32
from numstab_core.results.run import Skipped
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_first, worst_verdict
from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.rules.coverage import UNREAD, Unread
from numstab_core.rules.outputs import (
    DOUBTFUL_REFERENCE,
    FAILED_GENERATION,
    OUTPUT,
    DoubtfulReference,
    FailedGeneration,
    OutputCase,
    verdict_by_error_size,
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
    findings: tuple[Finding, ...]  # beside what the rules for the output say
    unread: tuple[Skipped, ...]  # the parts of the model, the ops and the outputs that were not measured
    op_trace: OpTrace | None = None

    @property
    def verdict(self) -> Verdict:
        return worst_verdict([OUTPUT.verdict(self.output), verdict_of(self.findings), UNREAD.verdict(self._unknown)])

    @property
    def objections(self) -> tuple[Finding, ...]:
        """The findings that keep it from being safe whatever its output's figures are, the worst first."""
        serious = (finding for finding in self.findings if finding.is_serious)
        return worst_first([*serious, *UNREAD.findings(self._unknown)])

    @property
    def output_severity(self) -> Severity:
        """How bad the output's figures are by themselves."""
        return Severity.of(OUTPUT.verdict(self.output))

    def without_trace(self) -> "Judgement":
        """The same judgement without the values that its trace keeps in memory."""
        return replace(self, op_trace=None)

    @property
    def _unknown(self) -> Unread:
        return Unread([entry for entry in self.unread if entry.unread])


class BaselineCache:
    """Lets candidates with the same worst batches share a baseline. It keeps one, since each takes much memory."""

    def __init__(self) -> None:
        self._last: Baseline | None = None

    def baseline_for(self, model: Traceable, evaluation: Evaluation, batch_indices: Sequence[int]) -> Baseline:
        batches = [evaluation.batches[index] for index in batch_indices]
        if self._last and self._last.model is model and list(map(id, self._last.batches)) == list(map(id, batches)):
            return self._last
        self._last = None
        task = evaluation.task if model is evaluation.reference else evaluation.task.for_any_model()
        self._last = Baseline(model, task, batches)
        return self._last


def judge(
    evaluation: Evaluation,
    thresholds: Thresholds,
    *,
    unread: Sequence[Skipped] = (),
    explain: bool = False,
    baselines: BaselineCache | None = None,
    progress: Progress = silent,
) -> Judgement:
    """Give the verdict on a candidate. It is safe only if all of these hold:

    - its output, and its task's own measures, are within the thresholds;
    - it generates text wherever the reference does;
    - no weight, buffer or op leaves the format's range or comes near that, which a trace of its worst batches shows;
    - the reference itself does not overflow, or else the same holds against fp64;
    - nothing went unmeasured. `unread` is what the caller knows of that.

    With `explain`, the findings also name the ops that cause the output's error. The verdict is the same either way.
    """
    judging = _Judging(thresholds, tuple(unread), explain, baselines or BaselineCache(), progress)
    model = evaluation.candidate.traceable
    judgement = judging.judge(evaluation, model)
    if not model or not judgement.op_trace or model.reference_format is not FP32 or judgement.verdict is Verdict.UNSAFE:
        return judgement
    site = judgement.op_trace.run.overflow_in_reference()
    if site is None:
        return judgement
    try:
        return judging.judge(*_against_float64(evaluation, model))
    except NumstabError as error:
        return replace(judgement, findings=(*judgement.findings, doubt_about_reference(site, error)))


def verdict_so_far(evaluation: Evaluation, thresholds: Thresholds) -> Verdict:
    """What the output alone says of an evaluation that is still running. The judge may yet find it worse."""
    return OUTPUT.verdict(OutputCase(evaluation.outcome(), thresholds, evaluation.candidate.precision.name))


def doubt_about_reference(site: Site, error: NumstabError) -> Finding:
    """The finding for an op that overflows in fp32 too, where `error` kept fp64 from settling the matter."""
    return DOUBTFUL_REFERENCE.choose(DoubtfulReference(site, str(error)))


def _against_float64(evaluation: Evaluation, model: Traceable) -> tuple[Evaluation, Traceable]:
    """Evaluate the same candidate against the reference in fp64. `model` is the candidate at full precision."""
    wide_model = model.in_float64(evaluation.batches)
    reference: Executable = evaluation.reference
    if reference is model:
        reference = wide_model
    elif isinstance(reference, Traceable):
        reference = reference.in_float64(evaluation.batches)
    (again,) = evaluate(reference, [evaluation.candidate], evaluation.task, evaluation.batches, align=evaluation.align)
    return again, wide_model


@dataclass(frozen=True)
class _Judging:
    """The arguments of `judge`, which may have to rule twice: against fp32, and then against fp64."""

    thresholds: Thresholds
    unread: tuple[Skipped, ...]
    explain: bool
    baselines: BaselineCache
    progress: Progress

    def judge(self, evaluation: Evaluation, model: Traceable | None) -> Judgement:
        """Rule on an evaluation. `model` is its candidate at full precision."""
        if model and not evaluation.results:
            return self._by_tracing_all(evaluation, model)
        judgement = self._by_the_output(evaluation)
        # Without `explain`, a trace is only run where it could change the verdict.
        is_finite_in_fp32 = evaluation.candidate.precision.narrow is FP32 and not evaluation.highest_peaks()
        if not self.explain and (is_finite_in_fp32 or judgement.verdict is Verdict.UNSAFE):
            return judgement
        if model is None:
            return _with_unknown_ranges(judgement, "its ops cannot be seen")
        batch_indices = sorted(worst_batches(evaluation, self.thresholds.min_headroom_bits))
        try:
            baseline = self.baselines.baseline_for(model, evaluation, batch_indices)
        except NumstabError as error:
            if model is evaluation.reference:
                raise
            return _with_unknown_ranges(judgement, str(error).rstrip("."))
        run = self._trace(baseline, evaluation).with_peaks(evaluation.highest_peaks())
        return self._with_trace(judgement, baseline, run, batch_indices)

    def _by_tracing_all(self, evaluation: Evaluation, model: Traceable) -> Judgement:
        """Rule on an evaluation from `evaluate_while_tracing`, whose scores are the trace's own."""
        batch_indices = list(range(len(evaluation.batches)))
        baseline = self.baselines.baseline_for(model, evaluation, batch_indices)
        run = self._trace(baseline, evaluation)
        if run.raised and len(batch_indices) > 1:  # the trace has stopped there, and says nothing of the other batches
            (separately,) = evaluate(model, [evaluation.candidate], evaluation.task, evaluation.batches, generate=False)
            results = separately.results
        else:
            results = [BatchResult(metrics, run.raised, peaks={}, cost=None) for metrics in run.batch_metrics]
        return self._with_trace(self._by_the_output(replace(evaluation, results=results)), baseline, run, batch_indices)

    def _by_the_output(self, evaluation: Evaluation) -> Judgement:
        return Judgement(
            evaluation=evaluation,
            output=OutputCase(evaluation.outcome(), self.thresholds, evaluation.candidate.precision.name),
            findings=_generation_findings(evaluation),
            unread=(*self.unread, *_unmeasured_outputs(evaluation)),
        )

    def _trace(self, baseline: Baseline, evaluation: Evaluation) -> TracedRun:
        return baseline.trace(evaluation.candidate.precision, stage_progress(self.progress, 0.1, 0.8))

    def _with_trace(
        self, judgement: Judgement, baseline: Baseline, run: TracedRun, batch_indices: list[int]
    ) -> Judgement:
        """Add what a trace of those batches shows."""
        output = replace(judgement.output, first_non_finite=baseline.first_non_finite)
        if not run.outcome.scored:
            output = replace(output, outcome=replace(run.outcome, extent=output.outcome.extent))

        self.progress(0.85, "confirming suspects")
        experiment = partial(baseline.round_only, run.precision)
        if self.explain:
            blame = assign_blame(run, verdict_by_error_size(output) is Verdict.SAFE, experiment)
            findings = OpExplainer(run).all_findings(blame, output)
        else:
            blame = Blame(overflows=harmful_overflows(run.ops, run.outcome, experiment))
            findings = OpExplainer(run).range_findings(blame, output)
        return replace(
            judgement,
            output=output,
            findings=(*findings, *judgement.findings),
            unread=(*judgement.unread, *run.unmeasured),
            op_trace=OpTrace(batch_indices, baseline, run, blame),
        )


def _with_unknown_ranges(judgement: Judgement, reason: str) -> Judgement:
    unknown = Skipped("The range of the candidate's values", reason, unread=1)
    return replace(judgement, unread=(*judgement.unread, unknown))


def _generation_findings(evaluation: Evaluation) -> tuple[Finding, ...]:
    """A finding if the candidate raises when it generates text, although its forward pass works."""
    failure = evaluation.generation.candidate if evaluation.generation else None
    if not isinstance(failure, Raised) or not evaluation.outcome().scored:
        return ()
    return (
        FAILED_GENERATION.choose(FailedGeneration(failure.site, failure.text, evaluation.candidate.precision.name)),
    )


def _unmeasured_outputs(evaluation: Evaluation) -> list[Skipped]:
    """The outputs that only one side gives. Ports often leave out BERT's pooler, which few use."""
    missing = sorted({name for result in evaluation.results for name in result.missing_outputs})
    reason = "only the reference gives this output"
    unmeasured = [Skipped(name, reason, unread=int(name != "pooler_output")) for name in missing]
    if evaluation.task.generated_batches is None:  # the task is judged by the text that both sides generate
        generation = evaluation.generation
        if generation is None:
            unmeasured.append(Skipped("The generated text", "one of the two models cannot generate", unread=1))
        elif isinstance(generation.reference, Raised):
            reason = f"the reference raises {generation.reference.text.rstrip('.')}"
            unmeasured.append(Skipped("The generated text", reason, unread=1))
    return unmeasured
