"""Sets inputs aside, so that whatever was fitted to the others can be checked on data that it has not seen."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from numstab_core.backends.torch.private import tree_leaves
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.numerics.arrays import as_array


class Split(NamedTuple):
    seen: list[Batch]  # for a search or a calibration
    held_out: list[Batch]


def hold_out(batches: Sequence[Batch], every: int, origin_of: Callable[[Batch], Hashable] = id) -> Split:
    """Hold out one batch in `every`, from all over the data, since a file's start may be of one kind.

    The last one is always held out, unless it is the only one. A repeat of an earlier batch is left out altogether,
    since it would prove nothing. Batches with the same origin count as one.
    """
    batches = distinct(batches)
    origins = list(dict.fromkeys(map(origin_of, batches)))
    count = max(len(origins) // every, 1) if len(origins) > 1 else 0
    held_out = set(origins[::-every][:count])
    return Split(
        seen=[batch for batch in batches if origin_of(batch) not in held_out],
        held_out=[batch for batch in batches if origin_of(batch) in held_out],
    )


def distinct(batches: Sequence[Batch]) -> list[Batch]:
    """The batches, with one of any that are the same."""
    return list({fingerprint(batch): batch for batch in batches}.values())


def fingerprint(batch: Batch) -> bytes:
    """A digest of the batch's values. An object that is neither a tensor nor an array counts by how it prints."""
    digest = hashlib.sha256()
    for value in tree_leaves((batch.args, batch.kwargs)):
        arrays = [value] if isinstance(value, np.ndarray) else [as_array(t.to_dense()) for t in tensors_in(value)]
        for array in arrays:
            digest.update(repr(array.shape).encode() + array.tobytes())
        if not arrays:
            digest.update(repr(value).encode())
    return digest.digest()
