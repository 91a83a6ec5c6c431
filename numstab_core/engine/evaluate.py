"""Runs candidates on every batch, one batch at a time, and picks the few that are worth tracing op by op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from numstab_core.engine.baseline import Scoring, tallies_of
from numstab_core.engine.batch_metrics import BatchMetrics, check_scorable, pooled
from numstab_core.engine.executable import Cost, Runner
from numstab_core.engine.precision import Precision
from numstab_core.results.outcome import Outcome, SampleCount
from numstab_core.results.sites import Site

MOST_BLAMED = 3  # batches
MOST_POSITIONS = 1024  # tokens or patches in those together, unless one alone has more
_COMPARABLE = 0.01  # of the worst batch's harm. A sounder batch would only blur the cause.


@dataclass
class Sweep:
    """One candidate on all the batches so far."""

    precision: Precision
    tallies: list[BatchMetrics] = field(default_factory=list)
    peaks: list[dict[Site, float]] = field(default_factory=list)
    cost: Cost | None = None

    def highest_peaks(self) -> dict[Site, float]:
        highest: dict[Site, float] = {}
        for peaks in self.peaks:
            highest |= {site: peak for site, peak in peaks.items() if peak > highest.get(site, 0.0)}
        return highest


def sweep(
    runner: Runner,
    task: Scoring,
    precisions: Sequence[Precision],
    after_batch: Callable[[list[Sweep]], None],
    wider: Runner | None = None,
) -> list[Sweep]:
    """The reference runs once for all candidates, on `wider` if that is given. No output outlives its batch."""
    sweeps, runs = [Sweep(precision) for precision in precisions], list(map(runner.run, precisions))
    for batch, reference in zip(runner.batches, (wider or runner).run_reference(), strict=True):
        scorer = task.scorer(reference.outputs, [batch])
        for swept, executions in zip(sweeps, runs, strict=True):
            execution = next(executions)
            swept.tallies += tallies_of(scorer, execution)
            swept.peaks.append(execution.peaks)
            swept.cost = swept.cost + execution.cost if swept.cost and execution.cost else execution.cost
        after_batch(sweeps)
    for swept in sweeps:
        check_scorable(sum((tally.extent for tally in swept.tallies), SampleCount()))
    return sweeps


def outcome_of(runner: Runner, task: Scoring, precision: Precision) -> Outcome:
    return task.outcome(sweep(runner, task, [precision], lambda _: None)[0].tallies)


def are_few(positions: Sequence[int]) -> bool:
    """Whether batches of these sizes can all be traced, which makes a sweep needless."""
    return len(positions) == 1 or (len(positions) <= MOST_BLAMED and sum(positions) <= MOST_POSITIONS)


def worst_batches(swept: Sweep, positions: Sequence[int], headroom_bits: float) -> list[int]:
    """Those with the most harm. Then, for each op that comes near the format's limit anywhere, one where it does.

    Only a trace can tell such a peak from a mask, or from an overflow that does no harm.
    """
    harms = [pooled([tally]).harm for tally in swept.tallies]
    worst, *others = sorted(range(len(harms)), key=lambda index: -harms[index])
    chosen = [worst]
    for index in others[: MOST_BLAMED - 1]:
        if harms[index] >= _COMPARABLE * harms[worst] and are_few([positions[i] for i in (*chosen, index)]):
            chosen.append(index)
    if harms[worst] == math.inf:
        return chosen
    limit = swept.precision.narrow.largest / 2**headroom_bits
    near = [{(site, peak == math.inf) for site, peak in peaks.items() if peak >= limit} for peaks in swept.peaks]
    unseen = set().union(*near).difference(*(near[index] for index in chosen))
    while unseen:
        chosen.append(max(range(len(near)), key=lambda index: len(near[index] & unseen)))
        unseen -= near[chosen[-1]]
    return chosen
