"""Samples each parameter before and after the optimizer's step, to see which updates a format would round away."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.numerics.updates import MOMENTS, SAMPLE, flushed_moments, rounded_away
from numstab_core.training.recording.on_device import local

Shares = tuple[tuple[str, str], dict[str, float]]  # a tensor and a format, with some of their row's columns


@lru_cache(maxsize=64)
def _spread(size: int, device: torch.device) -> Tensor:
    """Runs of 16, which share a cache line, from all over a tensor. The odd stride keeps them off the same columns."""
    starts = torch.arange(SAMPLE // 16, device=device) * ((size // (SAMPLE // 16) - 1) | 1)
    return (starts[:, None] + torch.arange(16, device=device)).reshape(-1)


def _picked(tensor: Tensor) -> Tensor:
    values = local(tensor)
    if values.numel() > 2 * SAMPLE:
        return values.take(_spread(values.numel(), values.device))
    return values if values.dim() == 1 else values.reshape(-1)


def sample_of(*tensors: Tensor) -> Tensor:
    """A copy, with all in one row, since each torch op has a fixed cost."""
    return torch.cat([_picked(tensor) for tensor in tensors]).float()


class UpdateSampler:
    """Made just before an optimizer's step, for its parameters that have names."""

    def __init__(self, optimizer: Optimizer, names: dict[int, str]) -> None:
        self._state, self._names = optimizer.state, names
        by_device: dict[torch.device, list[Any]] = {}
        for parameter in (p for group in optimizer.param_groups if group.get("lr", 1) for p in group["params"]):
            if id(parameter) in names and parameter.grad is not None and local(parameter).numel():
                by_device.setdefault(parameter.device, []).append(parameter)
        self._before = [(own, sample_of(*own), sample_of(*(p.grad for p in own))) for own in by_device.values()]

    def shares(self) -> Iterator[Shares]:
        """The table's two columns, by parameter and format."""
        for before in self._before:
            yield from self._on_one_device(*before)

    def _on_one_device(self, parameters: list[Any], before: Tensor, gradients: Tensor) -> Iterator[Shares]:
        after = [_picked(parameter) for parameter in parameters]
        update = torch.cat(after).float() - before
        # A weight that has a gradient and did not move lost its update in the format that it is stored in.
        meant = ((update != 0) | (gradients != 0)) & update.isfinite()
        states = [self._state.get(parameter, {}) for parameter in parameters]
        first, second = (
            torch.cat(
                [
                    _picked(s[key]) if _fits(s.get(key), p) else torch.zeros_like(x)
                    for s, p, x in zip(states, parameters, after, strict=True)
                ]
            ).float()
            for key in MOMENTS
        )
        masks = [meant, second != 0]
        for name in MODEL_FORMATS:
            dtype = dtype_of(FORMATS[name])
            masks.append(meant & rounded_away(before, update, lambda values, dtype=dtype: values.to(dtype).float()))  # type: ignore[misc]
            masks.append(flushed_moments(first, second, FORMATS[name]))
        parts = torch.stack(masks).split([len(sample) for sample in after], dim=1)
        counts = torch.stack([part.sum(1, dtype=torch.int32) for part in parts]).tolist()
        for parameter, (updates, moments, *lost) in zip(parameters, counts, strict=True):
            for format, updates_lost, moments_lost in zip(MODEL_FORMATS, lost[::2], lost[1::2], strict=True):
                # Weights that are stored narrow have rounded the update already, and cannot tell of another format.
                known = parameter.element_size() >= 4 or parameter.dtype == dtype_of(FORMATS[format])
                yield (
                    (self._names[id(parameter)], format),
                    {
                        "lost_updates": updates_lost / updates if updates and known else math.nan,
                        "lost_moments": moments_lost / moments if moments else math.nan,
                    },
                )


def _fits(state: object, parameter: Tensor) -> bool:
    return isinstance(state, Tensor) and state.shape == parameter.shape and state.device == parameter.device
