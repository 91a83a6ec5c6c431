"""Proposes fixes for a torch module: the plain cast, a rescaling, and keeping some modules in fp32."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple

from numstab_core.analyses.plan import fix_kinds
from numstab_core.analyses.plan.fix_search import Description, Proposal
from numstab_core.analyses.plan.keep_search import AIM, SearchContext, search_fp32_modules
from numstab_core.analyses.plan.leads import Leads
from numstab_core.analyses.plan.rescaling import find_rescale
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.structure import ModuleTree, stored_bytes
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import measure, merge_peaks
from numstab_core.engine.ops.op_records import OpRecord, by_site
from numstab_core.engine.precision import FixSubject, Precision, other_16_bit_format
from numstab_core.engine.tracing.blame import assign_blame
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun
from numstab_core.models.sources.functions import FunctionModule
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.sites import Site
from numstab_core.rules.task_measures import LIMITS

_NOTABLE_SHARE = 0.1  # of the error, for an op whose module is kept at once


class _RunLimits(NamedTuple):
    """How many traced runs each stage of the search may take."""

    growing: int
    pruning: int
    last_resort: int  # for pruning the widest fix, if no other has worked


class _CheapFixes(NamedTuple):
    """The fixes that leave nothing in fp32."""

    proposals: list[Proposal]
    works: bool  # whether the last of them does, on the traced batches


_IN_ASKED_FORMAT = _RunLimits(growing=7, pruning=5, last_resort=40)
_IN_OTHER_FORMAT = _RunLimits(growing=3, pruning=0, last_resort=0)


class ModuleSearch:
    """The `FixSearch` for torch. It proposes fixes in the format that was asked for and in the other."""

    holds_input_by_input = False

    def __init__(self, model: TorchModel, format: str, progress: Progress) -> None:
        self._subject = _subject_of(model)
        self.plain_cast = self._cast_fix(format)
        self.fp32_bytes = stored_bytes(model.wide_module)
        self.why_none = ""
        self.overflow_in_reference: Site | None = None
        self._model = model
        self._structure = ModuleTree(model.wide_module)
        self._progress = progress

    def with_enough_inputs(self, model: LoadedModel) -> tuple[LoadedModel, None]:
        return model, None

    def describe(self, precision: Precision) -> Description:
        kind, summary, modules = fix_kinds.describe_fix(precision)
        return Description(kind, summary, self._structure.in_order(modules))

    def rounds(self, leads: Leads) -> Iterator[list[Proposal]]:
        """Search on the few batches on which the model has done worst."""
        worst = [leads.plain_cast.batches[index] for index in leads.worst_batches()]
        baseline = Baseline(self._model, leads.task, worst)
        format = self.plain_cast.format
        asked = _Trials(baseline, leads, _IN_ASKED_FORMAT, stage_progress(self._progress, 0, 0.7))
        other = _Trials(baseline, leads, _IN_OTHER_FORMAT, stage_progress(self._progress, 0.7, 1))
        plain = asked.trace(self.plain_cast)
        other_plain = other.trace(self._cast_fix(other_16_bit_format(format)))
        widest = max(plain, other_plain, key=lambda run: run.precision.narrow.largest)
        cheap = self._without_fp32(plain, widest, asked, leads)
        rescale = cheap.proposals[-1].precision.rescale
        # No fix could be cheaper, and each trace of a picture takes long. So the others wait to see if this one fails.
        if self._subject is FixSubject.DIFFUSERS and cheap.works and (rescale is None or rescale.survives_saving):
            yield cheap.proposals
        proposals, self.why_none = self._with_fp32(cheap, plain, asked)
        alternatives, _ = self._with_fp32(self._without_fp32(other_plain, widest, other, leads), other_plain, other)
        yield proposals + alternatives

    def _cast_fix(self, format: str) -> Precision:
        return replace(fix_kinds.cast_fix(format), applied_to=self._subject)

    def _without_fp32(self, plain: TracedRun, widest: TracedRun, trials: "_Trials", leads: Leads) -> _CheapFixes:
        """The plain cast, and a rescaling if that helps.

        `widest` is the plain cast in bf16, in which an overflow cannot hide the values that come after it.
        """
        self.overflow_in_reference = self.overflow_in_reference or plain.overflow_in_reference()
        cast = _proposal(plain)
        is_out_of_range = cast.headroom_bits < HEADROOM_BITS or not plain.outcome.scored
        rescaled = self._rescaled(plain, widest, leads) if is_out_of_range else None
        if rescaled:
            outcome = trials.baseline.measure(rescaled.precision)
            works = trials.budget.used(outcome) <= 1
            if works or outcome.harm < plain.outcome.harm:
                return _CheapFixes([cast, rescaled], works)
        fails, _ = trials.shortfall(plain)
        return _CheapFixes([cast], works=not fails)

    def _with_fp32(self, cheap: _CheapFixes, plain: TracedRun, trials: "_Trials") -> tuple[list[Proposal], str]:
        """The cheap fixes, and one that keeps modules in fp32. With them comes why the search for that gave up."""
        searching = SearchContext(self._structure, trials.budget, trials.trace, trials.culprits, trials.shortfall)
        limits = trials.limits._replace(last_resort=0) if cheap.works else trials.limits
        keeping, why_none = search_fp32_modules(searching, plain, *limits)
        return [*cheap.proposals, *([_proposal(keeping)] if keeping else [])], why_none

    def _rescaled(self, plain: TracedRun, widest: TracedRun, leads: Leads) -> Proposal | None:
        """A rescaling that has room for the peaks on all the searched batches, and on larger ones."""
        model, batches = self._model, leads.plain_cast.batches
        peaks = merge_peaks(execution.peaks for execution in model.under(widest.precision).run(batches))
        on_all_batches = widest.with_peaks(peaks).with_room_for(leads.forecast_peaks)
        found = find_rescale(self._structure, on_all_batches, plain.precision.narrow)
        if found is None:
            return None
        rescale, headroom = found
        precision = replace(plain.precision, rescale=rescale)
        if self._subject is FixSubject.DIFFUSERS:
            # Its folders cannot hold epsilons, which may be nothing beside such large values.
            foldable = replace(precision, rescale=replace(rescale, epsilons=(), settings=()))
            if leads.budget.used(measure(model, model.under(foldable), leads.task, batches)) <= AIM:
                precision = foldable
        return Proposal(precision, headroom, frozenset(plain.counted_sites()))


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


def _subject_of(model: TorchModel) -> FixSubject:
    if isinstance(model, DiffusersModel):
        return FixSubject.DIFFUSERS
    return FixSubject.FUNCTION if isinstance(model.module, FunctionModule) else FixSubject.MODULE


def _proposal(run: TracedRun) -> Proposal:
    headroom = headroom_bits(run.narrow_peak(), run.precision.narrow)
    return Proposal(run.precision, headroom, frozenset(run.counted_sites()))
