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
from numstab_core.files.tensor import Tensor, Verbatim
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.numerics.rounding import round_to
from numstab_core.numerics.updates import MOMENTS, SAMPLE, flushed_moments, rounded_away
from numstab_core.tensors.naming import Label

_PIECES = 16
_MOST_POOLED = 8

Shares = dict[tuple[str, str], dict[str, float]]  # the table's two columns, by weight and format


@dataclass(frozen=True)
class _State:
    group: ParamGroup
    moments: tuple[Tensor, Tensor]
    step: Verbatim | None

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
    if tensor.size <= SAMPLE:
        return tensor.read(0, tensor.size).astype(np.float64)
    starts = np.linspace(0, tensor.size - SAMPLE // _PIECES, _PIECES).astype(np.int64).tolist()
    return np.concatenate([tensor.read(start, start + SAMPLE // _PIECES) for start in starts]).astype(np.float64)


def _states(checkpoint: Checkpoint) -> Iterator[_State]:
    for group in checkpoint.groups:
        prefix = group.name.rpartition("param_groups")[0]
        for key in group.members:
            first, second = (checkpoint.tensors.get(f"{prefix}state.{key}.{part}") for part in MOMENTS)
            step = checkpoint.verbatim.get(f"{prefix}state.{key}.step")
            if first and second and first.shape == second.shape and group.lr > 0:
                yield _State(group, (first, second), step)


def estimate(checkpoint: Checkpoint, labels: dict[str, Label], owners: dict[str, str]) -> tuple[Shares, str]:
    """The shares, and a note for the evidence.

    A weight whose state `owners` does not name is tried with the states of all weights of its shape. That is sound,
    since Adam's updates are of about one size in any layer.
    """
    owned: dict[str, _State] = {}
    unowned: defaultdict[tuple[int, ...], list[_State]] = defaultdict(list)
    for state in _states(checkpoint):
        if owner := owners.get(state.moments[0].name):
            owned[owner] = state
        else:
            unowned[state.moments[0].shape].append(state)
    shares: Shares = {}
    pooled = 0
    for name, weight in checkpoint.tensors.items():
        if name in owned:
            shares |= _shares(weight, [owned[name]])
        elif (alike := unowned.get(weight.shape)) and labels[name].role == "weight":
            pooled += 1
            shares |= _shares(weight, alike[:: -(-len(alike) // _MOST_POOLED)])
    if not shares:
        return {}, ""
    doubt = (
        f" For {counted(pooled, 'weight')}, the file does not say which optimizer state belongs to it, so the states "
        "of all weights of the same shape were used."
    )
    return shares, "Lost updates are estimated from Adam's state, at the saved learning rate." + doubt * bool(pooled)


def _shares(weight: Tensor, states: list[_State]) -> Shares:
    with np.errstate(all="ignore"):
        updates, first, second = np.concatenate([state.next_update() for state in states], axis=1)
        weights, meant = np.tile(_sample(weight), len(states)), np.isfinite(updates) & (updates != 0)
        return {
            (weight.name, name): {
                "lost_updates": (meant & rounded_away(weights, updates, partial(round_to, format=FORMATS[name]))).sum()
                / meant.sum(),
                "lost_moments": flushed_moments(first, second, FORMATS[name]).sum() / (second != 0).sum(),
            }
            for name in MODEL_FORMATS
        }
