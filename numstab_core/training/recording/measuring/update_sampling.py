"""Samples each parameter before and after the optimizer's step, to see which updates a format would round away."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.numerics.updates import MOMENTS, SAMPLE, flushed_moments, rounded_away
from numstab_core.training.recording.measuring.on_device import local_values

LostShares = tuple[tuple[str, str], dict[str, float]]  # a tensor and a format, with some of their row's columns
_RUN = 16  # neighbouring elements, which share a cache line


def picked(tensor: Tensor) -> Tensor:
    """Return all of a small tensor, or short runs from all over a large one. It is flat, and may be a view."""
    values = local_values(tensor).reshape(-1)
    if len(values) <= 2 * SAMPLE:
        return values
    runs = SAMPLE // _RUN
    stride = (len(values) // runs - 1) | 1  # an odd one keeps the runs off the same columns
    return values.as_strided((runs, _RUN), (stride, 1)).reshape(-1)


def sample_of(*tensors: Tensor) -> Tensor:
    """Copy a sample of each tensor into one fp32 vector. One vector is cheaper, since each op has a fixed cost."""
    return torch.cat([picked(tensor) for tensor in tensors]).float()


class UpdateSampler:
    """Measures what each format would lose of one optimizer step.

    Make it just before the step, and call `shares` after it. `names` has the parameters to measure, by their id.
    """

    def __init__(self, optimizer: Optimizer, names: dict[int, str]) -> None:
        self._state = optimizer.state
        self._names = names
        by_device: dict[torch.device, list[Any]] = {}
        for group in optimizer.param_groups:
            if not group.get("lr", 1):  # no update is meant, as at the start of a warm-up
                continue
            for parameter in group["params"]:
                if id(parameter) in names and parameter.grad is not None and local_values(parameter).numel():
                    by_device.setdefault(parameter.device, []).append(parameter)
        self._samples = [
            (parameters, sample_of(*parameters), sample_of(*(parameter.grad for parameter in parameters)))
            for parameters in by_device.values()
        ]

    def shares(self) -> Iterator[LostShares]:
        """Yield `lost_updates` and `lost_moments` for each parameter in each format."""
        for parameters, before, gradients in self._samples:
            yield from self._on_one_device(parameters, before, gradients)

    def _on_one_device(self, parameters: list[Any], before: Tensor, gradients: Tensor) -> Iterator[LostShares]:
        after = [picked(parameter) for parameter in parameters]
        update = torch.cat(after).float() - before
        # A weight that has a gradient and did not move lost its update in the format that it is stored in.
        meant_to_move = ((update != 0) | (gradients != 0)) & update.isfinite()
        first_moment, second_moment = (self._sample_state(key, parameters, after) for key in MOMENTS)

        # All the masks are counted together, so that the device is waited for once.
        masks = [meant_to_move, second_moment != 0]
        for format in MODEL_FORMATS:
            rounding: Any = partial(_rounded, dtype=dtype_of(FORMATS[format]))
            masks.append(meant_to_move & rounded_away(before, update, rounding))
            masks.append(flushed_moments(first_moment, second_moment, FORMATS[format]))
        by_parameter = torch.stack(masks).split([len(sample) for sample in after], dim=1)
        counts = torch.stack([part.sum(1, dtype=torch.int32) for part in by_parameter]).tolist()

        for parameter, (updates, moments, *lost) in zip(parameters, counts, strict=True):
            for format, updates_lost, moments_lost in zip(MODEL_FORMATS, lost[::2], lost[1::2], strict=True):
                # Weights that are stored narrow have rounded the update already, and cannot tell of another format.
                is_known = parameter.element_size() >= 4 or parameter.dtype == dtype_of(FORMATS[format])
                columns = {
                    "lost_updates": updates_lost / updates if updates and is_known else math.nan,
                    "lost_moments": moments_lost / moments if moments else math.nan,
                }
                yield (self._names[id(parameter)], format), columns

    def _sample_state(self, key: str, parameters: list[Any], samples: list[Tensor]) -> Tensor:
        """Sample one entry of the optimizer's state at the same elements, with zeros for a parameter that lacks it."""
        parts = []
        for parameter, sample in zip(parameters, samples, strict=True):
            state = self._state.get(parameter, {})
            parts.append(picked(state[key]) if _fits(state.get(key), parameter) else torch.zeros_like(sample))
        return torch.cat(parts).float()


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()


def _fits(state: object, parameter: Tensor) -> bool:
    return isinstance(state, Tensor) and state.shape == parameter.shape and state.device == parameter.device
