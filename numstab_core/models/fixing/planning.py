"""The plan: the cheapest fix that lets a model run in fp16 or bf16, verified by running its code. See docs/fixes.md."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.emulation import Recipe, parse_recipe
from numstab_core.backends.torch.precision.python_code import Keep, Rescale, keep_code, rescale_code
from numstab_core.backends.torch.structure import Structure, stored_bytes
from numstab_core.backends.torch.workload import Subject, converter, fresh, infer
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.models.fixing import keep_search
from numstab_core.models.fixing.budget import Budget, Traced, trace_code, verify_code
from numstab_core.models.fixing.plan import HEADROOM_BITS, MAX_KL, MIN_SQNR_DB, Fix, Measured, Plan
from numstab_core.models.fixing.rescaling import find_rescale
from numstab_core.models.loading.resolve import resolve
from numstab_core.models.tasks.scoring import Outcome, Scorer
from numstab_core.models.tracing.trace import Prepared, prepare
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.numerics.measures import headroom_bits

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
    """
    recipe = parse_recipe("cast", format, device)
    check_budget(max_kl, min_sqnr_db)
    with isolated(recipe.device):
        subject = resolve(model, inputs, target, image, False, progress, apart=True)
    return plan_for(subject, recipe, max_kl, min_sqnr_db, progress)


def check_budget(max_kl: float, min_sqnr_db: float | None) -> None:
    for name, value in (("max_kl", max_kl), ("min_sqnr_db", 1 if min_sqnr_db is None else min_sqnr_db)):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise NumstabError(f"{name} must be a number above 0, not {value!r}.")


@dataclass(frozen=True)
class _Proposal:
    change: Keep | Rescale
    code: str
    outcome: Outcome  # on the batches searched
    headroom_bits: float


def plan_for(subject: Subject, recipe: Recipe, max_kl: float, min_sqnr_db: float | None, progress: Progress) -> Plan:
    with isolated(recipe.device):
        half = (len(subject.batches) + 1) // 2
        prepared = prepare(replace(subject, batches=subject.batches[:half]), recipe.device, progress=progress)
        convert = converter(prepared.dtype, recipe.device)
        unseen = replace(prepared.subject, batches=tuple(batch.mapped(convert) for batch in subject.batches[half:]))
        judges = [prepared.reference.judge, *([_judge_of(unseen, recipe)] if unseen.batches else [])]
        if not all(judge.finite for judge in judges):
            raise NumstabError(
                "The output is not finite in fp32 either, so no fix can help. A trace says where it starts."
            )
        logits, others = judges[0].logits, judges[0].others
        budget = Budget(max_kl if logits else None, min_sqnr_db or (MIN_SQNR_DB if others else None))

        fixes = []
        other = parse_recipe("cast", next(f for f in MODEL_FORMATS if f != recipe.format.name), str(recipe.device))
        for how, rounds, stage in (
            (recipe, _ROUNDS_IN_ASKED_FORMAT, part_of(progress, 0.05, 0.7)),
            (other, _ROUNDS_IN_OTHER, part_of(progress, 0.7, 1)),
        ):
            for proposal in _proposals(prepared, how, budget, rounds, stage):
                stage(1, f"Verifying a fix in {how.format.name}")
                fixes.append(_verified(proposal, how, budget, unseen if unseen.batches else prepared.subject, judges))

    def cost(fix: Fix) -> tuple[Any, ...]:
        if not fix.met:
            return True, _used(fix, budget), fix.format != recipe.format.name
        mostly_fp32 = fix.fp32_matmul_share > _MOSTLY_FP32
        return False, mostly_fp32, fix.format != recipe.format.name, fix.bytes, len(fix.modules)

    ranked = tuple(sorted(fixes, key=cost))
    size, evidence = stored_bytes(prepared.subject.model), _evidence(subject, judges, recipe)
    return Plan(subject.label, recipe.format.name, budget.max_kl, budget.min_sqnr_db, size, ranked, evidence)


def _judge_of(subject: Subject, recipe: Recipe) -> Scorer:
    try:
        outputs = infer(fresh(subject), recipe.device)
    except Exception as error:
        raise NumstabError(f"The model fails on these inputs at full precision: {one_line(error)}") from error
    return Scorer(outputs, subject.batches)


def _proposals(
    prepared: Prepared, recipe: Recipe, budget: Budget, rounds: int, progress: Progress
) -> Iterator[_Proposal]:
    """The plain cast; and unless that will do, a rescaling and the best of what keeps modules in fp32."""
    model, format, numbers = prepared.subject.model, recipe.format, count()

    def trace(keep: Keep) -> Traced:
        number = next(numbers)
        stage = part_of(
            progress, number / (rounds + 1), (number + 1) / (rounds + 1), f"{format.name}, run {number + 1}"
        )
        return trace_code(prepared, recipe, keep_code(keep, format, model), stage)

    def proposal(keep: Keep, traced: Traced) -> _Proposal:
        peak = max((traced.peak(step) for step in traced.steps if step.format == format), default=0.0)
        return _Proposal(keep, keep_code(keep, format, model), traced.outcome, headroom_bits(peak, format))

    def shortfall(found: _Proposal) -> tuple[bool, float]:
        used = budget.used(found.outcome)
        return used > 1 or found.headroom_bits < HEADROOM_BITS, used

    structure, plain = Structure(model), trace(Keep())
    yield proposal(Keep(), plain)
    if found := find_rescale(structure, format, plain):
        code = rescale_code(found[0], format, model)
        outcome = verify_code(prepared.subject, prepared.reference.judge, recipe, code).outcome
        if outcome.harm < plain.outcome.harm or budget.used(outcome) <= 1:
            yield _Proposal(found[0], code, outcome, found[1])
    tried = [proposal(*found) for found in islice(keep_search.rounds(structure, format, budget, plain, trace), rounds)]
    if finite := [found for found in tried if found.outcome.finite]:
        yield min(finite, key=shortfall)


def _verified(proposal: _Proposal, recipe: Recipe, budget: Budget, subject: Subject, judges: list[Scorer]) -> Fix:
    run, change, name = verify_code(subject, judges[-1], recipe, proposal.code), proposal.change, recipe.format.name
    if isinstance(change, Rescale):
        kind, modules = "rescale", change.writers | change.tied_writers | change.readers
        layers = counted(len(change.writers | change.tied_writers), "layer")
        summary = f"Divide the results of {layers} by {2**change.power}, and run it all in {name}."
    elif modules := change.kept | change.widened:
        kind, summary = "keep", f"Run it in {name}, with {_kept_text(change)} in fp32."
    else:
        kind, summary = "cast", f"Cast it to {name} as it is."
    searched, unseen = (Measured(o.sqnr_db, o.kl, o.top1) for o in (proposal.outcome, run.outcome))
    within = max(budget.used(proposal.outcome), budget.used(run.outcome)) <= 1
    return Fix(
        kind=kind,
        format=name,
        summary=summary,
        met=within and proposal.headroom_bits >= HEADROOM_BITS,
        bytes=run.bytes,
        fp32_matmul_share=run.fp32_matmul_share,
        headroom_bits=proposal.headroom_bits,
        searched=searched,
        held_out=unseen if len(judges) > 1 else None,
        modules=tuple(module for module, _ in subject.model.named_modules() if module in modules),
        code=proposal.code,
    )


def _kept_text(keep: Keep) -> str:
    kept = " and ".join(sorted(keep.kept)) if len(keep.kept) <= 2 else counted(len(keep.kept), "module")
    inputs = (
        f"the input{'s' * (len(keep.widened) > 1)} of {counted(len(keep.widened), 'block')}" if keep.widened else ""
    )
    return " and ".join(filter(None, (kept, inputs)))


def _used(fix: Fix, budget: Budget) -> float:
    runs = filter(None, (fix.searched, fix.held_out))
    return max(budget.used(Outcome(not math.isnan(run.sqnr_db), run.sqnr_db, run.kl)) for run in runs)


def _evidence(subject: Subject, judges: list[Scorer], recipe: Recipe) -> str:
    half = (len(subject.batches) + 1) // 2
    sizes = [
        f"{batches} batch{'es' * (batches > 1)} ({judge.extent})"
        for batches, judge in zip((half, len(subject.batches) - half), judges, strict=False)
    ]
    checked = (
        f"Searched on {sizes[0]}, and verified on another {sizes[1]} by running the code itself."
        if len(sizes) > 1
        else f"With just {sizes[0]}, nothing was held out, so the fix may fail on other inputs. Give several."
    )
    return " ".join((checked, f"Run {recipe.place}.", *subject.notes, *judges[0].notes))
