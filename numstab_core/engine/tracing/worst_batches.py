"""Picks the few batches that are worth tracing op by op, which costs several runs and much memory."""

import math
from collections.abc import Sequence

from numstab_core.engine.evaluate import Evaluation
from numstab_core.results.outputs.slices import OutputSlice

MOST_TRACED = 3  # batches that are picked for their harm
MOST_POSITIONS = 1024  # tokens or patches in those together, unless one alone has more
_COMPARABLE = 0.01  # of the worst batch's harm. A sounder batch would only blur the cause.
NEARLY_AS_BAD = 0.5  # of that harm


def worst_batches(evaluation: Evaluation, headroom_bits: float, focus: OutputSlice | None = None) -> list[int]:
    """The indices of the batches to trace, the most harmful first. If there are few, that is all of them.

    Each part of a pipeline has its own. For each op that comes within `headroom_bits` of the format's limit, a batch on
    which it does is added. Only a trace can tell such a peak from a mask, or from an overflow that does no harm. The
    error of the `focus` counts as harm.
    """
    sizes = [evaluation.task.size_of(batch) for batch in evaluation.batches]
    if fit_in_one_trace(sizes):
        return list(range(len(sizes)))
    harms = evaluation.harms()
    if focus:
        harms[focus.batch] += focus.error
    by_harm = sorted(range(len(harms)), key=lambda index: -harms[index])
    worst = by_harm[0]
    chosen = []
    parts = [evaluation.task.part_of(batch) for batch in evaluation.batches]
    for part in dict.fromkeys(parts[index] for index in by_harm):
        chosen += _most_harmful([index for index in by_harm if parts[index] == part], harms, sizes)
    if harms[worst] == math.inf:
        return chosen
    if focus and focus.batch not in chosen:
        chosen.append(focus.batch)

    limit = evaluation.candidate.precision.narrow.largest / 2**headroom_bits
    near_limit = [
        {(site, peak == math.inf) for site, peak in result.peaks.items() if peak >= limit}
        for result in evaluation.results
    ]
    uncovered = set().union(*near_limit).difference(*(near_limit[index] for index in chosen))
    while uncovered:
        covers_most = max(range(len(near_limit)), key=lambda index: len(near_limit[index] & uncovered))
        chosen.append(covers_most)
        uncovered -= near_limit[covers_most]
    return chosen


def _most_harmful(by_harm: Sequence[int], harms: Sequence[float], sizes: Sequence[int]) -> list[int]:
    """The first few of these indices that fit in one trace. A very large batch gives way to one nearly as bad."""
    nearly_as_bad = [index for index in by_harm if harms[index] >= NEARLY_AS_BAD * harms[by_harm[0]]]
    first = next((index for index in nearly_as_bad if sizes[index] <= MOST_POSITIONS), by_harm[0])
    chosen = [first]
    for index in [index for index in by_harm if index != first][: MOST_TRACED - 1]:
        if harms[index] >= _COMPARABLE * harms[first] and fit_in_one_trace([sizes[i] for i in (*chosen, index)]):
            chosen.append(index)
    return chosen


def fit_in_one_trace(sizes: Sequence[int]) -> bool:
    """Whether batches of these sizes can all be traced together."""
    return len(sizes) == 1 or (len(sizes) <= MOST_TRACED and sum(sizes) <= MOST_POSITIONS)
