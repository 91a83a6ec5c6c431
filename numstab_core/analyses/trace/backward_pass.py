"""What `backward=True` adds to a trace: the gradients, their finding, and the loss scales that suit them."""

import math
from dataclasses import dataclass, field
from functools import partial

from numstab_core.analyses.trace.gradient_findings import gradient_finding
from numstab_core.base.errors import NumstabError
from numstab_core.engine.bisection import tipping_op
from numstab_core.engine.executable import BackwardRunner, Raised, Runner
from numstab_core.engine.op_findings import Explainer
from numstab_core.engine.op_records import GradientKey, GradientRecord, OpRecord, leaf_difference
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
    """Empty if none was traced."""

    gradients: list[tuple[GradientRecord, OpType]] = field(default_factory=list)
    finding: Finding | None = None
    score: GradientScore | None = None
    scales: LossScales | None = None


def trace_backward(
    runner: Runner, task: Task, explainer: Explainer, thresholds: Thresholds, forward_findings: list[Finding]
) -> BackwardPass:
    if not isinstance(runner, BackwardRunner):
        raise NumstabError("This kind of model has no backward pass to trace.")
    trial, format, objective = explainer.trial, explainer.format, partial(task.objective, batches=runner.batches)
    if isinstance(gradients := runner.trace_backward(trial.precision, objective), Raised):
        finding = FAILED_BACKWARD.choose(FailedBackward(gradients.text, Location(format=format.name)))
        return BackwardPass(finding=finding, score=GradientScore(math.nan))

    def find_trigger(key: GradientKey) -> OpRecord | None:
        inexact = [op for op in trial.ops if op.inexact]
        return tipping_op(inexact, partial(runner.breaks_gradient, trial.precision, objective, key))

    # A parameter's gradient has the type of its module's last op.
    types: dict[GradientKey, OpType] = {key: op.op_type for op in trial.ops for key in (op.site.module, op.key)}
    typed = [(each, types.get(each.key) or types.get(each.site.module, OpType.OTHER)) for each in gradients]
    overflow = next((finding.module for finding in forward_findings if finding.kind == "overflow"), None)
    return BackwardPass(
        typed,
        gradient_finding(gradients, explainer, thresholds, find_trigger) if trial.outcome.scored else None,
        GradientScore(difference_measures(leaf_difference(gradients), runner.reference_format, format)["sqnr_db"]),
        _loss_scales(typed, format, overflow),
    )


def _loss_scales(gradients: list[tuple[GradientRecord, OpType]], format: Format, overflow: str | None) -> LossScales:
    """`overflow` is the module in which the forward pass first overflows, if it does."""
    # What autocast keeps in fp32 can neither overflow nor vanish, unless a matmul made it in the format.
    narrow = (
        value_measures(gradient.reference) | {"shape": gradient.shape}
        for gradient, op_type in gradients
        if gradient.format == format or (gradient.is_leaf and op_type in (OpType.MATMUL, OpType.CONV))
    )
    swept = loss_scale.sweep(narrow, format)
    sweep = {column: swept[column].tolist() for column in swept.columns}
    return LossScales(**scale_window(swept, format, overflow).as_dict(), forward_overflow=overflow, sweep=sweep)
