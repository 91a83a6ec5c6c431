"""Forecasts the memory and the time that running a model takes, from its shapes alone. See docs/models.md."""

import bisect
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import CPU, free_bytes, parse_device
from numstab_core.backends.torch.interception.recorded.reference import KEPT_BYTES
from numstab_core.backends.torch.structure import repeated_blocks, stored_bytes
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.weights.kept_weights import KeptWeights
from numstab_core.backends.torch.weights.lazy_tensors import FEWEST_LAZY_ELEMENTS, Placement
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, duration_text, size_text
from numstab_core.engine import name_guesses
from numstab_core.engine.tracing.worst_batches import MOST_POSITIONS
from numstab_core.numerics.formats import FP32, Format

COPIED_BYTES = 2_000_000_000  # a model up to this size keeps converted copies of its weights

_VALUES_IN_A_PATCH = 3 * 16 * 16  # as in ViT
_SAMPLES_IN_A_FRAME = 320  # as in wav2vec2
_WIDTH_OF_A_VOCABULARY = 10_000  # a wider head is taken to predict tokens
_FEWEST_TIMED_PARAMETERS = 10_000_000  # a smaller model gets no forecast of its time

# These are fitted to benchmarks/bench_size.py.
_VALUES_PER_FEATURE = 2  # that a block's ops make at one position, for each input and output feature of its layers
# A trace holds activations several times over: the reference's, its gradient, the candidate's and the exact result.
_COPIES_OF_A_BLOCK = 4
_COPIES_OF_THE_HEAD = 5
_COPIES_OF_SCORES = 12  # of unfused attention
_SLACK = 1.25  # for what the allocator keeps back
_PASSES_FOR_THE_REFERENCE = 4  # preparing it for traces takes as long as this many forward passes
_PASSES_IN_A_TRACE = 5
_POSITIONS_IN_A_WIDENING = 50  # converting every weight once takes as long as this many more tokens


@dataclass(frozen=True)
class RunOptions:
    """What an analysis will do with a model, as far as its memory and time depend on that."""

    device: torch.device = CPU
    reference: Format = FP32
    candidates: int = 1  # each runs on every batch
    traces: int = 1
    whole_copies: int = 0  # of the model with all its activations, for gradients of its weights
    cpu_only: bool = False  # the verdict is for a CPU alone. If not, a run on a CPU stands for a GPU too.
    scheduler: str | None = None  # the address of a Dask cluster that is to run the batches

    def for_device(self, name: str | None) -> Self:
        """These options with a user's `device`. Without one, the work is done on the CPU, and stands for either."""
        device = parse_device(name)
        return replace(self, device=device, cpu_only=name is not None and device.type == "cpu")


@dataclass(frozen=True)
class ResourceForecast:
    """The memory and the time that an analysis is expected to take."""

    bytes: int  # beside mapped files and the libraries themselves
    seconds: float | None  # only for a CPU

    def __str__(self) -> str:
        if self.seconds:
            return f"about {size_text(self.bytes)} and {duration_text(self.seconds)}"
        return f"about {size_text(self.bytes)}"


def positions_in(batch: Batch) -> int:
    """About how many tokens, patches or frames of sound a batch has, in its largest input that is no mask."""
    inputs = [(name, value) for name, value in batch.kwargs.items() if not name_guesses.is_mask_input(name)]
    inputs.append(("", batch.args))
    return max((_positions_of(name, tensor) for name, value in inputs for tensor in tensors_in(value)), default=0)


def first_that_fit(batches: Sequence[Batch], most_positions: int) -> list[Batch]:
    """The first batches, up to that many positions in all. There is always at least one."""
    fitting = sum(total <= most_positions for total in accumulate(map(positions_in, batches)))
    return list(batches[: max(fitting, 1)])


def _positions_of(input_name: str, tensor: Tensor) -> int:
    if input_name == "input_values":  # a waveform
        return tensor.numel() // _SAMPLES_IN_A_FRAME
    if input_name == "input_features":  # a spectrogram, whose frames Whisper halves
        return len(tensor) * max(tensor.shape) // 2
    if tensor.dim() >= 4:  # pictures
        return tensor.numel() // _VALUES_IN_A_PATCH
    return tensor.shape[:-1].numel() if tensor.is_floating_point() else tensor.numel()


def can_copy(model: nn.Module, device: torch.device = CPU) -> bool:
    """Whether there is ample free memory for a copy of the model's weights."""
    return 3 * stored_bytes(model) < free_bytes(device)


def placement_for(model: nn.Module, options: RunOptions, reserved: int = 0) -> Placement:
    """A GPU keeps as many converted weights as fit beside `reserved` bytes. A CPU keeps them only for a small model."""
    free = free_bytes(options.device) - reserved
    if options.device.type != "cpu":
        return Placement(options.device, KeptWeights(room=3 * free // 4))
    is_small = _parameter_count(model) * options.reference.bits // 8 <= COPIED_BYTES
    return Placement(CPU, KeptWeights(room=min(COPIED_BYTES, free // 4)) if is_small else None)


def checked_forecast(label: str, model: nn.Module, batches: Sequence[Batch], options: RunOptions) -> ResourceForecast:
    """Forecast what running the model on these batches takes. The model may be on the meta device.

    Raises NumstabError, which says what would fit, if there is not enough free memory.
    """
    vision_share = _vision_share(model)
    positions = [_weighted_positions(batch, vision_share) for batch in batches]
    longest = max(positions, default=0)
    _check_fits(label, model, longest, options)
    traced = max(longest, min(sum(positions), MOST_POSITIONS))
    return ResourceForecast(
        bytes=weight_bytes(model, options) + _activation_bytes(model, traced, options),
        seconds=_seconds(model, positions, traced, options),
    )


def _vision_share(model: nn.Module) -> float:
    """The share of the model's parameters that are in a vision tower."""
    sizes = (weight.numel() for name, weight in model.named_parameters() if name_guesses.belongs_to_vision_tower(name))
    return sum(sizes) / max(_parameter_count(model), 1)


def _weighted_positions(batch: Batch, vision_share: float) -> int:
    """A batch's positions. Beside a text, a picture's patches go through the vision tower alone, and count for less."""
    tokens, pixels = batch.kwargs.get("input_ids"), batch.kwargs.get("pixel_values")
    if not (vision_share and isinstance(tokens, Tensor) and isinstance(pixels, Tensor)):
        return positions_in(batch)
    return tokens.numel() + round(vision_share * _positions_of("pixel_values", pixels))


def _parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _check_fits(label: str, model: nn.Module, longest: int, options: RunOptions) -> None:
    """Raise NumstabError unless the weights fit, and beside them the activations of a batch of `longest` positions."""
    free = free_bytes(options.device)
    free_text = f"{size_text(free)} is free on {options.device}"
    for_weights = weight_bytes(model, options)
    if for_weights > free:
        least_bytes = weight_bytes(model, RunOptions())
        if least_bytes < free_bytes(CPU):
            advice = f"A trace on the CPU, without gradients, takes {size_text(least_bytes)} and its activations."
        else:
            advice = "A scan of its weights needs almost no memory."
        raise NumstabError(
            f"{label} has {_parameter_count(model):,} parameters. Running it takes at least "
            f"{size_text(for_weights)}, and {free_text}. {advice}"
        )
    needed = for_weights + _activation_bytes(model, longest, options)
    if needed > free:
        fitting = bisect.bisect(
            range(1, longest), free - for_weights, key=lambda positions: _activation_bytes(model, positions, options)
        )
        advice = f"Batches of up to {counted(fitting, 'token')} would fit." if fitting else "No batch would fit."
        raise NumstabError(
            f"The largest batch for {label} has {counted(longest, 'token')} (a patch counts as one). Running it "
            f"takes about {size_text(needed)}, and {free_text}. {advice}"
        )


def _seconds(model: nn.Module, positions: list[int], traced: int, options: RunOptions) -> float | None:
    """The time to evaluate batches of these sizes, and to trace `traced` positions. None if it is not forecast."""
    parameters = _parameter_count(model)
    if options.device.type != "cpu" or parameters <= _FEWEST_TIMED_PARAMETERS:
        return None
    # A token is multiplied by every weight once, except those of an embedding that is not also the head.
    if _features_outside_blocks(model) <= _WIDTH_OF_A_VOCABULARY:
        parameters -= sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Embedding))
    evaluating = (1 + options.candidates) * (sum(positions) + _POSITIONS_IN_A_WIDENING * len(positions))
    passes = _PASSES_FOR_THE_REFERENCE + options.traces * _PASSES_IN_A_TRACE
    tracing = passes * (traced + _POSITIONS_IN_A_WIDENING)
    return 2 * parameters * (evaluating + tracing) / _matmul_speed()


def weight_bytes(model: nn.Module, options: RunOptions) -> int:
    """The memory for the weights. In a plain trace, the large ones stay in their files until an op needs them."""
    # A copied weight is held as the reference, in the 16-bit format, and in working space.
    bytes_per_copied = options.reference.bits // 8 + 2 + 1
    sizes = [parameter.numel() for parameter in model.parameters()]
    if options.whole_copies:
        return sum(sizes) * bytes_per_copied * options.whole_copies
    # transformers joins a layer's experts as it loads them, in their stored type, and multiplies by all at once.
    expert_sizes = [
        parameter.numel()
        for name, parameter in model.named_parameters()
        if name_guesses.belongs_to_experts(name) and parameter.dim() == 3
    ]
    largest_mapped = max((size for size in sizes if size >= FEWEST_LAZY_ELEMENTS), default=0)
    copied = sum(size for size in sizes if size < FEWEST_LAZY_ELEMENTS) + max(expert_sizes, default=0)
    if options.device.type != "cpu":  # an op there gets the whole of its weight
        return bytes_per_copied * (copied + largest_mapped)
    return bytes_per_copied * copied + 2 * (sum(expert_sizes) + largest_mapped)


def _features(module: nn.Module) -> int:
    """The input and output features of all the module's layers, which its activations grow with."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False) if weight.dim() > 1)
    return sum(weight.shape[0] + weight.shape[1] for weight in weights)


def _features_outside_blocks(model: nn.Module) -> int:
    """The features of the layers that are in no repeated block, which is mostly the head."""
    return max(_features(model) - sum(map(_features, repeated_blocks(model))), 0)


def _activation_bytes(model: nn.Module, positions: int, options: RunOptions) -> int:
    """The memory for the activations in a trace of this many positions."""
    config = getattr(model, "config", None)
    bytes_per_value = options.reference.bits // 8
    block_values = [_VALUES_PER_FEATURE * _features(block) * positions for block in repeated_blocks(model)]
    scores = 0
    if getattr(config, "_attn_implementation", None) == "eager":
        scores = _COPIES_OF_SCORES * _size_setting(config, "num_attention_heads") * positions**2

    in_head = _COPIES_OF_THE_HEAD * _features_outside_blocks(model) * positions
    in_one_block = _COPIES_OF_A_BLOCK * max(block_values, default=0) + scores
    between_blocks = 2 * len(block_values) * positions * _size_setting(config, "hidden_size")
    kept_for_reuse = 2 * min(sum(block_values), KEPT_BYTES // bytes_per_value)
    for_backward = 2 * options.whole_copies * (sum(block_values) + len(block_values) * scores // 3)
    return int(_SLACK * bytes_per_value * (in_head + in_one_block + between_blocks + kept_for_reuse + for_backward))


def _size_setting(config: Any, name: str) -> int:
    """A size from the config, or 0 if it has no single one. Swin has one for each stage."""
    size = getattr(config, name, 0)
    return size if isinstance(size, int) else 0


@cache
def _matmul_speed() -> float:
    """Floating-point operations a second, at the half of this machine's best that a model's layers reach."""
    matrix = torch.ones(512, 512)
    best_seconds = 1.0
    for _ in range(12):
        start = time.perf_counter()
        matrix @ matrix
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return 512**3 / best_seconds
