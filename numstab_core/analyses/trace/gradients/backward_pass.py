"""What `backward=True` adds to a trace: the gradients, their finding, and the loss scales that suit them."""

import math
from dataclasses import dataclass, field
from functools import partial

from numstab_core.analyses.trace.gradients.gradient_findings import gradient_finding
from numstab_core.base.errors import NumstabError
from numstab_core.engine.executable import BackwardRecording, Raised
from numstab_core.engine.judging.judgement import OpTrace
from numstab_core.engine.ops.op_records import GradientKey, GradientRecord, OpRecord, leaf_difference
from numstab_core.engine.tracing.bisection import tipping_op
from numstab_core.engine.tracing.cause_findings import CauseExplainer
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import difference_measures, value_measures
from numstab_core.results.details import GradientScore, LossScales
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import OpType
from numstab_core.rules.rule import Location
from numstab_core.rules.running.backward_rules import FAILED_BACKWARD, FailedBackward
from numstab_core.rules.training.loss_scale_rules import scale_window
from numstab_core.tensors.scanning import loss_scale


@dataclass(frozen=True)
class BackwardPass:
    """The gradients of a trace, with what was found in them. It is empty if none were traced."""

    gradients: list[tuple[GradientRecord, OpType]] = field(default_factory=list)
    finding: Finding | None = None
    score: GradientScore | None = None
    scales: LossScales | None = None


def trace_backward(
    traced: OpTrace, task: Task, thresholds: Thresholds, forward_findings: list[Finding]
) -> BackwardPass:
    """Run the backward pass on the batches of a forward trace, and measure every gradient."""
    recording = traced.baseline.recording
    if not isinstance(recording, BackwardRecording):
        raise NumstabError("This kind of model has no backward pass to trace.")
    run = traced.run
    format = run.precision.narrow
    objective = partial(task.objective, batches=traced.baseline.batches)
    gradients = recording.trace_backward(run.precision, objective)
    if isinstance(gradients, Raised):
        failure = FAILED_BACKWARD.choose(FailedBackward(gradients.text, Location(format=format.name)))
        return BackwardPass(finding=failure, score=GradientScore(math.nan))

    def find_trigger(key: GradientKey) -> OpRecord | None:
        inexact = [op for op in run.ops if op.inexact]
        return tipping_op(inexact, partial(recording.breaks_gradient, run.precision, objective, key))

    # A parameter's gradient has the type of its module's last op.
    op_types: dict[GradientKey, OpType] = {key: op.op_type for op in run.ops for key in (op.site.module, op.key)}
    with_types = [
        (gradient, op_types.get(gradient.key) or op_types.get(gradient.site.module, OpType.OTHER))
        for gradient in gradients
    ]
    forward_overflow = next((finding.module for finding in forward_findings if finding.kind == "overflow"), None)
    measures = difference_measures(leaf_difference(gradients), traced.baseline.model.reference_format, format)
    return BackwardPass(
        gradients=with_types,
        finding=gradient_finding(gradients, CauseExplainer(run), thresholds, find_trigger)
        if run.outcome.scored
        else None,
        score=GradientScore(measures["sqnr_db"]),
        scales=_loss_scales(with_types, format, forward_overflow),
    )


def _loss_scales(gradients: list[tuple[GradientRecord, OpType]], format: Format, overflow: str | None) -> LossScales:
    """`overflow` is the module in which the forward pass first overflows, if it does."""
    # What autocast keeps in fp32 can neither overflow nor vanish, unless a matmul made it in the format.
    narrow = (
        value_measures(gradient.reference) | {"shape": gradient.shape}
        for gradient, op_type in gradients
        if gradient.format == format or (gradient.is_leaf and op_type in (OpType.MATMUL, OpType.CONV))
    )
    swept = loss_scale.try_loss_scales(narrow, format)
    sweep = {column: swept[column].tolist() for column in swept.columns}
    return LossScales(**scale_window(swept, format, overflow).as_dict(), forward_overflow=overflow, sweep=sweep)
