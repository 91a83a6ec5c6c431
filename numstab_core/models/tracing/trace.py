"""The trace: run a model in low precision, measure every op, and name the one to blame."""

import os
from collections.abc import Sequence
from typing import Any

from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.isolation import isolated
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.base.settings import changed
from numstab_core.execution.baseline import Baseline, Trial
from numstab_core.execution.blame import assign_blame
from numstab_core.execution.precision import Precision, expand_recipe
from numstab_core.execution.records import OpRecord
from numstab_core.execution.runner import Runner
from numstab_core.models.loading.resolve import resolve
from numstab_core.models.loading.subject import Subject, baseline_of
from numstab_core.models.tasks.task import Prompt
from numstab_core.models.tracing.backward import BackwardPass, trace_backward
from numstab_core.models.tracing.findings import Explainer
from numstab_core.models.tracing.table import tabulate
from numstab_core.numerics.formats import FP32, FP64
from numstab_core.results.details import OutputScore, TraceDetails
from numstab_core.results.outcome import Outcome
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds, verdict_of, worst_first, worst_verdict
from numstab_core.results.vocabulary import Recipe, RunKind, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.outputs import OUTPUT, Output

_REFERENCES = {"fp32": FP32, "float32": FP32, "fp64": FP64, "float64": FP64}


def trace(
    model: Any,
    inputs: Any = None,
    format: str = "fp16",
    recipe: str = "cast",
    backward: bool = False,
    *,
    target: str | None = None,
    image: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    reference: str = "fp32",
    progress: Progress = silent,
    **thresholds: float,
) -> Run:
    """Run `model` in `format` and at full precision, and say where and why the two part.

    `model` is a module, with `inputs` a tensor, a tuple of arguments, a dict of keyword arguments or a list
    of such batches. Or it is "file.py:function", or a Hugging Face id or folder, for which `inputs` and
    `target` are text and `image` a file. The model, its gradients and torch's random state are left alone.

        run = trace(model, torch.randn(8, 16), "bf16", recipe="autocast")
        print(run.verdict, run.findings[:1])

    Raises NumstabError if the model cannot be loaded or copied, or fails on these inputs at full precision. What it
    raises in `format` is a finding.
    """
    precision, place, limits = expand_recipe(recipe, format), parse_device(device), changed(Thresholds(), thresholds)
    if (reference_format := _REFERENCES.get(str(reference).lower().removeprefix("torch."))) is None:
        raise NumstabError(f"reference must be fp32 or fp64, not {reference!r}.")
    with isolated(place):
        subject = resolve(model, Prompt(inputs, target, image, with_loss=backward), progress)
        baseline = baseline_of(subject, place, reference_format, progress)
        return trace_precision(subject, baseline, precision, limits, backward, progress)


def trace_precision(
    subject: Subject,
    baseline: Baseline[Runner],
    precision: Precision,
    thresholds: Thresholds,
    backward: bool = False,
    progress: Progress = silent,
) -> Run:
    """The four stages of a trace: run the candidate, blame its ops, put that into words, and tabulate."""
    runner, activity = baseline.runner, f"Running {precision.recipe} in {precision.format}"

    def experiment(ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        progress(0.85, f"{activity}: confirming suspects")
        return baseline.round_only(precision, ops, clip)

    trial = baseline.trace(precision, part_of(progress, 0.1, 0.8, activity))
    output = Output(trial.outcome, thresholds, precision.format, baseline.first_non_finite)

    blame = assign_blame(trial, OUTPUT.verdict(output) is Verdict.SAFE, experiment)

    explainer, back = Explainer(trial), BackwardPass()
    findings = explainer.forward_findings(blame, output)
    if backward := backward and not trial.raised:
        progress(0.9, f"{activity}: the backward pass")
        back = trace_backward(runner, subject.task, explainer, thresholds, findings)
        findings += filter(None, [back.finding])

    outcome = trial.outcome
    score = OutputScore(outcome.sqnr_db, outcome.kl, outcome.top1, baseline.scorer.tokens, outcome.status)
    run = Run(
        RunKind.TRACE,
        subject.label,
        tabulate(trial, blame, back.gradients, findings, runner.reference_format, runner.numbered_classes()),
        {precision.format: worst_verdict([OUTPUT.verdict(output), verdict_of(findings)])},
        worst_first(findings),
        _evidence(subject, baseline, trial, backward),
        subject.unread,
        thresholds=thresholds,
        details=TraceDetails(Recipe(precision.recipe), runner.device_name, score, back.score, back.scales).as_dict(),
    )
    return with_coverage(run)


def _evidence(subject: Subject, baseline: Baseline[Runner], trial: Trial, backward: bool) -> str:
    extent, runner = f"{baseline.scorer.extent}, {counted(len(trial.ops), 'op')}", baseline.runner
    parts = [f"{extent}, against {runner.reference_format.name}, {runner.place(trial.precision)}."]
    parts += [*subject.notes, *baseline.scorer.notes]
    if not baseline.differentiable:
        parts.append("The model cannot be differentiated, so shares are not estimated.")
    parts.append("Other inputs were not checked." if backward else "Gradients and other inputs were not checked.")
    return " ".join(parts)
