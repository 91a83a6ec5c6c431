"""Notices 16-bit state that no optimizer moves, such as an EMA or a running sum, whose own updates are rounded away."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from numstab_core.backends.torch.private import version_of
from numstab_core.training.recording.measuring.update_sampling import sample_of
from numstab_core.training.recording.stacks import rank_and_world_size
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_AVERAGE_NAME = re.compile(r"(?<![a-z])(ema|shadow|averaged?)(?![a-z])")
_JUMP = 0.25  # of a tensor's typical value. Values that change by as much were replaced, and not nudged.


@dataclass
class _History:
    """One tensor, as it was at the last recorded step."""

    sample: Tensor
    version: tuple[int, int]
    is_updated: bool
    is_filled_in_parts: bool = False  # as a queue is, most of which rightly stands still


class HandUpdatedState:
    """Measures how many elements of each such tensor stand still between two recorded steps.

    One is known by being written to without a gradient, or by the name of an average. A write through `.data`, or an
    assignment, shows only once some value moves.
    """

    def __init__(self, layers: WatchedLayers) -> None:
        self._layers = layers
        self._histories: dict[WatchedTensor, _History] = {}
        self._any_write_counts = rank_and_world_size()[1] == 1  # DDP writes to every buffer, to keep the ranks alike

    def lost_updates(self) -> Iterator[tuple[WatchedTensor, Tensor, float]]:
        """Yield each tensor with its share of lost updates. Call it once at each recorded step."""
        for watched, tensor in (*self._layers.parameters, *self._layers.buffers()):
            if tensor.requires_grad or tensor.element_size() != 2 or not watched.included or not tensor.numel():
                continue
            sample = sample_of(tensor)
            version = (id(tensor), version_of(tensor))
            history = self._histories.get(watched)
            if history is None or history.sample.shape != sample.shape or history.sample.device != sample.device:
                self._histories[watched] = _History(sample, version, bool(_AVERAGE_NAME.search(watched.name)))
                continue
            changes = (sample - history.sample)[sample != history.sample]
            unmoved = 1 - len(changes) / len(sample)
            was_written = version[0] == history.version[0] and version != history.version
            history.is_updated |= unmoved < 1 or (was_written and self._any_write_counts)
            history.is_filled_in_parts |= 0.5 <= unmoved < 1 and _size(changes) > _JUMP * _size(sample)
            history.sample, history.version = sample, version
            if history.is_updated and not history.is_filled_in_parts and not self._has_arrived(tensor, sample):
                yield watched, tensor, unmoved

    def _has_arrived(self, state: Tensor, sample: Tensor) -> bool:
        """Whether it is zero or equals a weight. Scratch space, or a frozen weight's average, rightly stands still."""
        for _, weight in self._layers.parameters:
            if weight is not state and weight.shape == state.shape:
                rounded = sample_of(weight).to(sample.device, state.dtype).float()
                if torch.equal(rounded, sample):
                    return True
        return not sample.any()


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
