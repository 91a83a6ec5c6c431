"""Proposes fixes for a graph, from the plain cast up to ever more nodes in fp32. See docs/onnx.md."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count
from statistics import fmean

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.analyses.plan.fix_search import Description, Proposal
from numstab_core.analyses.plan.leads import Leads
from numstab_core.analyses.plan.onnx.constants import clampable_constants
from numstab_core.analyses.plan.onnx.fix_description import describe
from numstab_core.analyses.plan.onnx.more_inputs import with_enough_inputs
from numstab_core.analyses.plan.onnx.node_search import NodeSearch
from numstab_core.analyses.plan.onnx.ranges import Ranges
from numstab_core.analyses.plan.onnx.trials import Trial, Trials, edited
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.running.latent import lost_epsilons, unmeasured_nodes
from numstab_core.base.progress import Progress
from numstab_core.engine.precision import Precision
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.skipped import Skipped

_HARMLESS = 0.1  # of the budget, for moving constants
# Shares of the budget. The later ones are for when other inputs turn out worse than those that were searched.
_AIMS = (0.6, 0.36, 0.1, 0.02, 0.002)
_MOST_TRIED = 4  # batches
_USUAL_RUNS = 100  # for the progress bar


class GraphSearch:
    """The `FixSearch` for ONNX. Each round has one proposal, which is more cautious than the last."""

    why_none = ""
    overflow_in_reference = None
    holds_input_by_input = True

    def __init__(self, model: OnnxModel, format: str, progress: Progress) -> None:
        self._model = model
        self._graph = model.graph
        self._format = format
        self._progress = progress
        self._run_numbers = count(1)
        self._narrowable = {node for node in model.graph.nodes.values() if node.narrowable}
        self.plain_cast = edited(model.graph, format, self._narrowable, {})
        self.fp32_bytes = model.graph.bytes

    def describe(self, precision: Precision) -> Description:
        return describe(self._graph, precision)

    def with_enough_inputs(self, model: LoadedModel) -> tuple[LoadedModel, Skipped | None]:
        return with_enough_inputs(model, self._model)

    def rounds(self, leads: Leads) -> Iterator[list[Proposal]]:
        """First the plain cast, then every node that may leave fp32, and then ever fewer of those."""
        format = FORMATS[self._format]
        plain_cast = leads.plain_cast
        ranges = Ranges(self._model, plain_cast.batches, format, {})
        yield [Proposal(self.plain_cast, ranges.headroom_bits(self._narrowable))]

        trials = self._trials_on_worst_batches(leads)
        constants = clampable_constants(
            self._graph, format, lambda moved: self._budget_share(trials, (), moved) > _HARMLESS
        )
        if constants:
            ranges = Ranges(self._model, plain_cast.batches, format, constants)

        def proposal(narrow: Collection[Node]) -> Proposal:
            return Proposal(edited(self._graph, self._format, narrow, constants), ranges.headroom_bits(narrow))

        growing = {site.module for site in leads.forecast_peaks}
        eligible = [node for node in self._eligible_nodes(ranges, constants) if not self._meets(node, growing)]
        used = {trial: trial.run(set(eligible), constants) for trial in trials}
        if eligible and _share_of(list(used.values()), leads.budget) <= 1:
            yield [proposal(set(eligible))]
        hardest = max(trials, key=lambda trial: used[trial].used)
        search = NodeSearch(self._graph, eligible, lambda narrow: self._budget_share([hardest], narrow, constants))
        for aim in _AIMS:
            narrow = search.narrow(aim, lambda nodes: self._budget_share(trials, nodes, constants))
            if narrow:
                yield [proposal(narrow)]

    def _trials_on_worst_batches(self, leads: Leads) -> list[Trials]:
        """Trials for a few batches, the worst first. Among those that fail alike, one with padding tests the masks."""
        plain_cast = leads.plain_cast
        harms = (leads.near_miss or plain_cast).harms()
        if leads.focus:
            harms[leads.focus.batch] = math.inf

        def badness(index: int) -> tuple[float, bool]:
            mask = plain_cast.batches[index].kwargs.get("attention_mask")
            return harms[index], mask is not None and not mask.all()

        worst, *others = (plain_cast.batches[i] for i in sorted(range(len(harms)), key=badness, reverse=True))
        first = Trials(self._model, worst, leads.task, self._format, leads.budget)
        return [first, *(first.on_batch(batch) for batch in others[: _MOST_TRIED - 1])]

    def _budget_share(
        self, trials: Sequence[Trials], narrow: Collection[Node], constants: Mapping[str, float]
    ) -> float:
        """The share of the budget that these batches use, with those nodes narrow and those constants moved."""
        number = next(self._run_numbers)
        self._progress(min(number / _USUAL_RUNS, 1), f"Rounding groups of nodes, run {number}")
        return _share_of([trial.run(narrow, constants) for trial in trials], trials[0].budget)

    def _meets(self, node: Node, names: Collection[str]) -> bool:
        """Whether the node is one of these, or reads a result of one."""
        makers = filter(None, map(self._graph.makers.get, node.inputs))
        return any(other.name in names for other in (node, *makers))

    def _eligible_nodes(self, ranges: Ranges, constants: Mapping[str, float]) -> list[Node]:
        """The nodes that may leave fp32: their values have room, all of them were measured, and no epsilon is lost."""
        graph = self._graph
        casts = cast_plan_for(graph, edited(graph, self._format, self._narrowable, constants))
        guards = [node for node, _ in lost_epsilons(graph, casts)]
        guarded = [reader for node in guards for reader in graph.readers.get(node.outputs[0], ())]
        doubtful = {*unmeasured_nodes(self._model.machine, casts), *guards, *guarded}
        return [node for node in casts.operands if ranges.has_room(node) and node not in doubtful]


def _share_of(trials: Sequence[Trial], budget: ErrorBudget) -> float:
    """The mean share of the budget in these trials, or that of a hard input if it is larger."""
    on_a_hard_input = budget.used_on_a_hard_input([trial.sqnr_db for trial in trials])
    return max(fmean(trial.used for trial in trials), on_a_hard_input)
