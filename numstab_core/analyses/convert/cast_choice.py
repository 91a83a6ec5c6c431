"""Chooses the format of each of a checkpoint's tensors, from the names and patterns that the user gave."""

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.checkpoint import Checkpoint, Source
from numstab_core.numerics.scaled.targets import Target
from numstab_core.rules.stored.stored_tensor import is_quantised_by_default
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.converting.chunk_cast import TensorCast
from numstab_core.tensors.converting.format_patterns import matching_patterns
from numstab_core.tensors.converting.selection import FormatsByPattern
from numstab_core.tensors.naming import label_all


def only_checkpoint(source: Source) -> Checkpoint:
    """The checkpoint to convert. Raises NumstabError if the source holds several steps of a training run."""
    if len(source.checkpoints) > 1:
        raise NumstabError(f"{source.label} holds {len(source.checkpoints)} steps. Open one by itself to convert it.")
    return without_bookkeeping(source).checkpoints[0]


def choose_casts(checkpoint: Checkpoint, by_pattern: FormatsByPattern) -> list[TensorCast]:
    """Give each floating-point tensor its format, or None if it is to stay as it is.

    A tensor that tools do not quantise, such as a norm's weight, gets fewer than 16 bits only if it is named in full.
    A tied tensor gets one format under all its names: that of the first pattern to cover any of them.
    """
    tensors = checkpoint.tensors | checkpoint.ties
    labels = label_all(tensors.values())
    pattern_of = matching_patterns(tensors, by_pattern)
    # Full names come before patterns, and each kind is in the order given.
    priority = {pattern: (pattern not in tensors, index) for index, pattern in enumerate(by_pattern)}

    by_identity: dict[object, Target | None] = {}
    for name in sorted(pattern_of, key=lambda name: priority[pattern_of[name]]):
        tensor = tensors[name]
        format = by_pattern[pattern_of[name]]
        quantises_by_pattern = format is not None and format.bits < 16 and name not in by_pattern
        if quantises_by_pattern and not is_quantised_by_default(len(tensor.shape), labels[name].role):
            format = None
        by_identity.setdefault(tensor.identity, format)
    return [TensorCast(tensor, by_identity.get(tensor.identity)) for tensor in tensors.values()]
