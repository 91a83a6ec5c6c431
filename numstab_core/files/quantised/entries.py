"""What a checkpoint lists for a quantised weight: one tensor of its values, or its parts as unread."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numstab_core.files.quantised.stored_weight import DecodedWeight, dtype_of
from numstab_core.files.tensor import QuantisedStorage, Tensor, VerbatimTensor
from numstab_core.numerics.formats import FP32
from numstab_core.results.skipped import Skipped


def decoded_tensor(name: str, decoded: DecodedWeight, parts: Sequence[Tensor | Skipped]) -> Tensor:
    """Make the tensor that reads as a quantised weight's values. `parts` begins with the codes."""
    quantised = QuantisedStorage(decoded.stored_as, decoded.like, sum(map(_stored_bytes, parts)))
    identity = tuple(part.identity if isinstance(part, Tensor) else part.name for part in parts)
    role = parts[0].role if isinstance(parts[0], Tensor) else ""
    values = decoded.values
    return Tensor(
        name=name,
        shape=values.shape,
        format=FP32,
        read=values.read,
        identity=identity,
        role=role,
        assumption=decoded.assumption,
        quantised=quantised,
    )


def unknown_layout(cause: str) -> str:
    return f"it is part of a quantised weight whose layout is not known: {cause}"


def left_unread(part: Tensor | Skipped, reason: str) -> Skipped:
    """Mark a part of a weight as unread.

    It can still be copied. Packed integers hold an unknown number of values, so their bytes are counted.
    """
    if isinstance(part, Tensor):
        return VerbatimTensor(part.name, reason, part.shape, part.format.dtype, part.read, unread=part.size)
    return replace(part, reason=reason, unread=max(_stored_bytes(part), part.unread, 1))


def for_activations(scale: Tensor) -> Skipped:
    """Set aside a scale for activations.

    It gets no verdict, since no format applies to it. But one NaN in it would spoil every output.
    """
    if not np.isfinite(scale.read(0, scale.size).astype(np.float64)).all():
        return left_unread(scale, "it is a scale for activations, and is NaN or infinite")
    reason = "a scale for quantising activations, which stays as it is"
    return VerbatimTensor(scale.name, reason, scale.shape, scale.format.dtype, scale.read)


def _stored_bytes(part: Tensor | Skipped) -> int:
    if isinstance(part, Tensor):
        return part.stored_bytes
    return math.prod(part.shape) * dtype_of(part).itemsize if isinstance(part, VerbatimTensor) else 0
