"""Tells a dump of activations from a checkpoint, and the noise that a sound run would have from a fault."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS, Format
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Role
from numstab_core.rules.dumps import Activation
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.matching import Pair
from numstab_core.tensors.naming import is_parameter, role_of

_SAMPLE, _FEWEST_DISTINCT = 4096, 16
_FEWEST_TENSORS = 3
_SUMS_DB = 18.0  # what a matmul's sums add to one rounding, where they are no wider than its result


def are_activations(pairs: Sequence[Pair]) -> bool:
    """They are not named as parameters are, and share the axes of their batch, as matrices of weights do not."""
    tensors = [pair.reference for pair in pairs]
    if any(side.quantised for pair in pairs for side in (pair.reference, pair.candidate)):
        return False
    if all(role_of(tensor) is Role.ACTIVATION for tensor in tensors):
        return True
    stored = sum(is_parameter(t.name) or role_of(t) in (Role.OPTIMIZER, Role.GRADIENT) for t in tensors)
    batches = Counter(tensor.shape[0] for tensor in tensors if len(tensor.shape) > 1)
    alike = max(batches.values(), default=0)
    return stored <= len(tensors) / 10 and alike >= max(_FEWEST_TENSORS, 0.7 * len(tensors))


def held_in(pair: Pair) -> Format | None:
    """A 16-bit format that either side was computed in, and widened from for saving."""
    for side in (pair.candidate, pair.reference):
        values = widen(side.read(start := max(side.size - _SAMPLE, 0) // 2, min(start + _SAMPLE, side.size)))
        values = values[np.isfinite(values) & (values != np.rint(values))]
        for format in (FORMATS[name] for name in reversed(MODEL_FORMATS) if FORMATS[name].bits < side.format.bits):
            if len(np.unique(values)) >= min(_FEWEST_DISTINCT, side.size) and np.array_equal(
                round_to(values, format), values
            ):
                return format
    return None


def along_the_run(measured: Sequence[MeasuredPair], thresholds: Thresholds) -> Iterator[Activation]:
    """Each tensor, with the worst SQNR of all before it."""
    level, broken = math.inf, False
    for place, each in enumerate(measured):
        own = each.row["expected_db"] - (_SUMS_DB if each.format.precision > 11 else 0)
        case = Activation(
            each.row,
            each.format,
            each.rms_error,
            thresholds,
            level=min(level, own),
            after_nan=broken,
            is_last=place == len(measured) - 1,
        )
        yield case
        level = min(level, each.row["sqnr_db"]) if case.tells_the_noise else level
        broken |= bool(each.row["mismatched"] or each.row["nan"])
