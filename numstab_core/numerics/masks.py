"""Tells masks from values, for every analysis.

A mask hides a choice behind -inf, or behind a finite fill such as -1e4, -1e9 or finfo.min. Its infinities are no fault,
and its fill would swamp any sum over the tensor.
"""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.summary import ValueStatistics

MILDEST_FILL = -9e3  # -1e4, with a score added and rounded. Massive activations go lower, so it takes more evidence.
CERTAIN_FILL = -1e30  # no model means a value this low: it is finfo.min, or stands for it
_FEWEST_SHARE = 0.01  # of a tensor; fewer are more likely massive activations
_SPREAD = 0.02  # of the fill, for the scores that were added to it
_GAP = 8.0  # between the fill and the largest of the other values
_AGREEMENT = 2.0**-7  # one step of bf16

MASK_WORD = "mask(?!_token|_emb|_head|_decoder|_pred)"  # those are weights of models that predict masks
_MASKED_NAME = re.compile("scores|logits")


def names_a_mask(name: str) -> bool:
    return re.search(MASK_WORD, name.lower()) is not None


def could_be_fill(values: Any) -> Any:
    """Whether a number, or each element of an array or a torch tensor, is low enough to be a mask's fill."""
    return values <= MILDEST_FILL


def is_additive_mask(values: Any) -> bool:
    """Whether the values have both a fill and something unmasked, at 0. A tensor that is all fill is just large."""
    return bool(could_be_fill(values).any() and (values == 0).any())


def fill_of(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the elements that are a mask's fill.

    Those are -inf, or a very negative number that is far from the others, and either common or beyond all reach.
    """
    if values.size and values.min() > MILDEST_FILL:
        return np.zeros(values.shape, bool)
    finite = np.isfinite(values)
    fill = values == -np.inf
    extreme = finite & (values <= CERTAIN_FILL)
    ordinary = finite & ~extreme
    others_come_near = abs(values[ordinary]).max(initial=0) >= -CERTAIN_FILL / _GAP
    if others_come_near or (not ordinary.any() and np.unique(values[extreme]).size > 1):
        return np.asarray(fill)  # its real values are that large
    fill |= extreme
    lowest = float(values[ordinary].min(initial=0))
    if could_be_fill(lowest):
        near_lowest = ordinary & (values <= (1 - _SPREAD) * lowest)
        others = abs(values[ordinary & ~near_lowest])
        is_common = near_lowest.sum() >= max(2, _FEWEST_SHARE * values.size)
        if others.size and others.max() < -lowest / _GAP and (is_common or not others.any()):
            fill |= near_lowest
    return np.asarray(fill)


def may_have_fill(values: NDArray[Any], format: Format) -> bool:
    """A quick test of whether any value is low enough to be a fill, or is the lowest of its format."""
    return bool(np.fmin.reduce(values, None) <= max(MILDEST_FILL, -format.largest))


def shared_fill(
    reference: NDArray[Any], candidate: NDArray[Any], formats: tuple[Format, Format] = (FP32, FP32)
) -> NDArray[np.bool_] | None:
    """Mark the elements that are masked on both sides. Returns None if the reference can have no fill.

    Either both have the same fill, or the reference has its format's lowest value and the candidate any fill.
    """
    reference_format, candidate_format = formats
    if not may_have_fill(reference, reference_format):
        return None
    reference, candidate = reference.astype(np.float64), candidate.astype(np.float64)
    fill = fill_of(reference)
    at_lowest = (fill & (reference <= CERTAIN_FILL)) | (reference == -reference_format.largest)
    with np.errstate(invalid="ignore", over="ignore"):
        same_fill = fill & np.isfinite(reference) & (abs(reference - candidate) <= -_AGREEMENT * reference)
    candidate_fill = fill_of(candidate) | (candidate <= (_SPREAD - 1) * candidate_format.largest)
    return np.asarray(same_fill | (at_lowest & candidate_fill))


def is_finite_or_masked(highest: float) -> bool:
    """Whether a model's outputs are sound, given their highest value. -inf among finite values masks a choice."""
    return math.isfinite(highest)


def may_hold_mask(name: str, role: str) -> bool:
    return role not in ("gradient", "optimizer") and not name.endswith(".weight")


def infinities_are_mask(
    values: ValueStatistics, name: str, role: str, op_type: str = "", running: bool = False
) -> bool:
    """Whether a tensor has infinities, and they are there on purpose.

    In a model that is `running`, any harm that they do shows in what follows them. Of a stored tensor, only its other
    values and its name can tell.
    """
    if values.positive_inf or not values.negative_inf or not may_hold_mask(name, role):
        return False
    if running and role != "weight":
        return role == "buffer" or values.finite > 0
    named = names_a_mask(name) or _MASKED_NAME.search(name.lower()) is not None or op_type == "attention"
    return 0 < values.zeros == values.finite or (named and role != "weight")
