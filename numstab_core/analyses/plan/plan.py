"""The plan: the cheapest fix that lets a model run in fp16 or bf16, verified by running its code. See docs/fixes.md."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numstab_core.analyses.defaults import MAX_KL
from numstab_core.analyses.plan.budget import BudgetOptions, ErrorBudget
from numstab_core.analyses.plan.fix_search import FixSearch
from numstab_core.analyses.plan.leads import Leads, forecast_peaks
from numstab_core.analyses.plan.module_search import ModuleSearch
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS, Fix, Plan
from numstab_core.analyses.plan.verified_fixes import VerifiedFix, Verifier, ranked
from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.engine.judge import doubt_about_reference
from numstab_core.engine.judging.checking import inputs_text
from numstab_core.engine.precision import Precision, expand_recipe
from numstab_core.engine.tracing.worst_batches import worst_batches
from numstab_core.models.inputs.hold_out import Split, hold_out
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.models.sources.cluster_workers import workers_in_fewer_bits
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.outputs.scoring import CustomMetric
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.results.checks import CheckName, CheckStatus, held_against
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.coverage import unknown_findings, unread

PLAN_INPUTS = InputOptions(apart=True, with_small_pictures=True, ignores_other_variants=True)
_ENOUGH_HELD_OUT = 4  # batches. With fewer, a fix often meets none of the inputs that are hard for it.


def plan(
    model: Any,
    inputs: Any = None,
    format: str = "fp16",
    max_kl: float = MAX_KL,
    *,
    min_sqnr_db: float | None = None,
    data: DataPath | Sequence[DataPath] | None = None,
    target: str | None = None,
    image: DataPath | None = None,
    input_size: int | None = None,
    output_kind: str | None = None,
    metric: CustomMetric | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
    **thresholds: float,
) -> Plan:
    """Find the cheapest way to run `model` in `format` within a budget, and verify it on batches that were held out.

    The model, its inputs and its output are given as for `trace`, except that each text is a batch of its own. Every
    second batch is held out of the search. `max_kl` applies to logits; any other output must reach `min_sqnr_db`, by
    default 30. The fixed model must also be judged safe, by the `thresholds` that `trace` takes.

        found = plan(model, [batch_1, batch_2], "fp16")
        print(found.met, found.code)

    For an .onnx file, `convert(model, "out.onnx", plan=found)` writes the fix.

    Raises NumstabError as `trace` does, and if the output is not finite in fp32 either.
    """
    format = expand_recipe(Recipe.CAST, format).format
    budget = BudgetOptions(max_kl, min_sqnr_db, thresholds)
    run_options = replace(plan_run_options(device), scheduler=scheduler)
    input_options = replace(PLAN_INPUTS, text=inputs, target=target, image=image, data=data, input_size=input_size)
    loaded = open_model(ModelSource.of(model), input_options, OutputOptions(output_kind, metric), run_options, progress)
    return plan_for(loaded, format, budget, run_options, progress)


def plan_run_options(device: str | None) -> RunOptions:
    """What a usual plan asks of a model: it finds four fixes, and traces each once more to judge it."""
    return RunOptions(candidates=4, traces=6).for_device(device)


@dataclass(frozen=True)
class _Attempt:
    """The fixes that one search has found, the best first."""

    split: Split
    verifier: Verifier
    budget: ErrorBudget
    fixes: list[VerifiedFix]
    about_reference: str  # a sentence for the evidence, if fp32 overflows too
    doubt: str  # what remains of that


def plan_for(
    model: LoadedModel, format: str, budget_options: BudgetOptions, run_options: RunOptions, progress: Progress
) -> Plan:
    """Search for a fix and verify it. If it fails where the search had not looked, search once more, and look there."""
    model.check_whole()
    with isolated(run_options.device), ExitStack() as stack:
        reference = model.executable.prepared(run_options, model.batches, progress)
        search = _search_for(reference, format, stage_progress(progress, 0.1, 0.8))
        model, lacking = search.with_enough_inputs(model)
        forecast = forecast_peaks(reference, format, model.task, model.batches)
        workers = stack.enter_context(workers_in_fewer_bits(model, reference, run_options))
        verifier_for = partial(Verifier, reference, model.task, workers)
        attempt_on = partial(_attempt, search, verifier_for, budget_options, forecast, progress)
        attempt = attempt_on(hold_out(model.batches, every=2, origin_of=model.task.origin_of), None)
        near_miss = _near_miss(attempt, format)
        if near_miss:
            attempt = attempt_on(_split_that_shows(near_miss, attempt), near_miss.fix.precision)
        best = attempt.fixes[0]
        checks = attempt.verifier.checks_of(best, attempt.budget)

    fixes = tuple(verified.fix for verified in attempt.fixes)
    if lacking:
        fixes = tuple(_unproven(fix, lacking) if fix.met else fix for fix in fixes)
        checks = held_against(checks, unknown_findings([lacking]), {unread.kind: (CheckName.OUTPUT, CheckStatus.OPEN)})
    evidence = [
        attempt.about_reference,
        "" if attempt.doubt else _why_none(format, attempt.fixes, search),
        _what_was_checked(attempt.split, best),
        inputs_text(best.evaluation),
        f"Before any fix, it was run {reference.describe_run(search.plain_cast)}.",
        *model.notes,
        *best.searched.extent.notes,
    ]
    return Plan(
        source=model.label,
        format=format,
        max_kl=attempt.budget.max_kl,
        min_sqnr_db=attempt.budget.min_sqnr_db,
        fp32_bytes=search.fp32_bytes,
        fixes=fixes,
        evidence=" ".join(filter(None, evidence)),
        checks=checks,
    )


def _unproven(fix: Fix, lacking: Skipped) -> Fix:
    return replace(fix, met=False, summary=f"{fix.summary} It passes on these inputs, but {lacking.reason}.")


def _attempt(
    search: FixSearch,
    verifier_for: Callable[[Split], Verifier],
    budget_options: BudgetOptions,
    forecast: dict[Site, float],
    progress: Progress,
    split: Split,
    near_miss: Precision | None,
) -> _Attempt:
    """Have the search propose fixes, round by round, until one is verified."""
    verifier = verifier_for(split)
    known = [search.plain_cast, *([near_miss] if near_miss else [])]
    evaluations = verifier.evaluations_of(known, stage_progress(progress, 0, 0.1, "Trying a plain cast"))
    plain_cast, *missed = (evaluation.part(verifier.searched) for evaluation in evaluations)
    budget = budget_options.for_output(plain_cast.outcome().extent)
    fixes: list[VerifiedFix] = []
    about_reference = doubt = ""
    for proposals in search.rounds(Leads(plain_cast, next(iter(missed), None), budget, forecast)):
        if search.overflow_in_reference:
            about_reference, doubt = _second_opinion(verifier, search.overflow_in_reference)
        tried = [verified.fix.precision for verified in fixes]
        new = [proposal for proposal in proposals if proposal.precision not in tried]
        fixes += verifier.verify(new, search, budget, doubt, stage_progress(progress, 0.8, 1, "Verifying the fixes"))
        if any(verified.fix.met for verified in fixes):
            break
    return _Attempt(split, verifier, budget, ranked(fixes, search.plain_cast.format), about_reference, doubt)


def _near_miss(attempt: _Attempt, format: str) -> VerifiedFix | None:
    """If no fix in the format has passed, the nearest that failed only in inputs or slices that were not searched."""
    in_format = [verified for verified in attempt.fixes if verified.fix.format == format]
    if attempt.doubt or any(verified.fix.met for verified in in_format):
        return None
    for verified in in_format:
        is_out_of_range = any(
            check.name == CheckName.RANGE and check.status == CheckStatus.FAILED for check in verified.checks
        )
        can_see_more = len(attempt.split.held_out) > 1  # one must stay held out
        if can_see_more and (verified.failed_only_held_out or is_out_of_range):
            return verified
        if attempt.budget.hidden_slice(verified.searched):
            return verified
    return None


def _split_that_shows(near_miss: VerifiedFix, attempt: _Attempt) -> Split:
    """The same batches, with those on which the fix did worst no longer held out. At least one still is."""
    seen, held_out = attempt.split
    focus = attempt.budget.hidden_slice(near_miss.evaluation.outcome())
    worst = [index - len(seen) for index in worst_batches(near_miss.evaluation, HEADROOM_BITS, focus)]
    moved = [index for index in worst if index >= 0][: len(held_out) // 2]
    return Split(
        seen=[*seen, *(held_out[index] for index in moved)],
        held_out=[batch for index, batch in enumerate(held_out) if index not in moved],
    )


def _search_for(model: BackendModel, format: str, progress: Progress) -> FixSearch:
    """A module is fixed by its submodules, and a graph by its nodes, so each has a search of its own."""
    if isinstance(model, TorchModel):
        return ModuleSearch(model, format, progress)
    if not model.is_graph:
        raise NumstabError("A plan needs a torch module or an ONNX graph.")
    from numstab_core.analyses.plan.onnx.graph_search import GraphSearch  # these need the onnx extra
    from numstab_core.backends.onnx.onnx_model import OnnxModel

    assert isinstance(model, OnnxModel)
    return GraphSearch(model, format, progress)


def _second_opinion(verifier: Verifier, overflow: Site) -> tuple[str, str]:
    """Switch to fp64, as fp32 overflows. Returns a sentence for the evidence, and the doubt that remains, if any."""
    try:
        verifier.use_float64()
    except NumstabError as error:
        finding = doubt_about_reference(overflow, error)
        return f"{finding.message} {finding.advice}", "It is unverified, as the fp32 reference overflows."
    return f"{overflow} overflows in fp32 too, so the fixes were verified against fp64.", ""


def _why_none(format: str, fixes: Sequence[VerifiedFix], search: FixSearch) -> str:
    """Why no fix in the format that was asked for meets the budget. It is empty if one does."""
    in_format = [verified for verified in fixes if verified.fix.format == format]
    if any(verified.fix.met for verified in in_format):
        return ""
    if any(verified.failed_only_held_out for verified in in_format):
        return f"In {format}, what passed the search failed on the held-out inputs. Give more inputs like those."
    return (
        f"In {format}, {search.why_none or 'none of the fixes that were tried passes on all of the searched inputs'}."
    )


def _what_was_checked(split: Split, fix: VerifiedFix) -> str:
    def size(batches: Sequence[Any], outcome: Outcome) -> str:
        return f"{len(batches):,} {'batches' if len(batches) > 1 else 'batch'} ({outcome.extent})"

    searched = size(split.seen, fix.searched)
    if fix.held_out is None:
        return f"With just {searched}, nothing was held out, so the fix may fail on other inputs. Give several."
    checked = f"Searched on {searched}, and verified on another {size(split.held_out, fix.held_out)}."
    if len(split.held_out) < _ENOUGH_HELD_OUT:
        return f"{checked} With so few held out, the fix may fail on the next input. Give more before you rely on it."
    return checked
