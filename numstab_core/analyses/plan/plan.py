"""The plan: the cheapest fix that lets a model run in fp16 or bf16, verified by running its code. See docs/fixes.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, zip_longest
from typing import Any

from numstab_core.analyses.defaults import MAX_KL
from numstab_core.analyses.plan import fix_kinds
from numstab_core.analyses.plan.budget import ErrorBudget, budget_for, check_budget
from numstab_core.analyses.plan.keep_search import Searching, best_keeping
from numstab_core.analyses.plan.ranking import Description, Priced, evidence_for, priced, ranked, why_none
from numstab_core.analyses.plan.rescaling import find_rescale
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS, Plan
from numstab_core.analyses.plan.verifying import NOT_FINITE, Verified, verify
from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions, checked_forecast
from numstab_core.backends.torch.precision.python_code import python_code
from numstab_core.backends.torch.structure import Structure, stored_bytes
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.engine.baseline import Baseline, TracedRun, recorded_baseline
from numstab_core.engine.blame import assign_blame
from numstab_core.engine.evaluate import are_few, outcome_of, worst_batches
from numstab_core.engine.executable import Runner
from numstab_core.engine.op_records import OpRecord, by_site
from numstab_core.engine.precision import Precision, expand_recipe
from numstab_core.models.inputs.prompt import InputOptions, Place
from numstab_core.models.sources.open_model import resolve_any
from numstab_core.models.sources.subject import GraphSubject, Subject
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.models.tasks.scoring import OwnMetric
from numstab_core.numerics.formats import FP64, MODEL_FORMATS
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.outcome import Outcome
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.outputs import DOUBTFUL_REFERENCE, DoubtfulReference
from numstab_core.rules.rule import Location
from numstab_core.rules.running.nan_causes import ORIGIN, FirstSpoilt
from numstab_core.rules.task_measures import LIMITS

# Runs for growing a fix, for pruning it, and for pruning the widest one if none has worked.
_RUNS_IN_ASKED_FORMAT, _RUNS_IN_OTHER = (7, 5, 40), (3, 0, 0)
_NOTABLE_SHARE = 0.1  # of the error, for an op whose module is kept at once


def plan(
    model: Any,
    inputs: Any = None,
    format: str = "fp16",
    max_kl: float = MAX_KL,
    *,
    min_sqnr_db: float | None = None,
    data: Place | Sequence[Place] | None = None,
    target: str | None = None,
    image: Place | None = None,
    output_kind: str | None = None,
    metric: OwnMetric | None = None,
    device: str = "cpu",
    progress: Progress = silent,
) -> Plan:
    """Find the cheapest way to run `model` in `format` within a budget, and verify it on batches that were held out.

    The model, its inputs and its output are given as for `trace`, except that each text is a batch of its own. The
    first half of the batches is searched. `max_kl` applies to logits; any other output must reach `min_sqnr_db`, by
    default 30. The task's own measures, and `metric`, must stay short of risky.

        found = plan(model, [batch_1, batch_2], "fp16")
        print(found.met, found.code)

    For an .onnx file, `convert(model, "out.onnx", plan=found)` writes the fix.

    Raises NumstabError as `trace` does, and if the output is not finite in fp32 either.
    """
    format = expand_recipe(Recipe.CAST, format).format
    check_budget(max_kl, min_sqnr_db)
    prompt = InputOptions(inputs, target, image, apart=True, data=data)
    subject = resolve_any(model, prompt, OutputOptions(output_kind, metric), effort_of_plan(device), progress)
    return plan_for(subject, format, device, max_kl, min_sqnr_db, progress)


def effort_of_plan(device: str) -> RunOptions:
    """That of a usual one, which finds four fixes in four rounds."""
    return RunOptions(parse_device(device), candidates=4, traces=4)


@dataclass(frozen=True)
class _Proposal:
    precision: Precision
    outcome: Outcome  # on the batches that were traced, as is the headroom
    headroom_bits: float
    counted: frozenset[Site]  # the ops whose peaks reach the output


@dataclass(frozen=True)
class _Found:
    proposals: list[_Proposal]
    ending: str  # as in `Kept`
    overflow: Site | None  # of the fp32 reference itself


_Runs = list[tuple[Verified, Verified | None]]  # of each proposal, on the searched and on the held-out batches


def plan_for(
    subject: Subject | GraphSubject,
    format: str,
    device: str,
    max_kl: float,
    min_sqnr_db: float | None,
    progress: Progress,
) -> Plan:
    subject.check_whole()
    if isinstance(subject, GraphSubject):
        from numstab_core.analyses.plan.onnx.graph_search import plan_graph  # it needs the onnx extra

        subject.check_runnable(effort_of_plan(device))
        return plan_graph(subject, format, max_kl, min_sqnr_db, progress)
    effort, half = effort_of_plan(device), (len(subject.batches) + 1) // 2
    progress(0, f"Expect {checked_forecast(subject.label, subject.model, subject.batches, effort)}")
    with isolated(effort.device):
        runner = TorchRunner(subject, effort.device)
        searched, unseen = (runner.with_batches(part) for part in (subject.batches[:half], subject.batches[half:]))
        budget, found = _search(subject, searched, format, max_kl, min_sqnr_db, progress)
        tried = [proposal.precision for proposal in found.proposals]

        def verified(wider: Runner | None) -> _Runs:
            first = verify(searched, subject.task, tried, part_of(progress, 0.8, 0.9, "Verifying the fixes"), wider)
            rest = verify(unseen, subject.task, tried, part_of(progress, 0.9, 1, "Verifying on held-out inputs"), wider)
            return list(zip_longest(first, rest))

        runs, of_reference, flaw = _against_a_sound_reference(subject, effort, found.overflow, verified)
    structure = Structure(runner.model)
    fixes = [_fix(proposal, *own, budget, structure, flaw) for proposal, own in zip(found.proposals, runs, strict=True)]
    evidence = evidence_for(subject, *runs[0], runner.place(tried[0]), "by running the code itself")
    why = "" if flaw else why_none(format, fixes, found.ending)
    evidence = " ".join(filter(None, (of_reference, why, evidence)))
    size = stored_bytes(runner.model)
    return Plan(subject.label, format, budget.max_kl, budget.min_sqnr_db, size, ranked(fixes, format), evidence)


def _against_a_sound_reference(
    subject: Subject, effort: RunOptions, overflow: Site | None, verified: Callable[[Runner | None], _Runs]
) -> tuple[_Runs, str, str]:
    """In fp64 if fp32 overflows. With the runs come a sentence on the reference, and the flaw of a doubtful one."""
    if overflow is None:
        return verified(None), "", ""
    try:
        checked_forecast(subject.label, subject.model, subject.batches, replace(effort, reference=FP64))
        runs = verified(TorchRunner(subject, effort.device, FP64))
    except NumstabError as error:
        doubt = DOUBTFUL_REFERENCE.choose(DoubtfulReference(overflow, str(error)))
        return verified(None), f"{doubt.message} {doubt.advice}", "It is unverified, as the fp32 reference overflows."
    return runs, f"{overflow} overflows in fp32 too, so the fixes were verified against fp64.", ""


def _search(
    subject: Subject, runner: TorchRunner, format: str, max_kl: float, min_sqnr_db: float | None, progress: Progress
) -> tuple[ErrorBudget, _Found]:
    """On the few batches on which a plain cast does worst."""
    whole = None
    if not are_few(positions := subject.positions[: len(runner.batches)]):
        stage = part_of(progress, 0, 0.1, "Finding the worst inputs")
        (plain,) = verify(runner, subject.task, [fix_kinds.casting(format)], stage)
        whole = runner if plain.outcome.metrics.keys() & LIMITS else None
        runner = runner.with_batches([runner.batches[i] for i in worst_batches(plain.swept, positions, HEADROOM_BITS)])
    baseline = recorded_baseline(runner, subject.task)
    if not baseline.scorer.finite:
        origin = baseline.first_non_finite
        raise NumstabError(
            f"{NOT_FINITE} {ORIGIN.choose(FirstSpoilt(origin, Location())).message}" if origin else NOT_FINITE
        )
    budget, structure = budget_for(baseline.scorer.extent, max_kl, min_sqnr_db), Structure(runner.model)
    other = next(name for name in MODEL_FORMATS if name != format)
    own = _proposals(baseline, whole, structure, format, budget, _RUNS_IN_ASKED_FORMAT, part_of(progress, 0.1, 0.6))
    others = _proposals(baseline, whole, structure, other, budget, _RUNS_IN_OTHER, part_of(progress, 0.6, 0.8))
    return budget, _Found(own.proposals + others.proposals, own.ending, own.overflow or others.overflow)


def _proposals(
    baseline: Baseline,
    whole: Runner | None,
    structure: Structure,
    format: str,
    budget: ErrorBudget,
    runs: tuple[int, int, int],
    progress: Progress,
) -> _Found:
    """The plain cast; and unless that will do, a rescaling and the best of what keeps modules in fp32.

    A few batches cannot show a share of changed labels, so the metrics come from those of `whole`, if given.
    """
    numbers = count()

    def trace(precision: Precision) -> TracedRun:
        number = next(numbers)
        start, stop = (min(each / (sum(runs[:2]) + 1), 1) for each in (number, number + 1))
        stage = part_of(progress, start, stop, f"{format}, run {number + 1}")
        trial = baseline.trace(precision, stage)
        if whole is None:
            return trial
        return replace(
            trial, outcome=replace(trial.outcome, metrics=outcome_of(whole, baseline.task, precision).metrics)
        )

    def proposal(trial: TracedRun) -> _Proposal:
        narrow = trial.precision.narrow
        peak = max((trial.peak(op) for op in trial.ops if op.format == narrow), default=0.0)
        return _Proposal(trial.precision, trial.outcome, headroom_bits(peak, narrow), frozenset(trial.counted_sites()))

    def shortfall(trial: TracedRun) -> tuple[bool, float]:
        used = budget.used(trial.outcome)
        return used > 1 or proposal(trial).headroom_bits < HEADROOM_BITS, used

    def culprits(trial: TracedRun) -> list[OpRecord]:
        blame = assign_blame(trial, False, partial(baseline.round_only, trial.precision))
        sites = by_site(blame.shares).values()
        return [ops[0] for ops in sites if sum(map(blame.shares.__getitem__, ops)) > _NOTABLE_SHARE]

    proposals = [proposal(plain := trace(fix_kinds.casting(format)))]
    if found := find_rescale(structure, plain):
        outcome = outcome_of(baseline.runner, baseline.task, rescaled := fix_kinds.rescaling(format, found[0]))
        if outcome.harm < plain.outcome.harm or budget.used(outcome) <= 1:
            proposals.append(_Proposal(rescaled, outcome, found[1], frozenset(plain.counted_sites())))
    keeping, ending = best_keeping(Searching(structure, budget, trace, culprits, shortfall), plain, *runs)
    return _Found(proposals + ([proposal(keeping)] if keeping else []), ending, plain.overflow_in_reference())


def _fix(
    proposal: _Proposal,
    searched: Verified,
    held_out: Verified | None,
    budget: ErrorBudget,
    structure: Structure,
    flaw: str,
) -> Priced:
    precision = proposal.precision
    kind, summary, modules = fix_kinds.describe(precision)
    peak = max((peak for site, peak in searched.swept.highest_peaks().items() if site in proposal.counted), default=0.0)
    headroom = min(proposal.headroom_bits, headroom_bits(peak, precision.narrow))
    description = Description(kind, summary, structure.in_order(modules), python_code(precision))
    return priced(precision, description, searched, held_out, budget, headroom, flaw)
