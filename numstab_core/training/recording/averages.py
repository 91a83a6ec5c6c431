"""Notices a tensor that no optimizer moves, such as an EMA, whose own updates are rounded away."""

from collections.abc import Iterator

import torch
from torch import Tensor

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.private import version_of
from numstab_core.training.recording.update_sampling import LostShares, sample_of
from numstab_core.training.recording.watched_layers import AVERAGE_NAME, WatchedLayers


class FrozenAverages:
    """Measures how many elements of a 16-bit average of weights stand still between two recorded steps.

    An average is known by being written to without a gradient, or by its name. A write through `.data` shows only if
    some value moves.
    """

    def __init__(self, layers: WatchedLayers) -> None:
        self._layers = layers
        self._previous: dict[str, tuple[int, Tensor]] = {}  # each one's version and sample at the last recorded step
        self._known_averages: set[str] = set()

    def shares(self) -> Iterator[LostShares]:
        """Yield each average's share of lost updates. Call it once at each recorded step."""
        for watched, tensor in self._layers.parameters:
            if tensor.requires_grad or tensor.element_size() != 2 or not watched.included or not tensor.numel():
                continue
            version, before = self._previous.get(watched.name, (0, None))
            sample = sample_of(tensor)
            self._previous[watched.name] = (version_of(tensor), sample)
            if before is None:
                continue
            unmoved = float((sample == before).float().mean())
            if unmoved < 1 or version != version_of(tensor) or AVERAGE_NAME.search(watched.name):
                self._known_averages.add(watched.name)
            if watched.name in self._known_averages and not self._has_arrived(tensor, sample):
                yield (watched.name, format_of_dtype(tensor.dtype).name), {"lost_updates": unmoved}

    def _has_arrived(self, average: Tensor, sample: Tensor) -> bool:
        """Whether it equals another weight. An average of a frozen weight rightly stands still."""
        for _, weight in self._layers.parameters:
            if weight is not average and weight.shape == average.shape:
                rounded = sample_of(weight).to(sample.device, average.dtype).float()
                if torch.equal(rounded, sample):
                    return True
        return False
