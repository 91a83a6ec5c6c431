"""Verifies a search's proposals on all batches, has the judge rule on them, and ranks them as a plan's fixes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.analyses.plan.fix_search import FixSearch, Proposal
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS, Fix
from numstab_core.backends.backend import BackendModel
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.batch_metrics import pool_batches
from numstab_core.engine.evaluate import Evaluation, Workers, evaluate
from numstab_core.engine.judge import BaselineCache, judge
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.engine.precision import Precision
from numstab_core.engine.tracing.op_trace import Baseline
from numstab_core.exporters.python_file import PythonExporter
from numstab_core.models.inputs.hold_out import Split
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.checks import Check
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.vocabulary import Status, Verdict
from numstab_core.rules.outputs import OUTPUT, main_figures
from numstab_core.rules.rule import Location
from numstab_core.rules.running.nan_causes import ORIGIN, FirstNonFinite

_MOSTLY_FP32 = 0.5  # of the matmul work; beyond it, a fix has lost the point of the format


@dataclass(frozen=True)
class VerifiedFix:
    """A fix, with what it takes to rank it and to describe its evidence."""

    fix: Fix
    used: float  # the share of the budget
    failed_only_held_out: bool
    searched: Outcome
    held_out: Outcome | None
    evaluation: Evaluation  # on the searched batches, and then on the held-out ones
    checks: tuple[Check, ...]  # empty if it missed the budget, and so was not judged


class Verifier:
    """Runs fixes by their own code on the searched batches, and then on those that were held out."""

    def __init__(self, reference: BackendModel, task: Task, workers: Workers | None, split: Split) -> None:
        self.searched = slice(len(split.seen))
        self._held_out = slice(len(split.seen), None)
        self._reference = reference
        self._task = task
        self._workers = workers
        self._batches = [*split.seen, *split.held_out]
        self._evaluations: list[Evaluation] = []
        self._baselines = BaselineCache()

    def use_float64(self) -> None:
        """Verify against fp64 from now on. Raises NumstabError if the model cannot run in that."""
        wide = self._reference.in_float64(self._batches)
        for _ in wide.run(self._batches[:1]):
            pass
        self._reference = wide
        self._workers = None  # they have it in fp32
        self._evaluations = []

    def evaluations_of(self, precisions: Sequence[Precision], progress: Progress) -> list[Evaluation]:
        """Evaluate each on all batches, unless that has been done. Raises NumstabError if fp32 is not finite."""

        def after_batch(evaluations: list[Evaluation]) -> None:
            done = len(evaluations[0].results)
            if evaluations[0].results[-1].metrics.status is Status.REFERENCE_NOT_FINITE:
                raise NumstabError(self._why_not_finite(done - 1))
            progress(done / len(self._batches), f"input {done:,} of {len(self._batches):,}")

        known = [evaluation.candidate.precision for evaluation in self._evaluations]
        new = [precision for precision in precisions if precision not in known]
        if new:
            candidates = [self._reference.under(precision) for precision in new]
            self._evaluations += evaluate(
                self._reference, candidates, self._task, self._batches, after_batch=after_batch, workers=self._workers
            )
        return [self._evaluations[[*known, *new].index(precision)] for precision in precisions]

    def _why_not_finite(self, batch_index: int) -> str:
        problem = "The output is not finite in fp32 either, so no choice of formats can help."
        origin = Baseline(self._reference, self._task, [self._batches[batch_index]]).first_non_finite
        return f"{problem} {ORIGIN.choose(FirstNonFinite(origin, Location())).message}" if origin else problem

    def verify(
        self, proposals: Sequence[Proposal], search: FixSearch, budget: ErrorBudget, doubt: str, progress: Progress
    ) -> list[VerifiedFix]:
        """A `doubt` is a sentence about the reference, which fails every fix."""
        evaluations = self.evaluations_of(
            [proposal.precision for proposal in proposals], stage_progress(progress, 0, 0.5)
        )
        fixes = []
        for index, (proposal, evaluation) in enumerate(zip(proposals, evaluations, strict=True)):
            progress(0.5 + 0.5 * index / len(proposals), "checking the range of their values")
            fixes.append(self._verified(proposal, evaluation, search, budget, doubt))
        return fixes

    def _verified(
        self, proposal: Proposal, evaluation: Evaluation, search: FixSearch, budget: ErrorBudget, doubt: str
    ) -> VerifiedFix:
        precision = proposal.precision
        unseen = evaluation.part(self._held_out)
        searched = evaluation.part(self.searched).outcome()
        held_out = unseen.outcome() if unseen.results else None
        used = max(budget.used(searched), budget.used(held_out) if held_out else 0.0)
        if search.holds_input_by_input:
            sqnrs_db = [pool_batches([metrics]).sqnr_db for metrics in evaluation.batch_metrics]
            used = max(used, budget.used_on_a_hard_input(sqnrs_db))

        peaks = evaluation.part(self.searched).highest_peaks()
        peak = max((peaks.get(site, 0.0) for site in proposal.counted_sites), default=0.0)
        headroom = min(proposal.headroom_bits, headroom_bits(peak, precision.narrow))
        has_room = headroom >= HEADROOM_BITS
        judgement = self._judged(evaluation, budget) if used <= 1 and has_room and not doubt else None
        objection = _objection(judgement, evaluation, budget) if judgement else doubt

        description = search.describe(precision)
        cost = (unseen if held_out else evaluation).total_cost()
        assert cost
        fix = Fix(
            kind=description.kind,
            format=precision.format,
            summary=f"{description.summary} {objection}".strip(),
            met=used <= 1 and has_room and not objection,
            bytes=cost.bytes,
            fp32_matmul_share=cost.wide_matmul_share,
            headroom_bits=headroom,
            searched=main_figures(searched, budget.thresholds),
            held_out=main_figures(held_out, budget.thresholds) if held_out else None,
            modules=description.modules,
            code=PythonExporter().code(precision),
            precision=precision,
        )
        failed_only_held_out = budget.used(searched) <= 1 < used and has_room and not doubt
        checks = judgement.checks if judgement else ()
        return VerifiedFix(fix, used, failed_only_held_out, searched, held_out, evaluation, checks)

    def _judged(self, evaluation: Evaluation, budget: ErrorBudget) -> Judgement:
        return judge(evaluation, budget.thresholds, baselines=self._baselines).without_trace()

    def checks_of(self, verified: VerifiedFix, budget: ErrorBudget) -> tuple[Check, ...]:
        return verified.checks or self._judged(verified.evaluation, budget).checks


def _objection(judgement: Judgement, evaluation: Evaluation, budget: ErrorBudget) -> str:
    """Why the judge does not call the fixed model safe. It is empty if the judge does."""
    if judgement.verdict is not Verdict.SAFE:
        return (judgement.objections or [OUTPUT.choose(judgement.output)])[0].message
    is_against_fp64 = judgement.evaluation.reference is not evaluation.reference
    if is_against_fp64 and budget.used(judgement.output.outcome) > 1:
        return "It misses the budget against fp64, which is the reference since fp32 overflows too."
    return ""


def ranked(fixes: Iterable[VerifiedFix], format: str) -> list[VerifiedFix]:
    """The fixes that meet the budget, the cheapest first, and then the others, the nearest first."""

    def rank(verified: VerifiedFix) -> tuple[Any, ...]:
        fix = verified.fix
        if not fix.met:
            return True, verified.used, fix.format != format
        return False, fix.fp32_matmul_share > _MOSTLY_FP32, fix.format != format, fix.bytes, len(fix.modules)

    return sorted(fixes, key=rank)
