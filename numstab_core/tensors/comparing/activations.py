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
from numstab_core.rules import dump_thresholds
from numstab_core.rules.dumps import ActivationCase
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.matching import TensorPair
from numstab_core.tensors.naming import is_parameter, role_of

_SAMPLE_VALUES = 4096  # from the middle of a tensor, to tell what it was computed in
_VALUES_PER_READ = 1 << 20
_LARGEST_TO_SQUARE = 1e100  # so that a row's sum of squares stays finite


def are_activations(pairs: Sequence[TensorPair]) -> bool:
    """Guess whether the pairs are a dump of activations, rather than a checkpoint.

    Activations are not named as parameters are, and share the axis of their batch, as matrices of weights do not.
    Square matrices share an axis too, so they do not count.
    """
    tensors = [pair.reference for pair in pairs]
    if any(side.quantised for pair in pairs for side in (pair.reference, pair.candidate)):
        return False
    if all(role_of(tensor) is Role.ACTIVATION for tensor in tensors):
        return True
    parameters = sum(
        is_parameter(tensor.name) or role_of(tensor) in (Role.OPTIMIZER, Role.GRADIENT) for tensor in tensors
    )
    if parameters > len(tensors) / dump_thresholds.TENSORS_PER_PARAMETER_NAME:
        return False
    batch_sizes = Counter(tensor.shape[0] for tensor in tensors if len(tensor.shape) > 2 or len(set(tensor.shape)) == 2)
    in_one_batch = max(batch_sizes.values(), default=0)
    return in_one_batch >= max(dump_thresholds.FEWEST_IN_ONE_BATCH, dump_thresholds.SHARE_IN_ONE_BATCH * len(tensors))


def detect_compute_format(pair: TensorPair) -> Format | None:
    """Find a 16-bit format that either side was computed in, and widened from for saving."""
    for side in (pair.candidate, pair.reference):
        start = max(side.size - _SAMPLE_VALUES, 0) // 2
        sample = widen(side.read(start, min(start + _SAMPLE_VALUES, side.size)))
        fractions = sample[np.isfinite(sample) & (sample != np.rint(sample))]
        if len(np.unique(fractions)) < min(dump_thresholds.FEWEST_DISTINCT_FRACTIONS, side.size):
            continue
        for name in reversed(MODEL_FORMATS):
            format = FORMATS[name]
            if format.bits < side.format.bits and np.array_equal(round_to(fractions, format), fractions):
                return format
    return None


def row_sqnrs(pair: TensorPair) -> tuple[float, float]:
    """The SQNR of the worst row, such as a token, and of the median one. A small row counts as of the usual size."""
    width = pair.reference.shape[-1] if pair.reference.shape else 1
    if width < dump_thresholds.FEWEST_VALUES_IN_A_ROW or pair.size < dump_thresholds.FEWEST_ROWS * width:
        return math.inf, math.inf
    step = max(_VALUES_PER_READ // width, 1) * width
    signals, noises = [], []
    for start in range(0, pair.size, step):
        sides = pair.read(start, min(start + step, pair.size))
        reference, candidate = (side.astype(np.float64).reshape(-1, width) for side in sides)
        usable = (
            (reference > MILDEST_FILL) & (abs(reference) < _LARGEST_TO_SQUARE) & (abs(candidate) < _LARGEST_TO_SQUARE)
        )
        reference, candidate = np.where(usable, reference, 0), np.where(usable, candidate, 0)
        signals.append(np.square(reference).sum(1))
        noises.append(np.square(candidate - reference).sum(1))
    signal, noise = np.concatenate(signals), np.concatenate(noises)
    with np.errstate(divide="ignore", invalid="ignore"):
        sqnrs = np.where(noise > 0, 10 * np.log10(np.maximum(signal, np.median(signal)) / noise), math.inf)
    return float(sqnrs.min()), float(np.sort(sqnrs)[len(sqnrs) // 2])


def activation_cases(
    measured: Sequence[MeasuredPair], pairs: Mapping[str, TensorPair], thresholds: Thresholds
) -> Iterator[ActivationCase]:
    """Yield each tensor as a case for the rules, with the worst SQNR of all tensors before it and of their rows."""
    level = row_level = math.inf
    after_nan = False
    inexact_so_far = 0
    # In 16 bits, rounding sends some tokens to other experts, and so only the median token says anything.
    has_experts = any("expert" in tensor.row["name"] for tensor in measured)
    routing_may_differ = has_experts and any(tensor.format.bits <= 16 for tensor in measured)
    for position, tensor in enumerate(measured):
        name = tensor.row["name"]
        sqnr = tensor.row["sqnr_db"]
        worst_row_db, median_row_db = row_sqnrs(pairs[name])
        if routing_may_differ:
            sqnr = math.inf if "experts." in name else median_row_db
            worst_row_db = math.inf
        format_level = dump_thresholds.lowest_sound_db(tensor, dump_size=len(measured), inexact_before=inexact_so_far)
        case = ActivationCase(
            **vars(tensor),
            thresholds=thresholds,
            sqnr_db=sqnr,
            level=min(level, format_level),
            row_db=worst_row_db,
            row_level=min(row_level, level, format_level),
            after_nan=after_nan,
            is_last=position == len(measured) - 1,
        )
        yield case
        if case.tells_the_noise:
            level = min(level, sqnr)
            row_level = min(row_level, worst_row_db)
            inexact_so_far += 1
        if tensor.row["mismatched"] or tensor.row["nan"]:
            after_nan = True
