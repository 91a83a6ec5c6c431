"""Lines up the candidate's ops with the reference's. The two runs need not have the same ops, so never by index."""

from collections.abc import Mapping

from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpKey, OpRecord


def counterpart_of(
    key: OpKey, shape: tuple[int, ...], first_input: OpRecord | None, reference: Mapping[OpKey, tuple[int, ...]]
) -> OpKey | None:
    """The reference's op that gave the same value, if any. `reference` has the shape of each of its ops' results."""
    counterpart: OpKey | None = key
    # A cast or a clamp that only the candidate has stands for the value that went into it.
    if key not in reference and key.site.op in op_names.CASTS | op_names.CLAMPS:
        counterpart = first_input.counterpart if first_input else None
    if counterpart and reference.get(counterpart) == shape:
        return counterpart
    return None
