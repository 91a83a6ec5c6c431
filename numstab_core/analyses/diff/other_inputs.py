"""Has a model run other batches than those by which its outputs are scored."""

import copy
from collections.abc import Sequence
from typing import Any

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.workload import Batch


def with_other_inputs(model: BackendModel, batches: Sequence[Batch], others: Sequence[Batch]) -> BackendModel:
    """A torch model or a graph that runs the matching one of `others` whenever it is given one of `batches`."""
    pairs = {id(batch): (batch, other) for batch, other in zip(batches, others, strict=True)}  # which keeps ids in use
    changed: Any = copy.copy(model)
    adapt = changed.adapt_inputs

    def adapt_other(batch: Batch) -> Batch:
        _, other = pairs[id(batch)]
        adapted: Batch = adapt(other)
        return adapted

    changed.adapt_inputs = adapt_other
    assert isinstance(changed, BackendModel)
    return changed
