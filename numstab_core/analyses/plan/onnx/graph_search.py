"""Finds the fixes for a graph, from the plain cast up, and stops at the first that holds. See docs/onnx.md."""

from collections.abc import Collection, Iterator
from itertools import count

from numstab_core.analyses.plan.budget import ErrorBudget, budget_for
from numstab_core.analyses.plan.onnx.constants import movable
from numstab_core.analyses.plan.onnx.fix_description import describe, flaw_of
from numstab_core.analyses.plan.onnx.node_search import NodeSearch
from numstab_core.analyses.plan.onnx.ranges import Ranges
from numstab_core.analyses.plan.onnx.trials import Trials, edited
from numstab_core.analyses.plan.ranking import Priced, evidence_for, priced, ranked, why_none
from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.analyses.plan.verifying import Verified, verify
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.onnx_model import OnnxRunner
from numstab_core.backends.onnx.running.latent import lost_epsilons, unreached
from numstab_core.base.progress import Progress, part_of
from numstab_core.engine.batch_metrics import pooled
from numstab_core.engine.evaluate import MOST_BLAMED
from numstab_core.engine.precision import Precision
from numstab_core.models.sources.subject import GraphSubject
from numstab_core.numerics.formats import FORMATS

_HARMLESS = 0.1  # of the budget, for moving constants
# Shares of the budget. The later ones are for when other inputs turn out worse than those that were searched.
_AIMS = (0.6, 0.36, 0.1, 0.02, 0.002)
_USUAL_RUNS = 100  # for the progress bar


def plan_graph(
    subject: GraphSubject, format: str, max_kl: float, min_sqnr_db: float | None, progress: Progress
) -> Plan:
    graph, half = subject.runner.graph, (len(subject.batches) + 1) // 2
    searched, unseen = (subject.runner.with_batches(part) for part in (subject.batches[:half], subject.batches[half:]))
    nodes = {node for node in graph.nodes.values() if node.narrowable}

    def verified(precision: Precision, start: float) -> tuple[Verified, Verified | None]:
        (first,) = verify(searched, subject.task, [precision], part_of(progress, start, start + 0.05, "Verifying"))
        held_out = verify(unseen, subject.task, [precision], part_of(progress, start + 0.05, start + 0.1, "Verifying"))
        return first, next(iter(held_out), None)

    plain = edited(graph, format, nodes, {})
    runs = verified(plain, 0)
    budget, ranges = budget_for(runs[0].outcome.extent, max_kl, min_sqnr_db), Ranges(searched, FORMATS[format], {})
    flaw = flaw_of(searched, plain)
    fixes: list[Priced] = [priced(plain, describe(graph, plain), *runs, budget, ranges.headroom_bits(nodes), flaw)]
    evidence = evidence_for(
        subject, *runs, "on onnxruntime, with sums in fp32 as on a GPU", "rounded as the written file will be"
    )
    if not fixes[0].fix.met:
        worst = _worst_first(searched, runs[0])
        for precision, headroom in _proposals(subject, searched, worst, ranges, format, budget, progress):
            if all(precision != each.fix.precision for each in fixes):
                checks = *verified(precision, 0.9), budget, headroom, flaw_of(searched, precision)
                fixes.append(priced(precision, describe(graph, precision), *checks))
            if fixes[-1].fix.met:
                break
    evidence = f"{why_none(format, fixes)} {evidence}".strip()
    return Plan(subject.label, format, budget.max_kl, budget.min_sqnr_db, graph.bytes, ranked(fixes, format), evidence)


def _worst_first(searched: OnnxRunner, plain: Verified) -> list[OnnxRunner]:
    """A few, each of one batch. Among those that fail alike, one with padding tries its masks."""

    def badness(place: int) -> tuple[float, bool]:
        mask = searched.batches[place].kwargs.get("attention_mask")
        return pooled([plain.swept.tallies[place]]).harm, mask is not None and not mask.all()

    places = sorted(range(len(searched.batches)), key=badness, reverse=True)
    return [searched.with_batches([searched.batches[place]]) for place in places[:MOST_BLAMED]]


def _proposals(
    subject: GraphSubject,
    searched: OnnxRunner,
    worst: list[OnnxRunner],
    ranges: Ranges,
    format: str,
    budget: ErrorBudget,
    progress: Progress,
) -> Iterator[tuple[Precision, float]]:
    """Ever more cautious ones, each with its headroom."""
    graph, first, numbers = searched.graph, Trials(worst[0], subject.task, format), count(1)
    trials = [first, *(Trials(runner, subject.task, format, first.deciding) for runner in worst[1:])]

    def used(narrow: Collection[Node], constants: dict[str, float], on: list[Trials]) -> float:
        number = next(numbers)
        progress(0.1 + 0.8 * min(number / _USUAL_RUNS, 1), f"Rounding groups of nodes, run {number}")
        return sum(each.used(budget, narrow, constants) for each in on) / len(on)

    if constants := movable(graph, FORMATS[format], lambda moves: used((), moves, trials) > _HARMLESS):
        ranges = Ranges(searched, FORMATS[format], constants)
    cast = cast_plan_for(graph, edited(graph, format, set(graph.nodes.values()), constants))
    guards = [node for node, _ in lost_epsilons(graph, cast)]
    doubtful = {*unreached(searched.machine, cast), *guards}
    doubtful |= {reader for node in guards for reader in graph.readers.get(node.outputs[0], ())}
    roomy = [node for node in cast.operands if ranges.has_room(node) and node not in doubtful]
    shares = {each: used(set(roomy), constants, [each]) for each in trials}
    if roomy and sum(shares.values()) <= len(shares):
        yield edited(graph, format, set(roomy), constants), ranges.headroom_bits(roomy)
    hardest = max(trials, key=shares.__getitem__)
    search = NodeSearch(graph, roomy, lambda narrow: used(narrow, constants, [hardest]))
    for aim in _AIMS:
        if narrow := search.narrow(aim, lambda some: used(some, constants, trials)):
            yield edited(graph, format, narrow, constants), ranges.headroom_bits(narrow)
