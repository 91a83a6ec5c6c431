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


def _main_input(batch: Batch) -> Tensor | None:
    """The tensor with the most values in each example. Masks and labels only follow it."""
    if isinstance(batch.kwargs.get("input_ids"), Tensor):
        ids: Tensor = batch.kwargs["input_ids"]
        return ids
    named = [value for name, value in batch.kwargs.items() if not name_guesses.is_mask_input(name)]
    return max(tensors_in((batch.args, named)), key=lambda tensor: tensor.shape[1:].numel(), default=None)


def _holds_tokens(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.dtype in (torch.int32, torch.int64)


def largest_of(batches: Sequence[Batch]) -> Batch:
    """The batch with the largest examples."""

    def example_size(batch: Batch) -> int:
        main = _main_input(batch)
        return 0 if main is None else main.shape[1:].numel()

    return max(batches, key=example_size)


def size_text(batch: Batch) -> str:
    """The size of a batch, in words that follow "has"."""
    main = _main_input(batch)
    if main is None:
        return "no tensor"
    return counted(main.shape[1], "token") if _holds_tokens(main) else f"the shape {list(main.shape)}"


def axes_of(batch: Batch, token_limit: int | None) -> list[InputAxis]:
    """The ways in which a batch may be able to grow. Only a run can tell whether the model takes another size."""
    main = _main_input(batch)
    if main is None or main.dim() < 2 or main.layout != torch.strided:
        return []
    if main.dim() < 4:
        ways: list[tuple[int, ...]] = [(axis,) for axis in range(1, main.dim())]
        unit = "tokens" if _holds_tokens(main) else "positions"
    else:
        first = 1 if main.shape[-1] <= _MOST_COLOURS else 2
        ways = [tuple(range(first, first + main.dim() - 2))]
        unit = "pixels on a side"
    limit = token_limit if _holds_tokens(main) else None
    return [
        InputAxis(max(main.shape[axis] for axis in axes), unit, limit, len(axes), partial(_resized, batch, main, axes))
        for axes in ways
    ]


def _resized(batch: Batch, main: Tensor, axes: tuple[int, ...], size: int) -> Batch:
    """The batch with these axes of its main input cut or repeated, and with them those of its masks and labels."""
    lengths = {main.shape[axis] for axis in axes}
    ratio = size / max(lengths)

    def resized(tensor: Tensor) -> Tensor:
        for axis in axes if tensor.dim() == main.dim() else range(1, tensor.dim()):
            length = tensor.shape[axis]
            if length in lengths and tensor.layout == torch.strided:
                indices = torch.arange(math.ceil(length * ratio - 1e-9), device=tensor.device) % length
                tensor = tensor.index_select(axis, indices)
        return tensor

    return batch.mapped(resized)
