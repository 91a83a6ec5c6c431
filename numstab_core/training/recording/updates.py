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


def sample_of(tensor: Tensor) -> Tensor:
    values = local(tensor)
    if values.numel() > 2 * SAMPLE:
        return values.reshape(-1).index_select(0, _spread(values.numel(), values.device)).float()
    return values.reshape(-1).to(torch.float32, copy=True)


class Updates:
    """Made just before an optimizer's step, for its parameters that have names."""

    def __init__(self, optimizer: Optimizer, names: dict[int, str]) -> None:
        moving = (p for group in optimizer.param_groups if group.get("lr", 1) for p in group["params"])
        self._state = optimizer.state
        self._before = [
            (names[id(p)], p, sample_of(p), sample_of(p.grad)) for p in moving if id(p) in names and p.grad is not None
        ]

    def shares(self) -> Iterator[Shares]:
        """The table's two columns, by parameter and format."""
        for device in {parameter.device for _, parameter, *_ in self._before}:
            yield from self._on([item for item in self._before if item[1].device == device and item[2].numel()])

    def _on(self, items: list[tuple[str, Any, Tensor, Tensor]]) -> Iterator[Shares]:
        """All in one row, since each torch op has a fixed cost."""
        if not items:
            return
        names, parameters, samples, gradients = zip(*items, strict=True)
        before = torch.cat(samples)
        update = torch.cat([sample_of(parameter) for parameter in parameters]) - before
        # A weight that has a gradient and did not move lost its update in the format that it is stored in.
        meant = ((update != 0) | (torch.cat(gradients) != 0)) & update.isfinite()
        states = [self._state.get(parameter, {}) for parameter in parameters]
        first, second = (
            torch.cat(
                [
                    sample_of(s[key]) if _fits(s.get(key), p) else torch.zeros_like(x)
                    for s, p, x in zip(states, parameters, samples, strict=True)
                ]
            )
            for key in MOMENTS
        )
        masks = [meant, second != 0]
        for name in MODEL_FORMATS:
            dtype = dtype_of(FORMATS[name])
            masks.append(meant & rounded_away(before, update, lambda values, dtype=dtype: values.to(dtype).float()))  # type: ignore[misc]
            masks.append(flushed_moments(first, second, FORMATS[name]))
        parts = torch.stack(masks).split([len(sample) for sample in samples], dim=1)
        counts = torch.stack([part.sum(1, dtype=torch.int32) for part in parts]).tolist()
        for name, parameter, (updates, moments, *lost) in zip(names, parameters, counts, strict=True):
            for format, updates_lost, moments_lost in zip(MODEL_FORMATS, lost[::2], lost[1::2], strict=True):
                # Weights that are stored narrow have rounded the update already, and cannot tell of another format.
                known = parameter.element_size() >= 4 or parameter.dtype == dtype_of(FORMATS[format])
                yield (
                    (name, format),
                    {
                        "lost_updates": updates_lost / updates if updates and known else math.nan,
                        "lost_moments": moments_lost / moments if moments else math.nan,
                    },
                )


def _fits(state: object, parameter: Tensor) -> bool:
    return isinstance(state, Tensor) and state.shape == parameter.shape and state.device == parameter.device
