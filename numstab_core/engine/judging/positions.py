"""Tries a longer input on a model that counts its positions in 16 bits. bf16 tells them apart only up to 256."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from numstab_core.base.errors import NumstabError
from numstab_core.engine.evaluate import Evaluation, evaluate
from numstab_core.engine.judging.growth import Peaks, horizon_of, largest_of_each_part
from numstab_core.engine.ops import op_names
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Verdict
from numstab_core.rules.outputs import OutputCase, verdict_by_error_size
from numstab_core.rules.running.positions import POSITIONS, CountedPositions

_COUNTING = op_names.CASTS | {"arange", "cumsum"}


def lost_positions(evaluation: Evaluation, output: OutputCase, peaks: Peaks) -> Iterator[Finding]:
    """A finding if an op's peak is the input's length, and the output fails on one that the format cannot count to."""
    candidate, task = evaluation.candidate, evaluation.task
    format = candidate.precision.narrow
    exact_up_to = 2**format.precision
    counting = {site: peak for site, peak in peaks.items() if site.op in _COUNTING and 1 < peak <= exact_up_to}
    batches = largest_of_each_part(task, evaluation.batches) if counting and format.bits == 16 else []
    for axis in (axis for batch in batches for axis in task.axes_of(batch) if axis.dimensions == 1):
        site = next((site for site, peak in counting.items() if peak in (axis.size - 1, axis.size)), None)
        size = min(horizon_of(axis), 2 * exact_up_to)
        if site is None or size <= exact_up_to + 1:
            continue
        with suppress(NumstabError):  # the model has a limit that it does not declare
            (longer,) = evaluate(
                evaluation.reference, [candidate], task, [axis.resized(size)], align=evaluation.align, generate=False
            )
            verdict = verdict_by_error_size(replace(output, outcome=longer.outcome()))
            if verdict is not Verdict.SAFE:
                name = candidate.precision.name
                yield POSITIONS.choose(CountedPositions(site, format, name, size, axis.unit, verdict))
