"""Tells a dump of activations from a checkpoint, and the noise that a sound run would have from a fault."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS, Format
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Role
from numstab_core.rules import dump_thresholds
from numstab_core.rules.dumps import ActivationCase, SliceInRun
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.rules.stored.stored_slices import Slice, worst_slice
from numstab_core.tensors.comparing.matching import TensorPair
from numstab_core.tensors.naming import is_parameter, role_of
from numstab_core.tensors.parallel.slice_sums import SliceSums, slice_sums

_SAMPLE_VALUES = 4096  # from the middle of a tensor, to tell what it was computed in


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


def _slices_of(pair: TensorPair) -> SliceSums:
    """Sum each row, such as a token, and each column, such as a feature. A vector has a row for each value."""
    shape = pair.reference.shape
    width = shape[-1] if len(shape) > 1 else 1
    return slice_sums(pair.read, (pair.size // width, width), 0, pair.size)


def _first_output(measured: Sequence[MeasuredPair]) -> int:
    """The position of the last tensor that carries the run's error. That one and all after it are its outputs.

    A later tensor that is as close as one rounding cannot show what became of the error, and so cannot excuse it.
    """
    carrying = (
        position
        for position, tensor in enumerate(measured)
        if not tensor.row["excess_bits"] <= dump_thresholds.ONE_ROUNDING_EXCESS_BITS
    )
    return max(carrying, default=0)


def activation_cases(
    measured: Sequence[MeasuredPair], pairs: Mapping[str, TensorPair], thresholds: Thresholds
) -> Iterator[ActivationCase]:
    """Yield each tensor as a case for the rules, with the worst SQNR of all tensors before it and of their slices."""
    level = row_level = column_level = math.inf
    after_nan = False
    inexact_so_far = 0
    # In 16 bits, rounding sends some tokens to other experts, and so only the median token says anything.
    has_experts = any("expert" in tensor.row["name"] for tensor in measured)
    routing_may_differ = has_experts and any(tensor.format.bits <= 16 for tensor in measured)
    first_output = _first_output(measured)
    for position, tensor in enumerate(measured):
        name = tensor.row["name"]
        sqnr = tensor.row["sqnr_db"]
        sums = _slices_of(pairs[name])
        row, column = sums.rows.worst_at_usual_size(), sums.columns.worst_at_usual_size()
        if routing_may_differ:
            sqnr = math.inf if "experts." in name else sums.rows.median_db()
            row = column = Slice()
        format_level = dump_thresholds.lowest_sound_db(tensor, dump_size=len(measured), inexact_before=inexact_so_far)
        case = ActivationCase(
            **vars(replace(tensor, worst_slice=worst_slice(sums.rows, sums.columns, tensor.row))),
            thresholds=thresholds,
            sqnr_db=sqnr,
            level=min(level, format_level),
            slices=(
                SliceInRun(row, min(row_level, level, format_level), is_token=sums.rows.is_long),
                SliceInRun(column, min(column_level, level, format_level), is_token=False),
            ),
            after_nan=after_nan,
            is_output=position >= first_output,
        )
        yield case
        if case.tells_the_noise:
            level = min(level, sqnr)
            row_level = min(row_level, row.sqnr_db)
            column_level = min(column_level, column.sqnr_db)
            inexact_so_far += 1
        if tensor.row["mismatched"] or tensor.row["nan"]:
            after_nan = True
