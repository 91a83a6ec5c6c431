"""Cheap checks that run on every step, so that a NaN can be traced to its layer when it comes."""

import math
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.private import norms_of, version_of
from numstab_core.training.recording.measuring.on_device import local_values
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_MOST_OUTPUTS = 100_000  # bounds the memory if a loop stops calling `step`

Norms = dict[WatchedTensor, float]


def gradient_norms(layers: WatchedLayers) -> Norms:
    """Return the norm of each gradient, or of this rank's part of it. They come from their devices in one transfer."""
    gradients = {watched: local_values(weight.grad) for watched, weight in layers.parameters if weight.grad is not None}
    if not gradients:
        return {}
    dtype = torch.float64 if any(gradient.dtype == torch.float64 for gradient in gradients.values()) else torch.float32
    norms = norms_of(list(gradients.values()), dtype)
    values = torch.stack([norm.to(norms[0].device) for norm in norms]).tolist()
    return {
        watched: _large_norm(gradient) if norm == math.inf else norm
        for (watched, gradient), norm in zip(gradients.items(), values, strict=True)
    }


def _large_norm(values: Tensor) -> float:
    """Return the norm of values whose squares may overflow although they are finite."""
    peak = values.abs().max()
    return float(peak) * float((values / peak).float().norm()) if peak.isfinite() else math.inf


def gradient_versions(layers: WatchedLayers) -> list[tuple[int, int]]:
    """Return a value that changes whenever any gradient is written to or replaced."""
    gradients = (weight.grad for _, weight in layers.parameters)
    return [(id(gradient), version_of(gradient)) for gradient in gradients if gradient is not None]


def sum_of(value: Tensor) -> Tensor:
    """Sum a tensor, which is the cheapest way to learn later whether it held a NaN or an infinity."""
    return local_values(value).sum(dtype=torch.float32 if value.dtype == torch.float16 else None)


class OutputSums:
    """Keeps the sum of each module's output in a step, on its device. They are read only after a fault."""

    def __init__(self) -> None:
        self._sums: list[tuple[WatchedTensor, Tensor]] = []

    def note(self, watched: WatchedTensor, value: Tensor) -> None:
        if len(self._sums) < _MOST_OUTPUTS:
            self._sums.append((watched, sum_of(value)))

    def modules(self) -> set[str]:
        return {watched.module for watched, _ in self._sums}

    def latest(self) -> list[Tensor]:
        """Return the sum of the last output in a list, which is empty if there was none."""
        return [total for _, total in self._sums[-1:]]

    def fault(self, loss: float, norms: Norms) -> dict[str, Any] | None:
        """Find where the step first was not finite: in a layer's output, in the loss, or in a gradient."""
        broken = [watched for watched, norm in norms.items() if not math.isfinite(norm)]
        if math.isfinite(loss) and not broken:
            return None
        sums = [float(total) for _, total in self._sums]
        first = next((index for index, total in enumerate(sums) if not total < math.inf), len(sums))
        if first < len(sums) or not math.isfinite(loss):
            while first and sums[first - 1] == -math.inf:  # a mask's infinities do not spread; these did
                first -= 1
        if first < len(sums):
            watched = self._sums[first][0]
            return {"phase": "forward", "name": watched.name, "module": watched.module, "value": sums[first]}
        if not math.isfinite(loss):
            last = self._sums[-1][0].module if self._sums else ""
            return {"phase": "loss", "name": "", "module": last, "value": loss}
        # The backward pass reaches the layer that ran last first.
        order = {watched.module: index for index, (watched, _) in enumerate(self._sums)}
        watched = max(broken, key=lambda watched: (_run_order(watched.module, order), watched.position))
        return {"phase": "backward", "name": f"{watched.name}.grad", "module": watched.module, "value": norms[watched]}


def _run_order(module: str, order: dict[str, int]) -> int:
    """Return when a module ran. One that is never called, such as attention's out_proj, ran when its parent did."""
    while module and module not in order:
        module = module.rpartition(".")[0]
    return order.get(module, 0) if module else -1
