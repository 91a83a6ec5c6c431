"""Refuses a file whose tensors claim far more than it stores, which would take for ever to read."""

from collections.abc import Iterable, Iterator

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.files import limits
from numstab_core.files.tensor import Entry, Tensor


def within_view_limit(entries: Iterable[Entry], stored: int, source: str) -> Iterator[Entry]:
    """Pass the entries on, then raise NumstabError if they claim far more than the `stored` bytes."""
    claimed: dict[object, Tensor] = {}
    for entry in entries:
        if isinstance(entry, Tensor):
            claimed[entry.identity] = entry
        yield entry
    total = sum(tensor.stored_bytes for tensor in claimed.values())
    if total > limits.CLAIMED_PER_STORED_BYTE * stored + limits.CLAIMED_ALLOWANCE:
        largest = max(claimed.values(), key=lambda tensor: tensor.size)
        raise NumstabError(
            f"{source} stores {size_text(stored)}, but its views claim {size_text(total)}, which is past the limit. "
            f"The largest is {largest.name or 'its tensor'}, of shape {list(largest.shape)}. Save it as plain values, "
            "without `expand`."
        )
