"""The trace: run a model in low precision, measure every op, and name the one to blame."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from numstab_core.backends.torch.devices import check_fits
from numstab_core.backends.torch.interception.experiments import Rounding
from numstab_core.backends.torch.interception.reference import Reference, record_reference
from numstab_core.backends.torch.interception.tracer import Tracer
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.emulation import Recipe, lowered, parse_recipe
from numstab_core.backends.torch.workload import Subject, converter, copied, fresh, infer
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.base.settings import changed
from numstab_core.execution.blame import Blame, assign_blame
from numstab_core.execution.records import OpRecord
from numstab_core.models.loading.resolve import resolve
from numstab_core.models.tasks.scoring import Outcome
from numstab_core.models.tracing.findings import Explainer, where
from numstab_core.models.tracing.table import step_row, unique_names
from numstab_core.models.tracing.trace_gradients import trace_gradients
from numstab_core.numerics.formats import FP32, FP64, Format
from numstab_core.results.run import Run
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, Thresholds, worst_first, worst_verdict
from numstab_core.results.vocabulary import RunKind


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
    """
    how, limits = parse_recipe(recipe, format, device), changed(Thresholds(), thresholds)
    precision = {"fp32": FP32, "float32": FP32, "fp64": FP64, "float64": FP64}.get(
        str(reference).lower().removeprefix("torch.")
    )
    if precision is None:
        raise NumstabError(f"reference must be fp32 or fp64, not {reference!r}.")
    with isolated(how.device):
        subject = resolve(model, inputs, target, image, backward, progress)
        return trace_recipe(prepare(subject, how.device, precision, progress), how, limits, backward, progress)


@dataclass(frozen=True)
class Prepared:
    """A full-precision copy of a model and its recorded run, which any number of recipes can share."""

    subject: Subject
    precision: Format
    reference: Reference

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision.dtype.name)
        return dtype


def prepare(subject: Subject, device: torch.device, precision: Format = FP32, progress: Progress = silent) -> Prepared:
    progress(0, f"Running {subject.label} in {precision.name}")
    check_fits(subject.label, sum(parameter.numel() for parameter in subject.model.parameters()), precision, device)
    convert = converter(getattr(torch, precision.dtype.name), device)
    wide = replace(
        subject, model=copied(subject.model, convert), batches=tuple(b.mapped(convert) for b in subject.batches)
    )
    return Prepared(wide, precision, record_reference(wide, device))


def trace_recipe(
    prepared: Prepared, recipe: Recipe, thresholds: Thresholds, backward: bool = False, progress: Progress = silent
) -> Run:
    wide, reference, judge = prepared.subject, prepared.reference, prepared.reference.judge
    activity = f"Running {recipe.name} in {recipe.format.name}"
    low = lowered(wide, recipe)
    running = fresh(low)
    tracer = Tracer(recipe, running, fresh(wide), reference, prepared.dtype, part_of(progress, 0.1, 0.8, activity))
    error = None
    try:
        outputs = infer(running, recipe.device, tracer)
    except NumstabError:
        raise
    except Exception as raised:
        error, outputs = raised, [None] * len(wide.batches)
    outcome = judge.outcome(outputs)
    steps = tracer.steps
    names = dict(zip(steps, unique_names(step.key.site for step in steps), strict=True))
    explainer = Explainer(recipe, steps, names)

    def experiment(chosen: Sequence[OpRecord], clip: bool = False) -> Outcome:
        progress(0.85, f"{activity}: confirming suspects")
        try:
            return judge.outcome(infer(fresh(wide), recipe.device, Rounding(recipe, chosen, clip)))
        except Exception:  # as when a NaN becomes an index
            return Outcome(False, math.nan)

    # An exception has an earlier cause only if something had gone wrong before it.
    explicable = judge.finite and (not error or any(step.accumulated.mismatched for step in steps))
    verdict = judge.verdict(outcome, thresholds)
    blame = assign_blame(steps, outcome, verdict == "safe", experiment) if explicable else Blame([], None, {}, set())
    findings = list(_forward_findings(explainer, reference, blame, outcome, verdict, thresholds, error is not None))
    stored = list(explainer.stored_overflows(wide, running))
    broken = {finding.module for finding in stored}  # where an infinite weight or buffer is cause enough
    findings = stored + [f for f in findings if f.module not in broken or f.kind in ("overflow", "nan")]
    if error:
        findings.append(explainer.exception(error, tracer))
    rows = [
        step_row(step, blame, prepared.precision, reference.differentiable) | {"name": names[step]} for step in steps
    ]
    output = {"sqnr_db": outcome.sqnr_db, "kl": outcome.kl, "top1": outcome.top1, "tokens": judge.tokens}
    details = {"recipe": recipe.name, "device": str(recipe.device), "output": output}
    if backward and not error:
        progress(0.9, f"{activity}: the backward pass")
        overflow = next((f.module for f in findings if f.kind == "overflow" and f.severity == "unsafe"), None)
        gradient_rows, found, more = trace_gradients(wide, low, explainer, prepared.precision, outcome.finite, overflow)
        rows, findings, details = rows + gradient_rows, findings + found, details | more

    serious = [finding for finding in findings if finding.severity != "info"]
    flagged = {finding.name: finding.severity for finding in reversed(worst_first(serious))}
    shared = {"format": recipe.format.name, "recipe": recipe.name, "reference": prepared.precision.name}
    table = from_rows(
        row
        | shared
        | {
            "position": position,
            "verdict": flagged.get(row["name"], "unsafe" if row["mismatched"] and serious else "safe"),
        }
        for position, row in enumerate(rows)
    )
    verdicts = {recipe.format.name: worst_verdict([verdict, *(finding.severity for finding in serious)])}
    evidence = _evidence(prepared, recipe, len(steps), backward and not error)
    return Run(RunKind.TRACE, wide.label, table, verdicts, worst_first(findings), evidence, (), thresholds, details)


def _forward_findings(
    explainer: Explainer,
    reference: Reference,
    blame: Blame,
    outcome: Outcome,
    verdict: str,
    thresholds: Thresholds,
    raised: bool,
) -> Iterator[Finding]:
    format = explainer.format.name
    if not reference.judge.finite:
        suspects = [key for key, held in reference.ops.items() if not float(held.value.max()) < math.inf]
        message = "The output is not finite at full precision either"
        site = suspects[0].site if suspects else None
        message += f": it starts at {where(site)}." if site else "."
        module, op = (site.module, site.op) if site else ("", "")
        advice = "No format can help. Check the weights and the inputs."
        yield Finding("nan", "unsafe", message, advice, "", module, op, format)
        return
    if not outcome.finite and blame.trigger:
        yield explainer.cause(blame.trigger, "unsafe", "That is enough to make the output NaN or infinite.")
    yield from explainer.overflows(blame.overflows)
    if blame.overflows or raised:
        return
    if outcome.finite:
        yield from explainer.culprits(blame, "info" if verdict == "safe" else verdict)
        yield from explainer.headroom(thresholds.min_headroom_bits)
    if verdict != "safe" and not blame.shares:
        # Rounding ops one by one did not bring it back, so the cause lies in a branch on the dtype or inside a kernel.
        astray = (step for step in explainer.steps if not step.sqnr_db >= thresholds.risky_sqnr_db)
        advice = "Look here for code that branches on the dtype, or for work done outside torch."
        if step := next(astray, None):
            yield explainer.finding(step, "divergence", verdict, "is the first op to part from the reference.", advice)
        else:
            yield Finding(
                "divergence", verdict, "The output parts from the reference, though no op does.", advice, format=format
            )


def _evidence(prepared: Prepared, recipe: Recipe, op_count: int, backward: bool) -> str:
    extent = f"{prepared.reference.judge.extent}, {counted(op_count, 'op')}"
    parts = [f"{extent}, against {prepared.precision.name}, {recipe.place}.", *prepared.subject.notes]
    parts += prepared.reference.judge.notes
    if not prepared.reference.differentiable:
        parts.append("The model cannot be differentiated, so shares are not estimated.")
    parts.append("Other inputs were not checked." if backward else "Gradients and other inputs were not checked.")
    return " ".join(parts)
