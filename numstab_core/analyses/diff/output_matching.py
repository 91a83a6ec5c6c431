"""Runs both models on every batch, and scores the candidate's outputs against the reference's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.engine.batch_metrics import BatchMetrics, check_scorable
from numstab_core.models.sources.subject import EvalSet
from numstab_core.models.tasks.picking import numbers_in
from numstab_core.results.run import Skipped
from numstab_core.results.vocabulary import Status

Running = Callable[[Batch], Any]  # gives a model's output


@dataclass
class Swept:
    tallies: list[BatchMetrics] = field(default_factory=list)
    raised: str = ""  # by the candidate, the first time
    lacking: set[str] = field(default_factory=set)  # outputs that only the reference has
    integers: int = 0  # among the outputs, such as indices
    other_integers: int = 0

    def compare_integers(self, expected: Any, found: Any) -> None:
        sides = ([each for each in tensors_in(side) if not each.is_floating_point()] for side in (expected, found))
        for x, y in (pair for pair in zip(*sides, strict=False) if pair[0].shape == pair[1].shape):
            self.integers, self.other_integers = self.integers + x.numel(), self.other_integers + int((x != y).sum())

    @property
    def skipped(self) -> list[Skipped]:
        """Ports often leave out BERT's pooler, which few use."""
        reason = "only the reference gives this output"
        return [Skipped(name, reason, unread=int(name != "pooler_output")) for name in sorted(self.lacking)]


def run_both(subject: EvalSet, reference: Running, candidate: Running, progress: Progress) -> Swept:
    swept = Swept()
    for number, batch in enumerate(subject.batches):
        progress(number / len(subject.batches), f"Running both on input {number + 1:,} of {len(subject.batches):,}")
        try:
            expected = reference(batch)
        except Exception as error:
            raise NumstabError(f"The reference fails on input {number + 1:,}: {one_line(error)}") from error
        try:
            names = {name for name, _ in numbers_in(expected)}
            swept.compare_integers(expected, found := candidate(batch))
            expected, found = _alike(expected, found)
            swept.lacking |= names - {name for name, _ in numbers_in(expected)} - {""}
        except NumstabError:
            raise
        except Exception as error:
            swept.raised, found = swept.raised or one_line(error), None
        check_scorable((scorer := subject.task.scorer([expected], [batch])).extent)
        if not scorer.finite or found is None:
            swept.tallies += scorer.unscored(Status.RAISED if scorer.finite else Status.REFERENCE_NOT_FINITE)
        else:
            swept.tallies += scorer.tally([found])
    return swept


def _alike(expected: Any, found: Any) -> tuple[Any, Any]:
    """A port may return its outputs under other names, or only the main one."""
    ours, theirs = numbers_in(expected), numbers_in(found)
    if [name for name, _ in ours] == [name for name, _ in theirs] or not ours or not theirs:
        return expected, found if found is not None else ()
    shared = dict(ours).keys() & dict(theirs).keys() - {""}
    named = [(name, x, dict(theirs)[name]) for name, x in dict(ours).items() if name in shared]
    ours, theirs = ([(name, value) for name, value in side if name not in shared] for side in (ours, theirs))
    pairs = [(name or str(place), x, y) for place, ((name, x), (_, y)) in enumerate(zip(ours, theirs, strict=False))]
    pairs = [(name, x, y.view(x.shape) if x.squeeze().shape == y.squeeze().shape else y) for name, x, y in pairs]
    pairs = named + [(name, x, y) for name, x, y in pairs if x.shape == y.shape or not named]
    return {name: x for name, x, _ in pairs}, {name: y for name, _, y in pairs}
