"""Turns an evaluation into checks, findings and a verdict. Every command and page that runs a model asks this judge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.engine.evaluate import BatchResult, Evaluation, evaluate, measure
from numstab_core.engine.executable import Executable, MayBeRounded, Raised, Traceable
from numstab_core.engine.growth import Growth, growing_past, has_less_range
from numstab_core.engine.reach import reach_of
from numstab_core.engine.tracing.blame import Blame, assign_blame, harmful_overflows
from numstab_core.engine.tracing.op_findings import OpExplainer
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.engine.tracing.worst_batches import worst_batches
from numstab_core.numerics.formats import FP32
from numstab_core.results.checks import Check, all_passed, held_against
from numstab_core.results.run import Skipped
from numstab_core.results.sites import Site
from numstab_core.results.slices import OutputSlice
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_first, worst_verdict
from numstab_core.results.vocabulary import Severity, Verdict
from numstab_core.rules import checks
from numstab_core.rules.coverage import unknown_findings
from numstab_core.rules.outputs import (
    DOUBTFUL_REFERENCE,
    FAILED_GENERATION,
    OUTPUT,
    ROUNDED_REFERENCE,
    DoubtfulReference,
    FailedGeneration,
    OutputCase,
    RoundedReference,
    verdict_by_error_size,
)
from numstab_core.rules.running.reach import REACH, Reach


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


class BaselineCache:
    """Lets candidates with the same worst batches share a baseline. It keeps one, since each takes much memory."""

    def __init__(self) -> None:
        self._last: Baseline | None = None
        self._focus: OutputSlice | None = None

    def baseline_for(
        self, model: Traceable, evaluation: Evaluation, batch_indices: Sequence[int], focus: OutputSlice | None = None
    ) -> Baseline:
        batches = [evaluation.batches[index] for index in batch_indices]
        last = self._last
        is_alike = last and last.model is model and list(map(id, last.batches)) == list(map(id, batches))
        if last and is_alike and focus is self._focus:
            return last
        self._last = last = None
        task = evaluation.task if model is evaluation.reference else evaluation.task.for_any_model()
        if focus:
            task = task.focused_on(focus, evaluation.batches[focus.batch])
        self._last = Baseline(model, task, batches)
        self._focus = focus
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
    """Give the verdict on a candidate. It is safe only if all six checks of rules/checks.py pass.

    `unread` is what the caller could not read of the two models. With `explain`, the findings also name the ops that
    cause the output's error. The verdict is the same either way.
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
        return judging.concluded(
            judgement.evaluation, judgement.output, judgement.op_trace, doubt=doubt_about_reference(site, error)
        )


def inputs_text(evaluation: Evaluation) -> str:
    """A sentence on how many inputs an evaluation has, and on the size of the largest."""
    task = evaluation.task
    return checks.inputs_text(len(evaluation.batches), task.size_text(task.largest_of(evaluation.batches)))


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
        output = self._output_of(evaluation)
        # Without `explain`, a trace is only run where it could change the verdict.
        if not self.explain and evaluation.candidate.precision.narrow is FP32 and not evaluation.highest_peaks():
            return self.concluded(
                evaluation, output, _NoTrace.NOT_NEEDED if output.outcome.scored else _NoTrace.TOO_LATE
            )
        if not self.explain and OUTPUT.verdict(output) is Verdict.UNSAFE:
            return self.concluded(evaluation, output, _NoTrace.TOO_LATE)
        if model is None:
            return self.concluded(evaluation, output, _unknown_ranges("its ops cannot be seen"))
        focus = self._focus_for(output)
        batch_indices = sorted(worst_batches(evaluation, self.thresholds.min_headroom_bits, focus))
        try:
            baseline = self.baselines.baseline_for(model, evaluation, batch_indices, focus)
        except NumstabError as error:
            if model is evaluation.reference:
                raise
            return self.concluded(evaluation, output, _unknown_ranges(str(error).rstrip(".")))
        run = self._trace(baseline, evaluation).with_peaks(evaluation.highest_peaks())
        return self._with_trace(evaluation, output, baseline, run, batch_indices)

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
        evaluation = replace(evaluation, results=results, weight_use=run.weight_use)
        output = self._output_of(evaluation)
        if self._focus_for(output):  # only now is it known where to look
            del baseline, run
            return self.judge(evaluation, model)
        return self._with_trace(evaluation, output, baseline, run, batch_indices)

    def _output_of(self, evaluation: Evaluation) -> OutputCase:
        return OutputCase(evaluation.outcome(), self.thresholds, evaluation.candidate.precision.name)

    def _focus_for(self, output: OutputCase) -> OutputSlice | None:
        """The slice in which to look for the blame, if the whole output would hide it."""
        return output.hidden_slice if self.explain else None

    def _trace(self, baseline: Baseline, evaluation: Evaluation) -> TracedRun:
        return baseline.trace(evaluation.candidate.precision, stage_progress(self.progress, 0.1, 0.8))

    def _with_trace(
        self, evaluation: Evaluation, output: OutputCase, baseline: Baseline, run: TracedRun, batch_indices: list[int]
    ) -> Judgement:
        """Rule with what a trace of those batches shows."""
        output = replace(output, first_non_finite=baseline.first_non_finite)
        if not run.outcome.scored:
            output = replace(output, outcome=replace(run.outcome, extent=output.outcome.extent))
        self.progress(0.85, "confirming suspects")
        experiment = partial(baseline.round_only, run.precision)
        if self.explain:
            blame = assign_blame(run, verdict_by_error_size(output) is Verdict.SAFE, experiment)
        else:
            blame = Blame(overflows=harmful_overflows(run.ops, run.outcome, experiment))
        if output.outcome.scored and not blame.overflows:
            run = replace(run, growths=_growths(evaluation, run))
        return self.concluded(evaluation, output, OpTrace(batch_indices, baseline, run, blame))

    def concluded(
        self,
        evaluation: Evaluation,
        output: OutputCase,
        traced: "OpTrace | _NoTrace | Skipped",
        doubt: Finding | None = None,
    ) -> Judgement:
        """Make the checks and the findings. `traced` is the trace, or why there is none."""
        op_trace = traced if isinstance(traced, OpTrace) else None
        raised = evaluation.first_raised()
        reach = reach_of(evaluation.weight_use) if evaluation.weight_use and not raised else Reach(())
        unmeasured = (*_unmeasured_outputs(evaluation), *(op_trace.run.unmeasured if op_trace else ()))
        failed_generation = _generation_findings(evaluation, output)
        about_ops: list[Finding] = []
        damage: list[Finding] = []
        doubts = [doubt] if doubt else []
        if op_trace:
            explainer = OpExplainer(op_trace.run)
            about_ops = explainer.range_findings(op_trace.blame, output)
            range_check = _range_check(op_trace.run, about_ops)
            if self.explain:
                about_ops = explainer.all_findings(op_trace.blame, output)
            if _is_its_own_reference(evaluation):
                damage = list(explainer.infinite_tensors())
                doubts += [] if damage else _doubts_about_an_earlier_cast(evaluation, output)
        elif traced is _NoTrace.NOT_NEEDED:
            range_check = checks.range_check((), peak=0.0, format=FP32)
        else:
            range_check = checks.range_not_traced(
                traced.reason if isinstance(traced, Skipped) else _NoTrace.TOO_LATE.value
            )
        reference_format = op_trace.baseline.model.reference_format if op_trace else FP32
        return Judgement(
            evaluation=evaluation,
            output=output,
            checks=(
                checks.read_check(self.unread),
                checks.reference_check(output, reference_format, damage, doubts),
                checks.ran_check(raised.text if raised else None, reach, unmeasured, inputs_text(evaluation)),
                range_check,
                checks.output_check(output),
                checks.task_check(output, failed_generation),
            ),
            findings=(*about_ops, *failed_generation, *doubts, *REACH.findings(reach)),
            unread=(*self.unread, *unmeasured, *([traced] if isinstance(traced, Skipped) else [])),
            op_trace=op_trace,
        )


class _NoTrace(Enum):
    """Why the judge has saved itself a trace."""

    NOT_NEEDED = "it computes in fp32, and stays finite"
    TOO_LATE = "the output has failed already. A trace would tell"


def _unknown_ranges(reason: str) -> Skipped:
    return Skipped("The range of the candidate's values", reason, unread=1)


def _range_check(run: TracedRun, findings: Sequence[Finding]) -> Check:
    about_range = [finding for finding in findings if finding.kind != "exception"]
    if not run.outcome.scored and not any(finding.is_serious for finding in about_range):
        return checks.range_not_traced("the run has failed for another reason, which must be mended first")
    return checks.range_check(about_range, run.narrow_peak(), run.precision.narrow)


def _growths(evaluation: Evaluation, run: TracedRun) -> list[Growth]:
    """The ops that would overflow on a larger input."""
    format = run.precision.narrow
    if not has_less_range(format):
        return []
    peaks = {site: run.own_peak(op) for site, op in run.counted_sites().items()}
    return growing_past(format.largest, evaluation.candidate, evaluation.task, evaluation.batches, peaks)


def _is_its_own_reference(evaluation: Evaluation) -> bool:
    """Whether the candidate came in 16 bits, and is compared with those same weights in fp32."""
    candidate = evaluation.candidate
    is_narrow = candidate.precision.keeps_own_types and candidate.precision.narrow is not FP32
    return is_narrow and candidate.traceable is evaluation.reference


def _doubts_about_an_earlier_cast(evaluation: Evaluation, output: OutputCase) -> list[Finding]:
    """A finding if the bits that the reference lost in its cast matter to its output."""
    reference = evaluation.reference
    if not isinstance(reference, MayBeRounded) or not output.outcome.scored:
        return []
    redrawn = measure(reference, reference.with_lost_bits_redrawn(), evaluation.task, evaluation.batches)
    return list(ROUNDED_REFERENCE.findings(RoundedReference(replace(output, outcome=redrawn))))


def _generation_findings(evaluation: Evaluation, output: OutputCase) -> tuple[Finding, ...]:
    """A finding if the candidate raises when it generates text, although its forward pass works."""
    failure = evaluation.generation.candidate if evaluation.generation else None
    if not isinstance(failure, Raised) or not output.outcome.scored:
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
