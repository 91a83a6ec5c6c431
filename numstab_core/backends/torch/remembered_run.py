"""Keeps a model's outputs, so that it runs once for candidates that cannot all be in memory together."""

from collections.abc import Iterator, Sequence

from numstab_core.backends.torch.spill import SpillingStore
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.executable import Executable, Execution


class RememberedRun:
    """A run of some batches that can be gone through many times. Large outputs are kept in temporary files."""

    def __init__(self, model: Executable, batches: Sequence[Batch]) -> None:
        self._still_to_run = model.run(batches)
        self._executions: list[Execution] = []
        self._store = SpillingStore()

    def __iter__(self) -> Iterator[Execution]:
        yield from list(self._executions)
        for execution in self._still_to_run:
            kept = Batch(tuple(execution.outputs), {}).mapped(self._store.keep)
            self._executions.append(Execution(list(kept.args)))
            yield self._executions[-1]
