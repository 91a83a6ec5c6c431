"""Puts all that the judge has measured before the six checks, and gathers the findings."""

from collections.abc import Sequence
from dataclasses import replace

from numstab_core.engine.evaluate import Evaluation, measure, merge_peaks
from numstab_core.engine.executable import MayBeRounded, Raised
from numstab_core.engine.judging.growth import Peaks
from numstab_core.engine.judging.judgement import Judgement, OpTrace
from numstab_core.engine.judging.positions import lost_positions
from numstab_core.engine.judging.reach import reach_of
from numstab_core.engine.tracing.op_findings import OpExplainer
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.numerics.formats import FP32
from numstab_core.results.checks import Check, CheckName, CheckStatus, check_from
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Verdict
from numstab_core.rules import checks
from numstab_core.rules.outputs import (
    FAILED_GENERATION,
    ROUNDED_REFERENCE,
    FailedGeneration,
    OutputCase,
    RoundedReference,
    verdict_by_error_size,
)
from numstab_core.rules.running.reach import REACH, Reach


def conclude(
    evaluation: Evaluation,
    output: OutputCase,
    unread: Sequence[Skipped],
    ranges: OpTrace | Check,
    explain: bool = False,
    doubts: Sequence[Finding] = (),
) -> Judgement:
    """Make the judgement. `ranges` is the candidate's trace or, if it has none, what is known without one.

    `explain` adds the findings that name the ops to blame, and `doubts` are findings about the reference.
    """
    op_trace = ranges if isinstance(ranges, OpTrace) else None
    about_ops: list[Finding] = []
    damage: list[Finding] = []
    if isinstance(ranges, OpTrace):
        explainer = OpExplainer(ranges.run)
        about_ops = explainer.range_findings(ranges.blame, output)
        range_check = _range_check(ranges.run, about_ops)
        if explain:
            about_ops = explainer.all_findings(ranges.blame, output)
        if any(ranges.run.infinite_tensors.values()):
            damage = list(explainer.infinite_tensors())
    else:
        range_check = ranges
    if range_check.status == CheckStatus.PASSED and verdict_by_error_size(output) is Verdict.SAFE:
        on_longer_inputs = list(lost_positions(evaluation, output, _peaks(evaluation, op_trace)))
        if on_longer_inputs:
            about_ops += on_longer_inputs
            range_check = check_from(CheckName.RANGE, CheckStatus.FAILED, on_longer_inputs)
    is_settled = op_trace or range_check.status == CheckStatus.PASSED
    if is_settled and not damage and _is_its_own_reference(evaluation):
        doubts = [*doubts, *_doubts_about_an_earlier_cast(evaluation, output)]

    raised = evaluation.first_raised()
    reach = reach_of(evaluation.weight_use) if evaluation.weight_use and not raised else Reach(())
    unmeasured_ops = [op for result in evaluation.results for op in result.unmeasured]
    unmeasured_ops += op_trace.run.unmeasured if op_trace else ()
    unmeasured = (*_unmeasured_outputs(evaluation), *dict.fromkeys(unmeasured_ops))
    failed_generation = _generation_findings(evaluation, output)
    reference_format = op_trace.baseline.model.reference_format if op_trace else FP32
    return Judgement(
        evaluation=evaluation,
        output=output,
        checks=(
            checks.read_check(unread),
            checks.reference_check(output, reference_format, damage, doubts),
            checks.ran_check(raised.text if raised else None, reach, unmeasured, inputs_text(evaluation)),
            range_check,
            checks.output_check(output),
            checks.task_check(output, failed_generation),
        ),
        findings=(*about_ops, *failed_generation, *doubts, *REACH.findings(reach)),
        unread=(*unread, *unmeasured),
        op_trace=op_trace,
    )


def inputs_text(evaluation: Evaluation) -> str:
    """A sentence on how many inputs an evaluation has, and on the size of the largest."""
    task = evaluation.task
    return checks.inputs_text(len(evaluation.batches), task.size_text(task.largest_of(evaluation.batches)))


def _range_check(run: TracedRun, findings: Sequence[Finding]) -> Check:
    about_range = [finding for finding in findings if finding.is_serious and finding.kind != "exception"]
    if not run.outcome.scored and not about_range:
        return checks.range_not_traced("the run has failed for another reason, which must be mended first")
    return checks.range_check(about_range, run.narrow_peak(), run.precision.narrow)


def _peaks(evaluation: Evaluation, op_trace: OpTrace | None) -> Peaks:
    """Each op's peak in the format. An evaluation that has its scores from the trace has none of its own."""
    narrow = evaluation.candidate.precision.narrow
    traced = ({op.site: op.values.peak} for op in op_trace.run.ops if op.format == narrow) if op_trace else ()
    return evaluation.highest_peaks() or merge_peaks(traced)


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
    """A finding if the candidate raises when it generates, although its forward pass works."""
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
    if evaluation.task.generated_batches is None:  # the task is judged by what both sides generate
        generation = evaluation.generation
        if generation is None:
            unmeasured.append(Skipped("The generated text", "one of the two models cannot generate", unread=1))
        elif isinstance(generation.reference, Raised):
            reason = f"the reference raises {generation.reference.text.rstrip('.')}"
            unmeasured.append(Skipped("The generated text", reason, unread=1))
    return unmeasured
