"""Runs fixes on every batch, by their own code, and scores them as a trace would."""

from collections.abc import Sequence
from dataclasses import dataclass

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.evaluate import Sweep, sweep
from numstab_core.engine.executable import Runner
from numstab_core.engine.precision import Precision
from numstab_core.models.tasks.generated_text import writer_for
from numstab_core.models.tasks.task import Task
from numstab_core.results.outcome import Outcome
from numstab_core.results.vocabulary import Status

NOT_FINITE = "The output is not finite in fp32 either, so no choice of formats can help."


@dataclass(frozen=True)
class Verified:
    swept: Sweep
    outcome: Outcome


def verify(
    runner: Runner, task: Task, precisions: Sequence[Precision], progress: Progress, wider: Runner | None = None
) -> list[Verified]:
    """One for each precision, or none if there is no batch. `wider` is the same model, to be the reference."""
    if not (total := len(runner.batches)):
        return []

    def report(sweeps: list[Sweep]) -> None:
        if sweeps[0].tallies[-1].status is Status.REFERENCE_NOT_FINITE:
            raise NumstabError(NOT_FINITE)
        progress(len(sweeps[0].tallies) / total, f"{len(sweeps[0].tallies):,} of {total:,}")

    writer, found = writer_for(runner, task), []
    for swept in sweep(runner, task, precisions, report, wider and wider.with_batches(runner.batches)):
        outcome = task.outcome(swept.tallies)
        if writer and task.written_batches is None and outcome.scored:
            outcome = writer.add_to(outcome, swept.precision)[0]
        found.append(Verified(swept, outcome))
    return found
