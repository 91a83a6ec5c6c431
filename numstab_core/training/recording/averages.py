"""Notices a tensor that no optimizer moves, such as an EMA, whose own updates are rounded away."""

from collections.abc import Iterator

import torch
from torch import Tensor

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.private import version_of
from numstab_core.training.recording.update_sampling import Shares, sample_of
from numstab_core.training.recording.watched_layers import AVERAGE_NAME, Layers


class Averages:
    """One is known by being written to, or by its name. A write through `.data` shows only if some value moves."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._seen: dict[str, tuple[int, Tensor]] = {}  # each one's version and sample at the last recorded step
        self._moving: set[str] = set()

    def shares(self) -> Iterator[Shares]:
        for place, tensor in self._layers.parameters:
            if tensor.requires_grad or tensor.element_size() != 2 or not place.wanted or not tensor.numel():
                continue
            version, before = self._seen.get(place.name, (0, None))
            self._seen[place.name] = version_of(tensor), (now := sample_of(tensor))
            if before is None:
                continue
            unmoved = float((now == before).float().mean())
            if unmoved < 1 or version != version_of(tensor) or AVERAGE_NAME.search(place.name):
                self._moving.add(place.name)
            if place.name in self._moving and not self._has_arrived(tensor, now):
                yield (place.name, format_of_dtype(tensor.dtype).name), {"lost_updates": unmoved}

    def _has_arrived(self, average: Tensor, sample: Tensor) -> bool:
        """An average of a frozen weight has nowhere to go."""
        others = (each for _, each in self._layers.parameters if each is not average and each.shape == average.shape)
        return any(torch.equal(sample_of(each).to(sample.device, average.dtype).float(), sample) for each in others)
