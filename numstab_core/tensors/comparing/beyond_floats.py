"""What can set two checkpoints apart although their floating-point tensors agree: integers, and rounded activations."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from numstab_core.files.quantised.config import config_in
from numstab_core.files.quantised.finding import is_for_activations
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import VerbatimTensor
from numstab_core.results.skipped import Skipped
from numstab_core.rules.pairs import IntegerPair
from numstab_core.rules.rule import Location
from numstab_core.tensors.comparing.matching import match_names

_VALUES_PER_READ = 1 << 20


def integer_pairs(reference: Checkpoint, candidate: Checkpoint, renames: Mapping[str, str]) -> Iterator[IntegerPair]:
    """Compare the tensors of integers or booleans that both sides have, such as token ids and masks."""
    left, right = _integers(reference), _integers(candidate)
    if not left or not right:
        return
    partners = match_names([*reference.tensors, *left], [*candidate.tensors, *right], renames)
    for name, tensor in left.items():
        partner = right.get(partners.get(name, ""))
        if partner:
            yield IntegerPair(Location(name), _differing(tensor, partner))


def _integers(checkpoint: Checkpoint) -> dict[str, VerbatimTensor]:
    """Its tensors of whole numbers, without the scalars, which are counters."""
    return {
        name: tensor
        for name, tensor in checkpoint.verbatim.items()
        if tensor.dtype.kind in "biu" and tensor.shape and not tensor.unread
    }


def _differing(reference: VerbatimTensor, candidate: VerbatimTensor) -> int:
    """Count the places at which two tensors differ. If their sizes do, all count."""
    sizes = math.prod(reference.shape), math.prod(candidate.shape)
    if sizes[0] != sizes[1]:
        return max(sizes)
    ranges = ((start, min(start + _VALUES_PER_READ, sizes[0])) for start in range(0, sizes[0], _VALUES_PER_READ))
    return sum(int(np.count_nonzero(reference.read(*span) != candidate.read(*span))) for span in ranges)


def unmeasured_activations(reference: Checkpoint, candidate: Checkpoint) -> tuple[Skipped, ...]:
    """List the candidate's activations as unread if it alone rounds them, since its weights do not show that error."""
    if not _rounds_activations(candidate) or _rounds_activations(reference):
        return ()
    reason = "it rounds activations or its KV cache as it runs, which `numstab diff` measures"
    return (Skipped("The candidate's running error", reason, unread=1),)


def _rounds_activations(checkpoint: Checkpoint) -> bool:
    folders = {shard.path.parent for shard in checkpoint.shards}
    has_scales = any(map(is_for_activations, checkpoint.verbatim))
    return has_scales or any(config_in(folder).rounds_activations for folder in folders)
