"""Keeps a reference's outputs, so that it runs once however many candidates and analyses are set against it."""

import shutil
import tempfile
from collections.abc import Callable, Hashable, Sequence

from numstab_core.backends.torch.spill import SpillingStore
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.executable import Execution, Generated, Raised

_SHARE_OF_THE_DISK = 0.25  # of what is free


class KeptOutputs:
    """Outputs by their batch. Large ones lie in temporary files, and those that find no room there are not kept."""

    def __init__(self) -> None:
        self._room = _SHARE_OF_THE_DISK * shutil.disk_usage(tempfile.gettempdir()).free
        self._store = SpillingStore()
        self._kept: dict[Hashable, tuple[Batch, Execution]] = {}  # each with its batch, whose id is in the key
        self._generated: dict[Hashable, tuple[Sequence[Batch], list[Generated] | Raised]] = {}

    def of(self, batch: Batch, how: Hashable, run: Callable[[], Execution]) -> Execution:
        """The result of `run`, or an earlier one for this very batch that was run alike. It must not be written to."""
        key = id(batch), how
        if key in self._kept:
            return self._kept[key][1]
        execution = run()
        size = sum(tensor.nbytes for tensor in tensors_in(execution.outputs))
        if size <= self._room:
            self._room -= size
            outputs = Batch(tuple(execution.outputs), {}).mapped(self._store.keep).args
            self._kept[key] = batch, Execution(list(outputs))
        return execution

    def generated_for(
        self, batches: Sequence[Batch], how: Hashable, generate: Callable[[], list[Generated] | Raised]
    ) -> list[Generated] | Raised:
        """The same for the text or the pictures that the reference generates."""
        key = *map(id, batches), how
        if key not in self._generated:
            self._generated[key] = batches, generate()
        return self._generated[key][1]
