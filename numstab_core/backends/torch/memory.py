"""Forecasts the memory and the time that running a model takes, from its shapes alone. See docs/models.md."""

import bisect
import ctypes
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import free_bytes
from numstab_core.backends.torch.interception.reference import KEPT_BYTES
from numstab_core.backends.torch.lazy_tensors import FEWEST_LAZY_ELEMENTS
from numstab_core.backends.torch.structure import repeated_blocks, stored_bytes
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, duration_text, size_text
from numstab_core.engine.worst_batches import MOST_POSITIONS
from numstab_core.numerics.formats import FP32, Format

COPIED_BYTES = 2_000_000_000  # a model up to this size is copied where that is quicker
CPU = torch.device("cpu")

_VALUES_IN_A_PATCH, _SAMPLES_IN_A_FRAME = 3 * 16 * 16, 320  # as in ViT and wav2vec2
# Fitted to benchmarks/bench_size.py.
_OPS_FOR_EACH_SIDE = 2  # a block's values, for each row and column of its matrices
_HELD_OF_A_BLOCK, _HELD_OF_THE_HEAD, _HELD_OF_SCORES = 4, 5, 12  # copies at once: reference, gradient, candidate, exact
_SLACK = 1.25  # what the allocator keeps back
_PASSES_FOR_THE_REFERENCE, _PASSES_IN_A_TRACE = 4, 5
_POSITIONS_IN_A_WIDENING = 50  # converting every weight once takes as long as this many more tokens


@dataclass(frozen=True)
class RunOptions:
    """What an analysis asks of a model."""

    device: torch.device = CPU
    reference: Format = FP32
    candidates: int = 1  # each runs on every batch
    traces: int = 1
    whole_copies: int = 0  # of the model with all its activations, for gradients of its weights


@dataclass(frozen=True)
class ResourceForecast:
    bytes: int  # beside mapped files and the libraries themselves
    seconds: float | None  # only for a CPU

    def __str__(self) -> str:
        return f"about {size_text(self.bytes)}" + (f" and {duration_text(self.seconds)}" if self.seconds else "")


def positions_in(batch: Batch) -> int:
    """About how many tokens, patches or frames of sound it comes to."""

    def of(name: str, tensor: Tensor) -> int:
        if name == "input_values":
            return tensor.numel() // _SAMPLES_IN_A_FRAME
        if name == "input_features":
            return len(tensor) * max(tensor.shape) // 2
        if tensor.dim() >= 4:
            return tensor.numel() // _VALUES_IN_A_PATCH
        return tensor.shape[:-1].numel() if tensor.is_floating_point() else tensor.numel()

    named = [("", batch.args), *((name, value) for name, value in batch.kwargs.items() if "mask" not in name)]
    return max((of(name, tensor) for name, value in named for tensor in tensors_in(value)), default=0)


def give_back_memory() -> None:
    """glibc keeps what is freed between allocations that live on, which over a model's layers comes to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def can_copy(model: nn.Module) -> bool:
    return 3 * stored_bytes(model) < free_bytes(CPU)


def checked_forecast(label: str, model: nn.Module, batches: Sequence[Batch], effort: RunOptions) -> ResourceForecast:
    """The model may be on the meta device. Raises NumstabError, with what would fit, if this will not."""
    positions, free = list(map(positions_in, batches)), free_bytes(effort.device)
    parameters, weights = sum(map(Tensor.numel, model.parameters())), _weight_bytes(model, effort)
    room = f"{size_text(free)} is free on {effort.device}"
    if weights > free:
        lighter = _weight_bytes(model, RunOptions())
        instead = (
            f"A trace on the CPU, without gradients, takes {size_text(lighter)} and its activations."
            if lighter < free_bytes(CPU)
            else "A scan of its weights needs almost no memory."
        )
        raise NumstabError(
            f"{label} has {parameters:,} parameters. Running it takes at least {size_text(weights)}, and {room}. "
            + instead
        )
    longest = max(positions, default=0)
    traced = max(longest, min(sum(positions), MOST_POSITIONS))
    if (needed := weights + _activation_bytes(model, longest, effort)) > free:
        fits = bisect.bisect(range(1, longest), free - weights, key=lambda n: _activation_bytes(model, n, effort))
        instead = f"Batches of up to {counted(fits, 'token')} would fit." if fits else "No batch would fit."
        raise NumstabError(
            f"The largest batch for {label} has {counted(longest, 'token')} (a patch counts as one). Running it "
            f"takes about {size_text(needed)}, and {room}. {instead}"
        )
    # A token meets every weight once, except those of an embedding.
    looked_up = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Embedding))
    met = parameters - (0 if _head_width(model) > 10_000 else looked_up)
    work = (1 + effort.candidates) * (sum(positions) + _POSITIONS_IN_A_WIDENING * len(positions))
    work += (_PASSES_FOR_THE_REFERENCE + effort.traces * _PASSES_IN_A_TRACE) * (traced + _POSITIONS_IN_A_WIDENING)
    seconds = 2 * met * work / _matmul_speed() if effort.device.type == "cpu" and parameters > 1e7 else None
    return ResourceForecast(weights + _activation_bytes(model, traced, effort), seconds)


def _weight_bytes(model: nn.Module, effort: RunOptions) -> int:
    """A copied weight is held as the reference, in the format, and in working space."""
    copied, sizes = effort.reference.bits // 8 + 2 + 1, [parameter.numel() for parameter in model.parameters()]
    if effort.whole_copies or effort.device.type != "cpu":
        return sum(sizes) * copied * max(effort.whole_copies, 1)
    # transformers joins a layer's experts as it loads them, in their stored type, and multiplies by all at once.
    experts = [each.numel() for name, each in model.named_parameters() if "experts" in name and each.dim() == 3]
    largest = max((size for size in sizes if size >= FEWEST_LAZY_ELEMENTS), default=0)
    small = sum(size for size in sizes if size < FEWEST_LAZY_ELEMENTS)
    return copied * (small + max(experts, default=0)) + 2 * (sum(experts) + largest)


def _sides(module: nn.Module) -> int:
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() > 1)
    return sum(weight.shape[0] + weight.shape[1] for weight in weights)


def _head_width(model: nn.Module) -> int:
    """Of all the layers that are in no block."""
    return max(_sides(model) - sum(map(_sides, repeated_blocks(model))), 0)


def _activation_bytes(model: nn.Module, positions: int, effort: RunOptions) -> int:
    config, width = getattr(model, "config", None), effort.reference.bits // 8
    blocks = [_OPS_FOR_EACH_SIDE * _sides(block) * positions for block in repeated_blocks(model)]
    is_unfused = getattr(config, "_attn_implementation", None) == "eager"
    heads, hidden = (getattr(config, name, 0) for name in ("num_attention_heads", "hidden_size"))
    heads, hidden = (size if isinstance(size, int) else 0 for size in (heads, hidden))  # Swin has one for each stage
    scores = is_unfused * heads * positions**2 * _HELD_OF_SCORES
    held = _HELD_OF_THE_HEAD * _head_width(model) * positions + _HELD_OF_A_BLOCK * max(blocks, default=0) + scores
    between = 2 * len(blocks) * positions * hidden
    kept = 2 * min(sum(blocks), KEPT_BYTES // width) + 2 * effort.whole_copies * (
        sum(blocks) + len(blocks) * scores // 3
    )
    return int(_SLACK * width * (held + between + kept))


@cache
def _matmul_speed() -> float:
    """Floating-point operations a second, at the half of this machine's best that a model's layers reach."""
    matrix, best = torch.ones(512, 512), 1.0
    for _ in range(12):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 512**3 / best
