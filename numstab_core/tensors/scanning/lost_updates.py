"""Updates that narrow weights would round away: estimated from a checkpoint's Adam state, and put into words."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.phrases import counted
from numstab_core.files.param_groups import ParamGroup
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.numerics.rounding import round_to
from numstab_core.numerics.updates import MOMENTS, SAMPLE, flushed_moments, rounded_away
from numstab_core.tensors.naming import TensorLabel

_PIECES = 16  # evenly spaced runs that make up a tensor's sample
_MOST_POOLED = 8  # states that are tried with a weight whose own is not known

LostUpdateShares = dict[tuple[str, str], dict[str, float]]  # the table's two columns, by weight and format


@dataclass(frozen=True)
class _AdamState:
    """What Adam keeps for one parameter."""

    group: ParamGroup
    moments: tuple[Tensor, Tensor]
    step: VerbatimTensor | None

    def next_update(self) -> list[NDArray[Any]]:
        """Adam's next step if the gradient stays as it has been, and the two moments."""
        first, second = map(_sample, self.moments)
        step = max(float(self.step.read(0, 1)[0]), 1) if self.step else np.inf
        corrections = [1 - beta**step for beta in self.group.betas]
        return [
            -self.group.lr * first / corrections[0] / (np.sqrt(second / corrections[1]) + self.group.eps),
            first,
            second,
        ]


def _sample(tensor: Tensor) -> NDArray[np.float64]:
    """Read the same sample of elements from any tensor of this size."""
    if tensor.size <= SAMPLE:
        return tensor.read(0, tensor.size).astype(np.float64)
    starts = np.linspace(0, tensor.size - SAMPLE // _PIECES, _PIECES).astype(np.int64).tolist()
    return np.concatenate([tensor.read(start, start + SAMPLE // _PIECES) for start in starts]).astype(np.float64)


def _states(checkpoint: Checkpoint) -> Iterator[_AdamState]:
    for group in checkpoint.groups:
        prefix = group.name.rpartition("param_groups")[0]
        for key in group.members:
            first, second = (checkpoint.tensors.get(f"{prefix}state.{key}.{part}") for part in MOMENTS)
            step = checkpoint.verbatim.get(f"{prefix}state.{key}.step")
            if first and second and first.shape == second.shape and group.lr > 0:
                yield _AdamState(group, (first, second), step)


def estimate(
    checkpoint: Checkpoint, labels: dict[str, TensorLabel], owners: dict[str, str]
) -> tuple[LostUpdateShares, str]:
    """Estimate the share of each weight's updates that a 16-bit format would lose. Also returns a note.

    A weight whose state `owners` does not name is tried with the states of all weights of its shape. That is sound,
    since Adam's updates are of about one size in any layer.
    """
    owned: dict[str, _AdamState] = {}
    unowned: defaultdict[tuple[int, ...], list[_AdamState]] = defaultdict(list)
    for state in _states(checkpoint):
        owner = owners.get(state.moments[0].name)
        if owner:
            owned[owner] = state
        else:
            unowned[state.moments[0].shape].append(state)
    shares: LostUpdateShares = {}
    pooled = 0
    for name, weight in checkpoint.tensors.items():
        if name in owned:
            shares |= _shares(weight, [owned[name]])
        elif weight.shape in unowned and labels[name].role == "weight":
            pooled += 1
            states = unowned[weight.shape]
            stride = -(-len(states) // _MOST_POOLED)
            shares |= _shares(weight, states[::stride])
    if not shares:
        return {}, ""
    note = "Lost updates are estimated from Adam's state, at the saved learning rate."
    if pooled:
        note += (
            f" For {counted(pooled, 'weight')}, the file does not say which optimizer state belongs to it, so the "
            "states of all weights of the same shape were used."
        )
    return shares, note


def _shares(weight: Tensor, states: list[_AdamState]) -> LostUpdateShares:
    """For each 16-bit format, the shares of this weight's updates and of its moments that would be lost."""
    shares: LostUpdateShares = {}
    with np.errstate(all="ignore"):
        updates, first, second = np.concatenate([state.next_update() for state in states], axis=1)
        weights = np.tile(_sample(weight), len(states))
        is_update = np.isfinite(updates) & (updates != 0)
        for name in MODEL_FORMATS:
            is_lost = is_update & rounded_away(weights, updates, partial(round_to, format=FORMATS[name]))
            shares[weight.name, name] = {
                "lost_updates": is_lost.sum() / is_update.sum(),
                "lost_moments": flushed_moments(first, second, FORMATS[name]).sum() / (second != 0).sum(),
            }
    return shares
