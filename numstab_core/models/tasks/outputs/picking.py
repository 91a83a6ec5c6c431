"""Picks the tensors to compare out of whatever a model returns, and leaves out padding and auxiliary outputs."""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.tree import attributes_of, is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine import name_guesses
from numstab_core.engine.executable import Outputs
from numstab_core.numerics.masks import could_be_fill

NamedTensors = list[tuple[str, Tensor]]  # each tensor with the name of the output that it is part of

IGNORED_LABEL = -100  # transformers' label for a position that has no target

_LARGEST_EXACT_IN_BF16 = 256  # bf16 holds every integer up to this
_LARGEST_INDEX = 2**20  # far beyond this any float is whole, so being whole says nothing
_FEWEST_CLASSES_IN_A_VECTOR = 1000  # as ImageNet has. A shorter vector is more likely a score for each example.
_WIDEST_SPREAD_OF_LOGITS = 30  # within a row. Beyond it, a softmax would give nothing but zeros and a one.
_SMALLEST_VOCABULARY = 256  # that of bytes
_SAMPLED_ROWS = 64  # to tell that spread
_COLOUR_CHANNELS = (3, 4)
_LARGEST_ASPECT_RATIO = 8  # of a picture. A vocabulary is usually more times longer than a text.


def pick(outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors:
    """The real-valued tensors in each batch's output, without padded tokens and auxiliary outputs."""
    return [
        (name, _unpadded(value, batch))
        for output, batch in zip(outputs, batches, strict=True)
        for name, value in real_tensors_in(output)
    ]


def tensors_named(picked: NamedTensors, name: str) -> list[Tensor]:
    return [value for output_name, value in picked if output_name == name]


def real_tensors_in(output: Any) -> NamedTensors:
    """The real-valued tensors in one output, with their padding. Logits or hidden states come first."""
    return list(_real_tensors(_without_auxiliary(output), "", frozenset()))


def integers_in(output: Any, as_floats: bool = False) -> dict[str, Tensor]:
    """The parts of an output that are labels or indices, each under its path.

    With `as_floats`, whole floats count too, if they are large enough for 16 bits to merge them.
    """

    def is_whole(tensor: Tensor) -> bool:
        has_integer_type = not (tensor.is_floating_point() or tensor.is_complex())
        return has_integer_type or (as_floats and _holds_indices(tensor))

    return {name: tensor for name, tensor in _tensors(_without_auxiliary(output), "", frozenset()) if is_whole(tensor)}


def integer_outputs(output: Any, other: Any, as_floats: bool) -> tuple[NamedTensors, NamedTensors]:
    """Those of `integers_in(output)` that `other` has too, and the same parts of `other`."""
    tensors = integers_in(output, as_floats)
    other_tensors = dict(_tensors(_without_auxiliary(other), "", frozenset()))
    names = [name for name in tensors if name in other_tensors]
    return [(name, tensors[name]) for name in names], [(name, other_tensors[name]) for name in names]


def _tensors(value: Any, name: str, outer: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in `value` under its own path. `outer` has the containers' ids, to stop at a cycle."""
    if isinstance(value, Tensor):
        yield name, value
    elif id(value) not in outer:
        for key, item in _children(value).items():
            yield from _tensors(item, f"{name}.{key}", outer | {id(value)})


def _holds_indices(value: Tensor) -> bool:
    if not value.numel() or not value.equal(value.round()):
        return False
    return bool(_LARGEST_EXACT_IN_BF16 < value.abs().max() < _LARGEST_INDEX)


def losses_in(outputs: Outputs) -> list[Tensor]:
    """The top-level fields of the outputs that are named as losses."""
    fields = (item for output in outputs for item in _children(output).items())
    return [value for name, value in fields if name_guesses.is_loss_output(str(name)) and is_real(value)]


def _without_auxiliary(output: Any) -> Any:
    """Put an output's logits or last hidden state first, and drop the caches and scalar losses beside those.

    transformers adds hidden states and attention weights for inspection. Any other model's count like all its outputs.
    """
    is_from_transformers = type(output).__module__.startswith("transformers.")

    def is_left_out(name: str, item: Any) -> bool:
        if is_from_transformers:
            return name_guesses.is_auxiliary_output(name)
        is_training_loss = name_guesses.is_loss_output(name) and not any(map(Tensor.dim, tensors_in(item)))
        return is_training_loss or name_guesses.is_cache_output(name)

    for main_name in ("logits", "last_hidden_state"):
        main_output = output_field(output, main_name)
        if main_output is not None:
            fields = _children(output).items()
            others = {name: item for name, item in fields if not is_left_out(str(name), item)}
            return {main_name: main_output} | others
    return output


def _children(value: Any) -> dict[Any, Any]:
    """What a container or an object holds, by key, index or attribute."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Tensor | ModuleType) or callable(value):
        return {}
    # An object's plain numbers are its settings.
    return {name: item for name, item in attributes_of(value).items() if not isinstance(item, float)}


def _real_tensors(value: Any, name: str, outer: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the numbers in `value` as dense real tensors, each under its path. The items of a list share one name."""
    if isinstance(value, float) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"):
        value = torch.tensor(np.array(value))
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.to_dense()
        if value.is_complex():
            value = torch.view_as_real(value.resolve_conj())
        if is_real(value) and value.numel():
            yield name, value
    elif id(value) not in outer:
        for key, item in _children(value).items():
            item_name = name if isinstance(value, list) else f"{name}.{key}".removeprefix(".")
            yield from _real_tensors(item, item_name, outer | {id(value)})


def output_field(output: Any, name: str) -> Tensor | None:
    """The output's key or attribute of that name, if it is a real-valued tensor."""
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if is_real(value) else None


def token_mask(batch: Batch) -> Tensor | None:
    """Which of the output's positions are no padding, if the batch says."""
    inputs = batch.kwargs
    if "decoder_input_ids" in inputs or "decoder_attention_mask" in inputs:
        mask = inputs.get("decoder_attention_mask")
    else:
        mask = inputs.get("attention_mask")
    labels = inputs.get("labels")
    if isinstance(labels, Tensor) and (mask is None or labels.shape != mask.shape):
        mask = labels != IGNORED_LABEL
    return mask.bool() if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _unpadded(value: Tensor, batch: Batch) -> Tensor:
    mask = token_mask(batch)
    if mask is not None and value.dim() == 3 and value.shape[:2] == mask.shape and mask.any() and not mask.all():
        return value[mask.to(value.device)]
    return value


def positions_of(picked: Tensor, batch: Batch) -> NDArray[np.int64] | None:
    """The position in its sequence of each row of a picked output. None unless it has a row for each token."""
    if _is_feature_map(picked):
        return None
    if picked.dim() > 2:
        return np.arange(picked.shape[:-1].numel()) % picked.shape[-2]
    mask = token_mask(batch)
    if mask is None or picked.dim() < 2 or not len(mask) < len(picked) == mask.sum():
        return None
    return np.concatenate([np.arange(length) for length in mask.sum(1).tolist()])


def tokens_of(batch: Batch) -> list[int]:
    """The ids of the tokens for which the output has a row, without padding. They are the decoder's, if any."""
    for name in ("decoder_input_ids", "labels", "input_ids"):
        ids = batch.kwargs.get(name)
        if isinstance(ids, Tensor):
            mask = token_mask(batch)
            if mask is not None and mask.shape == ids.shape:
                ids = ids[mask]
            return ids.flatten().tolist()
    return []


def could_be_logits(name: str, value: Tensor) -> bool:
    """Guess from an output's name, shape and spread whether it may be logits."""
    if name_guesses.is_never_logits_output(name):
        return False
    if value.dim() < 2:
        return value.numel() >= _FEWEST_CLASSES_IN_A_VECTOR
    classes = classes_last(value).shape[-1]
    is_picture = _is_feature_map(value) and classes in _COLOUR_CHANNELS
    if classes == 1 or is_picture:
        return False
    rows = classes_last(value.detach()).reshape(-1, classes)[:_SAMPLED_ROWS].float()
    return not rows.masked_fill(could_be_fill(rows), 0).std(-1).median() > _WIDEST_SPREAD_OF_LOGITS


def predicts_tokens(value: Tensor, batch: Batch) -> bool:
    """Whether the output has a score for each word of a vocabulary, at each token of the batch."""
    if positions_of(value, batch) is None or value.shape[-1] < _SMALLEST_VOCABULARY:
        return False
    ids = [tensor for tensor in tensors_in(batch) if tensor.dim() == 2 and not tensor.is_floating_point()]
    has_a_row_for_each = any(value.dim() == 2 or tensor.shape == value.shape[:-1] for tensor in ids)
    return has_a_row_for_each and all(bool((tensor < value.shape[-1]).all()) for tensor in ids)


def example_lengths(logits: Tensor, batch: Batch) -> NDArray[np.int64]:
    """How many rows of these logits each example has."""
    rows = classes_last(logits).shape[:-1].numel()
    if logits.dim() > 2:
        return np.full(len(logits), rows // len(logits))
    positions = positions_of(logits, batch)
    if positions is None:
        return np.ones(rows, np.int64)
    return np.diff([*np.flatnonzero(positions == 0), rows])


def classes_last(logits: Tensor) -> Tensor:
    """The logits with their classes on the last axis, where a segmentation has them on the second."""
    return logits.movedim(1, -1) if _is_feature_map(logits) else logits


def _is_feature_map(value: Tensor) -> bool:
    """Whether it looks like (batch, channels, height, width), as a segmentation does."""
    return value.dim() > 3 and max(value.shape[-2:]) <= _LARGEST_ASPECT_RATIO * min(value.shape[-2:])
