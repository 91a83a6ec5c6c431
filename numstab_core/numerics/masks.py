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
from numstab_core.numerics.summary import Values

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
    """Of one number, or of each element of an array or a torch tensor."""
    return values <= MILDEST_FILL


def is_additive_mask(values: Any) -> bool:
    """It leaves something unmasked, at 0. A tensor that is all fill is just large."""
    return bool(could_be_fill(values).any() and (values == 0).any())


def fill_of(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Where they hold -inf, or a very negative number that is far from the others, and common or beyond all reach."""
    if values.size and values.min() > MILDEST_FILL:
        return np.zeros(values.shape, bool)
    finite, fill = np.isfinite(values), values == -np.inf
    beyond = finite & (values <= CERTAIN_FILL)
    real, lowest = finite & ~beyond, values[beyond]
    if abs(values[real]).max(initial=0) >= -CERTAIN_FILL / _GAP or (not real.any() and np.unique(lowest).size > 1):
        return np.asarray(fill)  # its real values are that large
    fill |= beyond
    if could_be_fill(floor := float(values[real].min(initial=0))):
        filled = real & (values <= (1 - _SPREAD) * floor)
        others = abs(values[real & ~filled])
        is_common = filled.sum() >= max(2, _FEWEST_SHARE * values.size)
        if others.size and others.max() < -floor / _GAP and (is_common or not others.any()):
            fill |= filled
    return np.asarray(fill)


def may_have_fill(values: NDArray[Any], format: Format) -> bool:
    return bool(np.fmin.reduce(values, None) <= max(MILDEST_FILL, -format.largest))


def shared_fill(
    reference: NDArray[Any], candidate: NDArray[Any], formats: tuple[Format, Format] = (FP32, FP32)
) -> NDArray[np.bool_] | None:
    """Where both are masked: by one fill, or the first by its lowest value and the second by any. None if nowhere."""
    if not may_have_fill(reference, formats[0]):
        return None
    x, y = reference.astype(np.float64), candidate.astype(np.float64)
    fill = fill_of(x)
    at_lowest = (fill & (x <= CERTAIN_FILL)) | (x == -formats[0].largest)
    with np.errstate(invalid="ignore", over="ignore"):
        same = fill & np.isfinite(x) & (abs(x - y) <= -_AGREEMENT * x)
    return np.asarray(same | (at_lowest & (fill_of(y) | (y <= (_SPREAD - 1) * formats[1].largest))))


def is_finite_or_masked(highest: float) -> bool:
    """Of a running model's outputs, from their highest value: -inf among finite values masks a choice."""
    return math.isfinite(highest)


def may_hold_mask(name: str, role: str) -> bool:
    return role not in ("gradient", "optimizer") and not name.endswith(".weight")


def infinities_are_mask(values: Values, name: str, role: str, op_type: str = "", running: bool = False) -> bool:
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
