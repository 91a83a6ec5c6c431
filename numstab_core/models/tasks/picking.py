"""Picks what counts of whatever a model returns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.tree import attributes_of, is_real
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.executable import Outputs

Picked = list[tuple[str, Tensor]]  # each tensor with the name of the output that it is part of

# As transformers names them.
_LOSS = re.compile(r"(?<![a-z])loss(?:es)?(?![a-z])")
_BY_PRODUCT = re.compile(f"hidden_state|attentions|past_key_values|^cache(?:_params)?$|router_logits|{_LOSS.pattern}")
_NO_LOGITS = re.compile("hidden_state|pooler_output|embed|boxes|wav|audio|mel|depth")
_LARGE_INDEX, _LARGEST_INDEX = 256, 2**20  # bf16 holds all up to the first. Far beyond, any float is whole.
_FEWEST_IN_ONE_ROW = 999
_MOST_ASPECT = 8  # of a picture. A vocabulary is usually far longer than that beside a text.


def pick(outputs: Outputs, batches: Sequence[Batch]) -> Picked:
    """All real numbers in each batch's output, without padded tokens and what comes beside the main output."""
    return [
        (name, _unpadded(value, batch))
        for output, batch in zip(outputs, batches, strict=True)
        for name, value in numbers_in(output)
    ]


def numbers_in(output: Any) -> Picked:
    """With the padding. Logits or hidden states come first."""
    return list(_numbers(_without_by_products(output), "", frozenset()))


def whole_numbers_in(output: Any, other: Any, as_floats: bool) -> tuple[Picked, Picked]:
    """The parts of `output` that are labels or indices, and the same parts of `other`.

    With `as_floats`, so are whole floats that are large enough for 16 bits to merge them.
    """
    own, others = (dict(_tensors(_without_by_products(x), "", frozenset())) for x in (output, other))
    is_whole = {name: not (x.is_floating_point() or x.is_complex()) for name, x in own.items() if name in others}
    names = [name for name, is_so in is_whole.items() if is_so or (as_floats and _holds_indices(own[name]))]
    return [(name, own[name]) for name in names], [(name, others[name]) for name in names]


def _tensors(value: Any, name: str, outer: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    """Each under a name of its own, however deep it lies."""
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in outer:
        for key, item in _parts(value).items():
            yield from _tensors(item, f"{name}.{key}", outer | {id(value)})


def _holds_indices(value: Tensor) -> bool:
    return bool(value.numel() and value.equal(value.round()) and _LARGE_INDEX < value.abs().max() < _LARGEST_INDEX)


def losses_in(outputs: Outputs) -> list[Tensor]:
    named = (item for output in outputs for item in _parts(output).items())
    return [value for name, value in named if _LOSS.search(str(name)) and is_real(value)]


def _without_by_products(output: Any) -> Any:
    for main in ("logits", "last_hidden_state"):
        if (value := field(output, main)) is not None:
            others = {name: item for name, item in _parts(output).items() if not _BY_PRODUCT.search(str(name))}
            return {main: value} | others
    return output


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Tensor | ModuleType) or callable(value):
        return {}
    # An object's plain numbers are its settings.
    return {name: item for name, item in attributes_of(value).items() if not isinstance(item, float)}


def _numbers(value: Any, name: str, outer: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    """Each part is an output of its own, however deep it lies, except that the items of a list count as one."""
    if isinstance(value, float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"):
        value = torch.tensor(np.array(value))
    if isinstance(value, Tensor):
        dense = value.to_dense() if value.is_sparse else value
        if is_real(real := torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense) and real.numel():
            yield name, real
    elif id(value) not in outer:
        for key, item in _parts(value).items():
            inner = name if isinstance(value, list) else f"{name}.{key}".removeprefix(".")
            yield from _numbers(item, inner, outer | {id(value)})


def field(output: Any, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if is_real(value) else None


def token_mask(batch: Batch) -> Tensor | None:
    """Which of the output's positions are no padding, if the batch says."""
    inputs = batch.kwargs
    if "decoder_input_ids" in inputs or "decoder_attention_mask" in inputs:
        mask = inputs.get("decoder_attention_mask")
    else:
        mask = inputs.get("attention_mask")
    if isinstance(labels := inputs.get("labels"), Tensor) and (mask is None or labels.shape != mask.shape):
        mask = labels != -100
    return mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _unpadded(value: Tensor, batch: Batch) -> Tensor:
    mask = token_mask(batch)
    if mask is not None and value.dim() == 3 and value.shape[:2] == mask.shape and mask.any() and not mask.all():
        return value[mask.to(value.device)]
    return value


def positions_of(picked: Tensor, batch: Batch) -> NDArray[np.int64] | None:
    """For each row of a picked output, its place in its sequence. None unless it has a row for each token."""
    if _is_a_map(picked):
        return None
    if picked.dim() > 2:
        return np.arange(picked.shape[:-1].numel()) % picked.shape[-2]
    mask = token_mask(batch)
    if mask is None or picked.dim() < 2 or not len(mask) < len(picked) == mask.sum():
        return None
    return np.concatenate([np.arange(length) for length in mask.sum(1).tolist()])


def tokens_of(batch: Batch) -> list[int]:
    """Those for which the output has a row, without the padding: the decoder's, if there is one."""
    given = (batch.kwargs.get(name) for name in ("decoder_input_ids", "labels", "input_ids"))
    if (ids := next((each for each in given if isinstance(each, Tensor)), None)) is None:
        return []
    mask = token_mask(batch)
    return (ids[mask] if mask is not None and mask.shape == ids.shape else ids).flatten().tolist()


def could_be_logits(name: str, value: Tensor) -> bool:
    """By its shape, unless its name says that it is something else. One axis alone is more likely a batch's scores."""
    if value.dim() < 2 or _NO_LOGITS.search(name):
        return value.numel() > _FEWEST_IN_ONE_ROW and not _NO_LOGITS.search(name)
    return classes_last(value).shape[-1] not in ((1, 3, 4) if _is_a_map(value) else (1,))  # 3 or 4 are colours


def classes_last(logits: Tensor) -> Tensor:
    return logits.movedim(1, -1) if _is_a_map(logits) else logits


def _is_a_map(value: Tensor) -> bool:
    """Whether it looks like (batch, channels, height, width), as a segmentation does."""
    return value.dim() > 3 and max(value.shape[-2:]) <= _MOST_ASPECT * min(value.shape[-2:])
