"""Turns an evaluation into checks, findings and a verdict. Every command and page that runs a model asks this judge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.engine.evaluate import BatchResult, Evaluation, evaluate
from numstab_core.engine.executable import Executable, Traceable
from numstab_core.engine.judging.checking import conclude
from numstab_core.engine.judging.growth import Growth, growing_in, has_less_range
from numstab_core.engine.judging.judgement import Judgement, OpTrace
from numstab_core.engine.judging.plain_ranges import range_without_a_trace
from numstab_core.engine.tracing.blame import Blame, assign_blame, harmful_overflows
from numstab_core.engine.tracing.layer_experiments import measure_layer_harms
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.engine.tracing.worst_batches import worst_batches
from numstab_core.numerics.formats import FP32
from numstab_core.results.outputs.slices import OutputSlice
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Verdict
from numstab_core.rules import checks
from numstab_core.rules.outputs import (
    DOUBTFUL_REFERENCE,
    OUTPUT,
    DoubtfulReference,
    OutputCase,
    verdict_by_error_size,
)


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
        doubts = [doubt_about_reference(site, error)]
        return conclude(judgement.evaluation, judgement.output, unread, judgement.op_trace, explain, doubts)


def judge_if_plainly_sound(
    evaluation: Evaluation, thresholds: Thresholds, unread: Sequence[Skipped]
) -> Judgement | None:
    """What `judge` gives, if neither the output nor any op's range leaves anything to explain. Otherwise None."""
    output = OutputCase(evaluation.outcome(), thresholds, evaluation.candidate.precision.name)
    if OUTPUT.verdict(output) is not Verdict.SAFE:
        return None
    return _without_a_trace(evaluation, evaluation.candidate.traceable, output, unread)


def _without_a_trace(
    evaluation: Evaluation, model: Traceable | None, output: OutputCase, unread: Sequence[Skipped]
) -> Judgement | None:
    range_check = range_without_a_trace(evaluation, model, output.thresholds)
    return conclude(evaluation, output, unread, range_check) if range_check else None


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
        if not self.explain:  # then a trace is only run where it could change the verdict
            if OUTPUT.verdict(output) is Verdict.UNSAFE:
                reason = "the output has failed already. A trace would tell"
                return conclude(evaluation, output, self.unread, checks.range_not_traced(reason))
            judgement = _without_a_trace(evaluation, model, output, self.unread)
            if judgement:
                return judgement
        if model is None:
            return self._with_unknown_ranges(evaluation, output, "its ops cannot be seen")
        focus = self._focus_for(output)
        batch_indices = sorted(worst_batches(evaluation, self.thresholds.min_headroom_bits, focus))
        try:
            baseline = self.baselines.baseline_for(model, evaluation, batch_indices, focus)
        except NumstabError as error:
            if model is evaluation.reference:
                raise
            return self._with_unknown_ranges(evaluation, output, str(error).rstrip("."))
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

    def _with_unknown_ranges(self, evaluation: Evaluation, output: OutputCase, reason: str) -> Judgement:
        judgement = conclude(evaluation, output, self.unread, checks.range_not_traced(reason))
        unknown = Skipped("The range of the candidate's values", reason, unread=1)
        return replace(judgement, unread=(*judgement.unread, unknown))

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
            if run.outcome.scored and not run.differentiable:
                measure_layer_harms(run, baseline, stage_progress(self.progress, 0.85, 0.9))
            blame = assign_blame(run, verdict_by_error_size(output) is Verdict.SAFE, experiment)
        else:
            blame = Blame(overflows=harmful_overflows(run.ops, run.outcome, experiment))
        if output.outcome.scored and not blame.overflows:
            run = replace(run, growths=_growths(evaluation, run))
        return conclude(evaluation, output, self.unread, OpTrace(batch_indices, baseline, run, blame), self.explain)


def _growths(evaluation: Evaluation, run: TracedRun) -> list[Growth]:
    """The ops that would overflow on a larger input."""
    format = run.precision.narrow
    if not has_less_range(format):
        return []
    peaks = {site: run.own_peak(op) for site, op in run.counted_sites().items()}
    return growing_in(evaluation, peaks)
