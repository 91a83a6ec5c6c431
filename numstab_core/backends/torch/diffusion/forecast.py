"""Forecasts what running a model on pictures takes, from a dry run that has shapes and no values.

A convolution uses each weight at every pixel, so the number of weights says little of that.
"""

import timeit
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.backends.torch.interception.recorded.reference import KEPT_BYTES
from numstab_core.backends.torch.memory import ResourceForecast, RunOptions, weight_bytes
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch, call_plainly, copied
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text

# These are fitted to SDXL's VAE.
_SHARE_OF_BEST_SPEED = 0.6
_COPIES_IN_A_TRACE = 1.2  # of all that the layers give in one pass
_PASSES_IN_A_TRACE = 12
_TRACED_BATCHES = 3


@dataclass
class _Work:
    """What one forward pass takes."""

    operations: int = 0  # floating-point ones
    values: int = 0  # that the layers give


def checked_picture_forecast(
    label: str, model: nn.Module, batches: Sequence[Batch], options: RunOptions
) -> ResourceForecast:
    """Forecast the memory and the time. Raises NumstabError if there is not enough free memory."""
    empty = copied(model, _without_values)
    shapes = [tuple(tensor.shape for tensor in tensors_in(batch)) for batch in batches]
    by_shapes = {key: _dry_run(empty, batch) for key, batch in dict(zip(shapes, batches, strict=True)).items()}
    works = [by_shapes[key] for key in shapes]

    activation_bytes = _COPIES_IN_A_TRACE * max(work.values for work in works) * options.reference.bits // 8
    needed, free = weight_bytes(model, options) + int(activation_bytes) + 2 * KEPT_BYTES, free_bytes(options.device)
    if needed > free:
        raise NumstabError(
            f"Running {label} takes about {size_text(needed)}, and {size_text(free)} is free on {options.device}. "
            "Ask for smaller pictures, with input_size."
        )
    if options.device.type != "cpu":
        return ResourceForecast(needed, seconds=None)
    operations = sorted(work.operations for work in works)
    passes = (1 + options.candidates) * (2 if hasattr(model, "generate") else 1)
    tracing = options.traces * _PASSES_IN_A_TRACE * _TRACED_BATCHES * operations[len(operations) // 4]
    return ResourceForecast(needed, seconds=(passes * sum(operations) + tracing) / _convolution_speed())


@cache
def _convolution_speed() -> float:
    """Floating-point operations a second, in a model's layers on this machine."""
    pixels, weight = torch.ones(1, 256, 32, 32), torch.ones(256, 256, 3, 3)
    best_seconds = min(timeit.repeat(lambda: torch.conv2d(pixels, weight, padding=1), number=1, repeat=6))
    return _SHARE_OF_BEST_SPEED * 2 * weight.numel() * 32 * 32 / best_seconds


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")


def _dry_run(empty: nn.Module, batch: Batch) -> _Work:
    work = _Work()

    def count_values(layer: nn.Module, inputs: object, output: object) -> None:
        work.values += sum(tensor.numel() for tensor in tensors_in(output))

    hooks = [layer.register_forward_hook(count_values) for layer in empty.modules() if not list(layer.children())]
    # Code that looks at values, as a text encoder's does, ends the run early. Such a model is the cheap part.
    with FlopCounterMode(display=False) as counter, suppress(Exception):
        call_plainly(empty, batch.mapped(_without_values))
    for hook in hooks:
        hook.remove()
    work.operations = counter.get_total_flops()
    return work
