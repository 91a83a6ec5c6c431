"""The plan: the cheapest fix that lets a model run in fp16 or bf16, verified by running its code. See docs/fixes.md."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.python_code import python_code
from numstab_core.backends.torch.structure import Structure, stored_bytes
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.execution.baseline import Baseline, Trial, plain_baseline
from numstab_core.execution.precision import Precision, expand_recipe
from numstab_core.execution.runner import Runner
from numstab_core.models.fixing import keep_search, precisions
from numstab_core.models.fixing.budget import Budget, check_budget
from numstab_core.models.fixing.plan import HEADROOM_BITS, MAX_KL, MIN_SQNR_DB, Fix, Measured, Plan
from numstab_core.models.fixing.rescaling import find_rescale
from numstab_core.models.loading.resolve import resolve
from numstab_core.models.loading.subject import Subject, baseline_of
from numstab_core.models.tasks.task import Prompt
from numstab_core.numerics.formats import FP32, MODEL_FORMATS
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.outcome import Outcome
from numstab_core.results.vocabulary import Recipe

# A traced run counts as two. With the reference's two passes, and one for each rescaling, a batch has 30 at most.
_ROUNDS_IN_ASKED_FORMAT, _ROUNDS_IN_OTHER = 7, 3
_MOSTLY_FP32 = 0.5  # of the matmul work; beyond it, a fix has lost the point of the format


def plan(
    model: Any,
    inputs: Any = None,
    format: str = "fp16",
    max_kl: float = MAX_KL,
    *,
    min_sqnr_db: float | None = None,
    target: str | None = None,
    image: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    progress: Progress = silent,
) -> Plan:
    """Find the cheapest way to run `model` in `format` within a budget, and verify it on batches that were held out.

    `model` and `inputs` are as for `trace`, except that each text is a batch of its own. The first half of the
    batches is searched. `max_kl` applies to logits; any other output must reach `min_sqnr_db`, by default 30.

        found = plan(model, [batch_1, batch_2], "fp16")
        print(found.met, found.code)

    Raises NumstabError as `trace` does, and if the output is not finite in fp32 either.
    """
    format = expand_recipe(Recipe.CAST, format).format
    check_budget(max_kl, min_sqnr_db)
    with isolated(parse_device(device)):
        subject = resolve(model, Prompt(inputs, target, image, apart=True), progress)
    return plan_for(subject, format, device, max_kl, min_sqnr_db, progress)


@dataclass(frozen=True)
class _Proposal:
    precision: Precision
    outcome: Outcome  # on the batches searched
    headroom_bits: float


def plan_for(
    subject: Subject, format: str, device: str, max_kl: float, min_sqnr_db: float | None, progress: Progress
) -> Plan:
    subject.check_whole()
    half = (len(subject.batches) + 1) // 2
    with isolated(place := parse_device(device)):
        searched = baseline_of(replace(subject, batches=subject.batches[:half]), place, FP32, progress)
        unseen = subject.batches[half:]
        held_out = plain_baseline(searched.runner.with_batches(unseen), subject.task) if unseen else None
        if not all(baseline.scorer.finite for baseline in filter(None, (searched, held_out))):
            raise NumstabError(
                "The output is not finite in fp32 either, so no fix can help. A trace says where it starts."
            )
        scorer, model = searched.scorer, searched.runner.workload.model
        budget = Budget(
            max_kl if scorer.tokens else None, min_sqnr_db or (MIN_SQNR_DB if scorer.scores_by_sqnr else None)
        )
        structure, fixes = Structure(model), []
        other = next(name for name in MODEL_FORMATS if name != format)
        for name, rounds, stage in (
            (format, _ROUNDS_IN_ASKED_FORMAT, part_of(progress, 0.05, 0.7)),
            (other, _ROUNDS_IN_OTHER, part_of(progress, 0.7, 1)),
        ):
            for proposal in _proposals(searched, structure, name, budget, rounds, stage):
                stage(1, f"Verifying a fix in {name}")
                verified = (held_out or searched).run(proposal.precision)
                fixes.append(_fix(proposal, verified, held_out is not None, budget, structure))

    def cost(fix: Fix) -> tuple[Any, ...]:
        if not fix.met:
            return True, max(map(budget.used, filter(None, (fix.searched, fix.held_out)))), fix.format != format
        return False, fix.fp32_matmul_share > _MOSTLY_FP32, fix.format != format, fix.bytes, len(fix.modules)

    ranked, evidence = tuple(sorted(fixes, key=cost)), _evidence(subject, searched, held_out, format)
    return Plan(subject.label, format, budget.max_kl, budget.min_sqnr_db, stored_bytes(model), ranked, evidence)


def _proposals(
    baseline: Baseline[Runner], structure: Structure, format: str, budget: Budget, rounds: int, progress: Progress
) -> Iterator[_Proposal]:
    """The plain cast; and unless that will do, a rescaling and the best of what keeps modules in fp32."""
    numbers = count()

    def trace(precision: Precision) -> Trial:
        number = next(numbers)
        stage = part_of(progress, number / (rounds + 1), (number + 1) / (rounds + 1), f"{format}, run {number + 1}")
        return baseline.trace(precision, stage)

    def proposal(trial: Trial) -> _Proposal:
        narrow = trial.precision.narrow
        peak = max((trial.peak(op) for op in trial.ops if op.format == narrow), default=0.0)
        return _Proposal(trial.precision, trial.outcome, headroom_bits(peak, narrow))

    def shortfall(found: _Proposal) -> tuple[bool, float]:
        used = budget.used(found.outcome)
        return used > 1 or found.headroom_bits < HEADROOM_BITS, used

    yield proposal(plain := trace(precisions.casting(format)))
    if found := find_rescale(structure, plain):
        rescaled = baseline.run(precisions.rescaling(format, found[0]))
        if rescaled.outcome.harm < plain.outcome.harm or budget.used(rescaled.outcome) <= 1:
            yield _Proposal(rescaled.precision, rescaled.outcome, found[1])
    tried = map(proposal, islice(keep_search.rounds(structure, budget, plain, trace), rounds))
    if scored := [found for found in tried if found.outcome.scored]:
        yield min(scored, key=shortfall)


def _fix(proposal: _Proposal, verified: Trial, is_held_out: bool, budget: Budget, structure: Structure) -> Fix:
    assert verified.cost
    kind, summary, modules = precisions.describe(proposal.precision)
    within = max(budget.used(proposal.outcome), budget.used(verified.outcome)) <= 1
    return Fix(
        kind=kind,
        format=proposal.precision.format,
        summary=summary,
        met=within and proposal.headroom_bits >= HEADROOM_BITS,
        bytes=verified.cost.bytes,
        fp32_matmul_share=verified.cost.wide_matmul_share,
        headroom_bits=proposal.headroom_bits,
        searched=Measured.of(proposal.outcome),
        held_out=Measured.of(verified.outcome) if is_held_out else None,
        modules=structure.in_order(modules),
        code=python_code(proposal.precision),
        precision=proposal.precision,
    )


def _evidence(subject: Subject, searched: Baseline[Runner], held_out: Baseline[Runner] | None, format: str) -> str:
    def size(baseline: Baseline[Runner]) -> str:
        batches = len(baseline.runner.batches)
        return f"{batches} batch{'es' * (batches > 1)} ({baseline.scorer.extent})"

    checked = (
        f"Searched on {size(searched)}, and verified on another {size(held_out)} by running the code itself."
        if held_out
        else f"With just {size(searched)}, nothing was held out, so the fix may fail on other inputs. Give several."
    )
    place = searched.runner.place(precisions.casting(format))
    return " ".join((checked, f"Run {place}.", *subject.notes, *searched.scorer.notes))
