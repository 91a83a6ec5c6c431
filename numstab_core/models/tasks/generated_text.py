"""Has a model write text on both sides, for the tasks that judge or show it."""

from dataclasses import replace
from functools import cached_property

from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.base.errors import one_line
from numstab_core.engine.executable import Runner
from numstab_core.engine.precision import Precision
from numstab_core.models.tasks.task import Task
from numstab_core.results.details import Generated
from numstab_core.results.outcome import Outcome

Tokens = list[list[int]]  # for each batch


class Writer:
    """The reference writes once, for any number of candidates."""

    def __init__(self, runner: TorchRunner, task: Task) -> None:
        self._runner, self._task = runner.with_batches(runner.batches[: task.written_batches]), task

    @cached_property
    def _expected(self) -> Tokens | Exception:
        return self._written(None)

    def _written(self, precision: Precision | None) -> Tokens | Exception:
        try:
            with self._runner.workload_under(precision) as workload:
                return [self._task.write(workload.model, batch) for batch in workload.batches]
        except Exception as error:
            return error

    def add_to(self, outcome: Outcome, precision: Precision) -> tuple[Outcome, Generated | None]:
        """The outcome with the metrics of the writing; and the first texts that differ, or else the first."""
        if not self._runner.batches or isinstance(expected := self._expected, Exception):
            return outcome, None
        found = self._written(precision)
        metrics = self._task.writing_metrics(expected, [[]] * len(expected) if isinstance(found, Exception) else found)
        outcome = replace(outcome, metrics=outcome.metrics | metrics) if outcome.scored else outcome
        if isinstance(found, Exception):
            return outcome, Generated(self._text(expected[0]), f"({one_line(found)})")
        pairs = list(zip(expected, found, strict=True))
        return outcome, Generated(*map(self._text, next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])))

    def _text(self, tokens: list[int]) -> str:
        return str(self._task.companions.tokenizer.decode(tokens, skip_special_tokens=True))


def writer_for(runner: Runner, task: Task) -> Writer | None:
    """A graph has no way to write on by itself."""
    return Writer(runner, task) if isinstance(runner, TorchRunner) else None
