"""Tells a dump of activations from a checkpoint, and the noise that a sound run would have from a fault."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS, Format
from numstab_core.numerics.masks import MILDEST_FILL
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Role
from numstab_core.rules.dumps import ActivationCase
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.matching import Pair
from numstab_core.tensors.naming import is_parameter, role_of

_SAMPLE, _FEWEST_DISTINCT = 4096, 16
_FEWEST_TENSORS, _FEWEST_OF_A_WHOLE_RUN = 3, 20
_FEWEST_ROWS, _FEWEST_IN_A_ROW, _AT_ONCE = 4, 16, 1 << 20
_BUILT_UP_DB = 23.0  # beyond one rounding, in the deepest tensors of sound runs
_SUMS_DB = 18.0  # what a matmul's sums add to one rounding, where they are no wider than its result


def are_activations(pairs: Sequence[Pair]) -> bool:
    """They are not named as parameters are, and share the axes of their batch, as matrices of weights do not.

    Square matrices share an axis too, so they do not count.
    """
    tensors = [pair.reference for pair in pairs]
    if any(side.quantised for pair in pairs for side in (pair.reference, pair.candidate)):
        return False
    if all(role_of(tensor) is Role.ACTIVATION for tensor in tensors):
        return True
    stored = sum(is_parameter(t.name) or role_of(t) in (Role.OPTIMIZER, Role.GRADIENT) for t in tensors)
    batches = Counter(tensor.shape[0] for tensor in tensors if len(tensor.shape) > 2 or len(set(tensor.shape)) == 2)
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


def rows_db(pair: Pair) -> tuple[float, float]:
    """The SQNR of the worst row, such as a token, and of the median one. A small row counts as of the usual size."""
    width = pair.reference.shape[-1] if pair.reference.shape else 1
    if width < _FEWEST_IN_A_ROW or pair.size < _FEWEST_ROWS * width:
        return math.inf, math.inf
    step, parts = max(_AT_ONCE // width, 1) * width, []
    for start in range(0, pair.size, step):
        x, y = (side.astype(np.float64).reshape(-1, width) for side in pair.read(start, min(start + step, pair.size)))
        x, y = (np.where((x > MILDEST_FILL) & (abs(x) < 1e100) & (abs(y) < 1e100), side, 0) for side in (x, y))
        parts.append((np.square(x).sum(1), np.square(y - x).sum(1)))
    signal, noise = map(np.concatenate, zip(*parts, strict=True))
    with np.errstate(divide="ignore", invalid="ignore"):
        each = np.where(noise > 0, 10 * np.log10(np.maximum(signal, np.median(signal)) / noise), math.inf)
    return float(each.min()), float(np.sort(each)[len(each) // 2])


def along_the_run(
    measured: Sequence[MeasuredPair], pairs: Mapping[str, Pair], thresholds: Thresholds
) -> Iterator[ActivationCase]:
    """Each tensor, with the worst SQNR of all before it, and the worst of any of their rows."""
    level = row_level = math.inf
    broken, inexact = False, 0
    # In 16 bits, rounding sends some tokens to other experts, and so only the usual token says anything.
    is_routed = any("expert" in each.row["name"] for each in measured) and any(e.format.bits <= 16 for e in measured)
    for place, each in enumerate(measured):
        name, (worst_row, usual_row) = each.row["name"], rows_db(pairs[each.row["name"]])
        is_deep = "logits" in name or (len(measured) < _FEWEST_OF_A_WHOLE_RUN and inexact < 2)
        own = each.row["expected_db"] - _SUMS_DB * (each.format.precision > 11) - _BUILT_UP_DB * is_deep
        sqnr = each.row["sqnr_db"]
        if is_routed:
            sqnr, worst_row = math.inf if "experts." in name or usual_row == math.inf else usual_row, math.inf
        case = ActivationCase(
            **vars(each),
            thresholds=thresholds,
            sqnr_db=sqnr,
            level=min(level, own),
            row_db=worst_row,
            row_level=min(row_level, level, own),
            after_nan=broken,
            is_last=place == len(measured) - 1,
        )
        yield case
        if case.tells_the_noise:
            level, row_level, inexact = min(level, sqnr), min(row_level, worst_row), inexact + 1
        broken |= bool(each.row["mismatched"] or each.row["nan"])
