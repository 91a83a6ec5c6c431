"""Proposes fixes for a torch module: the plain cast, a rescaling, and keeping some modules in fp32."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from numstab_core.analyses.plan import fix_kinds
from numstab_core.analyses.plan.fix_search import Description, Proposal
from numstab_core.analyses.plan.keep_search import SearchContext, search_fp32_modules
from numstab_core.analyses.plan.leads import Leads
from numstab_core.analyses.plan.rescaling import find_rescale
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.torch.structure import ModuleTree, stored_bytes
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import measure
from numstab_core.engine.ops.op_records import OpRecord, by_site
from numstab_core.engine.precision import Precision, other_16_bit_format
from numstab_core.engine.tracing.blame import assign_blame
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.sites import Site
from numstab_core.rules.task_measures import LIMITS

_NOTABLE_SHARE = 0.1  # of the error, for an op whose module is kept at once


class _RunLimits(NamedTuple):
    """How many traced runs each stage of the search may take."""

    growing: int
    pruning: int
    last_resort: int  # for pruning the widest fix, if no other has worked


_IN_ASKED_FORMAT = _RunLimits(growing=7, pruning=5, last_resort=40)
_IN_OTHER_FORMAT = _RunLimits(growing=3, pruning=0, last_resort=0)


class ModuleSearch:
    """The `FixSearch` for torch. It has one round, with fixes in the format that was asked for and in the other."""

    def __init__(self, model: TorchModel, format: str, progress: Progress) -> None:
        self.plain_cast = fix_kinds.cast_fix(format)
        self.fp32_bytes = stored_bytes(model.wide_module)
        self.why_none = ""
        self.overflow_in_reference: Site | None = None
        self._model = model
        self._structure = ModuleTree(model.wide_module)
        self._progress = progress

    def describe(self, precision: Precision) -> Description:
        kind, summary, modules = fix_kinds.describe_fix(precision)
        return Description(kind, summary, self._structure.in_order(modules))

    def rounds(self, leads: Leads) -> Iterator[list[Proposal]]:
        yield self._proposals(leads)

    def _proposals(self, leads: Leads) -> list[Proposal]:
        """Search on the few batches on which the model has done worst."""
        worst = [leads.plain_cast.batches[index] for index in leads.worst_batches()]
        baseline = Baseline(self._model, leads.task, worst)
        format = self.plain_cast.format
        asked = _Trials(baseline, leads, _IN_ASKED_FORMAT, stage_progress(self._progress, 0, 0.7))
        other = _Trials(baseline, leads, _IN_OTHER_FORMAT, stage_progress(self._progress, 0.7, 1))
        proposals, self.why_none = self._in_format(format, asked)
        alternatives, _ = self._in_format(other_16_bit_format(format), other)
        return proposals + alternatives

    def _in_format(self, format: str, trials: "_Trials") -> tuple[list[Proposal], str]:
        """The plain cast and, unless that will do, the other kinds of fix. With them comes why the search gave up."""
        plain = trials.trace(fix_kinds.cast_fix(format))
        self.overflow_in_reference = self.overflow_in_reference or plain.overflow_in_reference()
        proposals = [_proposal(plain)]
        found = find_rescale(self._structure, plain)
        if found:
            rescale, headroom = found
            rescaled = fix_kinds.rescale_fix(format, rescale)
            outcome = trials.baseline.measure(rescaled)
            if outcome.harm < plain.outcome.harm or trials.budget.used(outcome) <= 1:
                proposals.append(Proposal(rescaled, headroom, frozenset(plain.counted_sites())))
        searching = SearchContext(self._structure, trials.budget, trials.trace, trials.culprits, trials.shortfall)
        keeping, why_none = search_fp32_modules(searching, plain, *trials.limits)
        if keeping:
            proposals.append(_proposal(keeping))
        return proposals, why_none


class _Trials:
    """Runs and rates the fixes that the search for modules to keep wants to try."""

    def __init__(self, baseline: Baseline, leads: Leads, limits: _RunLimits, progress: Progress) -> None:
        self.baseline = baseline
        self.budget = leads.budget
        self._forecast_peaks = leads.forecast_peaks
        self.limits = limits
        self._progress = progress
        self._run_numbers = count()
        # A few batches cannot show a share of changed labels or a column's spread, so those are measured on all.
        plain_cast = leads.plain_cast
        self._all_batches = plain_cast.batches
        has_shares = bool(plain_cast.outcome().metrics.keys() & LIMITS)
        is_pooled = leads.focus is not None and leads.focus.is_pooled
        self._needs_all_batches = (has_shares or is_pooled) and len(baseline.batches) < len(plain_cast.batches)

    def trace(self, precision: Precision) -> TracedRun:
        number = next(self._run_numbers)
        usual_runs = self.limits.growing + self.limits.pruning + 1
        start, stop = min(number / usual_runs, 1), min((number + 1) / usual_runs, 1)
        run = self.baseline.trace(
            precision, stage_progress(self._progress, start, stop, f"{precision.format}, run {number + 1}")
        )
        run = run.with_room_for(self._forecast_peaks)
        if not self._needs_all_batches:
            return run
        model = self.baseline.model
        on_all = measure(model, model.under(precision), self.baseline.task, self._all_batches)
        return replace(run, outcome=replace(run.outcome, metrics=on_all.metrics, slices=on_all.slices))

    def shortfall(self, run: TracedRun) -> tuple[bool, float]:
        """Whether a fix fails, and the share of the budget that it uses."""
        used = self.budget.used(run.outcome)
        is_out_of_range = bool(run.infinite_tensors) or _proposal(run).headroom_bits < HEADROOM_BITS
        return used > 1 or is_out_of_range, used

    def culprits(self, run: TracedRun) -> list[OpRecord]:
        """One execution of each op that a trace would blame."""
        shares = assign_blame(run, False, partial(self.baseline.round_only, run.precision)).shares
        sites = by_site(shares).values()
        return [executions[0] for executions in sites if sum(shares[op] for op in executions) > _NOTABLE_SHARE]


def _proposal(run: TracedRun) -> Proposal:
    headroom = headroom_bits(run.narrow_peak(), run.precision.narrow)
    return Proposal(run.precision, headroom, frozenset(run.counted_sites()))
