"""How large a batch's examples are, and the same batch with smaller or larger ones."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import counted
from numstab_core.engine import name_guesses
from numstab_core.engine.scorer import InputAxis

_MOST_COLOURS = 4  # a picture whose last axis is no longer has its channels there


def _inputs(batch: Batch) -> list[Tensor]:
    """The tensors that give a batch its size, those with the largest examples first. Masks only follow them."""
    if isinstance(batch.kwargs.get("input_ids"), Tensor):
        return [batch.kwargs["input_ids"]]
    named = [value for name, value in batch.kwargs.items() if not name_guesses.is_mask_input(name)]
    return sorted(tensors_in((batch.args, named)), key=_size, reverse=True)


def _size(tensor: Tensor) -> tuple[int, int]:
    """How many values each example has, and how many all have."""
    return tensor.shape[1:].numel(), tensor.numel()


def _holds_tokens(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.dtype in (torch.int32, torch.int64)


def largest_of(batches: Sequence[Batch]) -> Batch:
    """The batch with the largest examples."""
    return max(batches, key=lambda batch: max(map(_size, _inputs(batch)), default=(0, 0)))


def size_text(batch: Batch) -> str:
    """The size of a batch, in words that follow "has"."""
    main = next(iter(_inputs(batch)), None)
    if main is None:
        return "no tensor"
    if not _holds_tokens(main):
        return f"the shape {list(main.shape)}"
    tokens = counted(main.shape[1], "token")
    return tokens if len(main) == 1 else f"{len(main):,} rows of {tokens}"


def axes_of(batch: Batch, token_limit: int | None) -> list[InputAxis]:
    """The ways in which a batch may be able to grow. Only a run can tell whether the model takes another size."""
    found: dict[tuple[tuple[int, ...], int], InputAxis] = {}
    for tensor in _inputs(batch):
        for axes in _ways_to_grow(tensor, batch):
            size = max(tensor.shape[axis] for axis in axes)
            are_tokens = _holds_tokens(tensor) and axes == (1,)
            unit = "tokens" if are_tokens else "positions" if len(axes) == 1 else "pixels on a side"
            limit = token_limit if are_tokens else None
            way = InputAxis(size, unit, limit, len(axes), partial(_resized, batch, tensor, axes))
            found.setdefault((axes, size), way)
    return list(found.values())


def _ways_to_grow(tensor: Tensor, batch: Batch) -> list[tuple[int, ...]]:
    """Each set of axes that could grow together. The first axis may count a sequence's steps or a graph's nodes."""
    dimensions = tensor.dim()
    if tensor.layout != torch.strided or not dimensions:
        return []
    if "input_ids" in batch.kwargs:
        return [(dimensions - 1,)]
    if dimensions < 4:
        return [(axis,) for axis in (*range(1, dimensions), 0)]
    channels_first, channels_last = tuple(range(2, dimensions)), tuple(range(1, dimensions - 1))
    return [channels_last] if tensor.shape[-1] <= _MOST_COLOURS else [channels_first, channels_last]


def _resized(batch: Batch, main: Tensor, axes: tuple[int, ...], size: int) -> Batch:
    """The batch with these axes of one input cut or repeated, and with them those of its masks and labels."""
    lengths = {main.shape[axis] for axis in axes}
    ratio = size / max(lengths)

    def resized(tensor: Tensor) -> Tensor:
        for axis in axes if tensor.dim() == main.dim() else range(min(axes[0], 1), tensor.dim()):
            length = tensor.shape[axis]
            if length in lengths and tensor.layout == torch.strided:
                indices = torch.arange(math.ceil(length * ratio - 1e-9), device=tensor.device) % length
                tensor = tensor.index_select(axis, indices)
        return tensor

    return batch.mapped(resized)
