"""Cheap checks that run on every step, so that a NaN can be traced to its layer when it comes."""

import math
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.private import norms_of, version_of
from numstab_core.training.recording.on_device import local
from numstab_core.training.recording.watched_layers import Layers, Place

_MOST_OUTPUTS = 100_000  # bounds the memory if a loop stops calling `step`

Norms = list[tuple[Place, Tensor]]


def gradient_norms(layers: Layers) -> Norms:
    found = [(place, local(parameter.grad)) for place, parameter in layers.parameters if parameter.grad is not None]
    if not found:
        return []
    dtype = torch.float64 if any(gradient.dtype == torch.float64 for _, gradient in found) else torch.float32
    norms = norms_of([gradient for _, gradient in found], dtype)
    return [(place, norm) for (place, _), norm in zip(found, norms, strict=True)]


def gradients_mark(layers: Layers) -> list[tuple[int, int]]:
    """It changes when any gradient is written to or replaced."""
    return [(id(grad), version_of(grad)) for _, weight in layers.parameters if (grad := weight.grad) is not None]


def fetched(norms: Norms) -> dict[Place, float]:
    if not norms:
        return {}
    values = torch.stack([norm.to(norms[0][1].device) for _, norm in norms]).tolist()
    return {place: value for (place, _), value in zip(norms, values, strict=True)}


def sum_of(value: Tensor) -> Tensor:
    """The cheapest thing that a NaN or an infinity spoils."""
    return local(value).sum(dtype=torch.float32 if value.dtype == torch.float16 else None)


class Sentinel:
    """Keeps one number for each output of a step, on its device. They are looked at only after a fault."""

    def __init__(self) -> None:
        self._sums: list[tuple[Place, Tensor]] = []

    def note(self, place: Place, value: Tensor) -> None:
        if len(self._sums) < _MOST_OUTPUTS:
            self._sums.append((place, sum_of(value)))

    def latest(self) -> list[Tensor]:
        return [total for _, total in self._sums[-1:]]

    def fault(self, loss: float, norms: dict[Place, float]) -> dict[str, Any] | None:
        """Where the step first was not finite: in a layer's output, in the loss, or in a gradient."""
        broken = [place for place, norm in norms.items() if not math.isfinite(norm)]
        if math.isfinite(loss) and not broken:
            return None
        sums = [float(total) for _, total in self._sums]
        first = next((index for index, total in enumerate(sums) if not total < math.inf), len(sums))
        if first < len(sums) or not math.isfinite(loss):
            while first and sums[first - 1] == -math.inf:  # a mask's infinities do not spread; these did
                first -= 1
        if first < len(sums):
            place = self._sums[first][0]
            return {"phase": "forward", "name": place.name, "module": place.module, "value": sums[first]}
        if not math.isfinite(loss):
            last = self._sums[-1][0].module if self._sums else ""
            return {"phase": "loss", "name": "", "module": last, "value": loss}
        # The backward pass reaches the layer that ran last first.
        order = {place.module: index for index, (place, _) in enumerate(self._sums)}
        place = max(broken, key=lambda place: (_rank_of(place.module, order), place.position))
        return {"phase": "backward", "name": f"{place.name}.grad", "module": place.module, "value": norms[place]}


def _rank_of(module: str, order: dict[str, int]) -> int:
    """A module that is never called, such as attention's out_proj, ran when its parent did."""
    while module and module not in order:
        module = module.rpartition(".")[0]
    return order.get(module, 0) if module else -1
