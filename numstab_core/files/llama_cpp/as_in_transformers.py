"""Gives a GGUF file's tensors the names and the layout that they have in transformers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.llama_cpp.architectures import ARCHITECTURES, TRANSPOSED, Change, changes_to
from numstab_core.files.llama_cpp.tensor_names import Place, TensorNames
from numstab_core.files.readers.gguf_model import ARCHITECTURE
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.numerics.measures import expected_sqnr_db
from numstab_core.numerics.rounding import widen
from numstab_core.results.skipped import Skipped

_SAMPLED = 1 << 16  # values from each end of a tensor
_FP32_ROUNDING = 2.0**-22  # of a few operations on values near 1
_MARGIN_DB = 10  # by which a quantiser may do worse than nearest rounding, as error feedback does
_UNRELATED_DB = 4  # a tensor whose rows are in another order is at about 0 dB


def settings_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The settings from a GGUF file's header that its layout depends on. Empty for any other checkpoint."""
    return next((shard.metadata for shard in checkpoint.shards if ARCHITECTURE in shard.metadata), {})


def as_in_transformers(checkpoint: Checkpoint, originals: Mapping[str, Tensor]) -> Checkpoint:
    """Rename a GGUF checkpoint's tensors to match the `originals`, and undo llama.cpp's layout.

    What has no partner stays as it is, and so does any other checkpoint. In an architecture whose layout is not known,
    a tensor that differs from its original may be laid out differently on purpose, so it is skipped as unread.
    """
    settings = settings_of(checkpoint)
    if not settings or checkpoint.tensors.keys() & originals.keys():
        return checkpoint
    architecture = settings[ARCHITECTURE]
    partners = partners_in(checkpoint, originals)
    tensors, unknown = {}, []
    for name, (_, tensor) in partners.items():
        if architecture in ARCHITECTURES or _is_rounded_from(originals[name], tensor):
            tensors[name] = tensor
        else:
            reason = f"it differs from the original, and how llama.cpp lays out {architecture:.40} is not known"
            unknown.append(Skipped(name, reason, unread=tensor.size))
    used = {name for place, _ in partners.values() for name in place.names}
    tensors |= {name: tensor for name, tensor in checkpoint.tensors.items() if name not in used}
    return replace(checkpoint, tensors=tensors, skipped=(*checkpoint.skipped, *unknown))


def partners_in(checkpoint: Checkpoint, originals: Mapping[str, Tensor]) -> dict[str, tuple[Place, Tensor]]:
    """For each of the originals that a GGUF checkpoint has, its place there and its values as transformers has them."""
    settings = settings_of(checkpoint)
    names = TensorNames.of_file(settings[ARCHITECTURE], checkpoint.tensors)
    by_place: dict[Place, str] = {}
    for name in originals:
        place = names.place_of(name)
        if place:
            by_place.setdefault(place, name)
    partners = {}
    for place, name in by_place.items():
        parts = [_changed_back(checkpoint.tensors[part], settings) for part in place.names]
        tensor = parts[0] if len(parts) == 1 else _joined(parts)
        if place.expert is not None:
            if place.expert >= tensor.shape[0]:
                continue
            tensor = _one_expert(tensor, place.expert)
        if _without_ones(tensor.shape) == _without_ones(originals[name].shape):
            tensor = replace(tensor, shape=originals[name].shape)
            if any(change.computes for change in changes_to(place.names[0], settings)):
                tensor = replace(tensor, read=partial(_read_without_rounding, tensor, originals[name]))
        partners[name] = place, replace(tensor, name=name)
    return partners


def samples_of(tensor: Tensor) -> NDArray[np.float64]:
    """Values from both ends of a tensor, which are enough to tell how it is laid out."""
    count = min(_SAMPLED, tensor.size)
    ends = (tensor.read(0, count), tensor.read(tensor.size - count, tensor.size))
    return np.concatenate([widen(values) for values in ends], dtype=np.float64)


def _is_rounded_from(original: Tensor, tensor: Tensor) -> bool:
    if original.shape != tensor.shape:
        return False
    format = tensor.quantised.like if tensor.quantised else FORMATS["bf16"]
    least_db = max(expected_sqnr_db(format, tensor.shape) - _MARGIN_DB, _UNRELATED_DB)
    expected = samples_of(original)
    return bool(np.square(samples_of(tensor) - expected).sum() <= np.square(expected).sum() * 10 ** (-least_db / 10))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def _changed_back(tensor: Tensor, settings: Mapping[str, str]) -> Tensor:
    """The tensor with what llama.cpp's converter did to it undone."""
    try:
        changes = tuple(changes_to(tensor.name, settings))
        for change in changes:  # on a stand-in, to fail now if the sizes do not fit
            if change.moves_only_rows:
                change.undo(np.empty(tensor.shape[0], np.int8))
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise NumstabError(f"{tensor.name} does not fit the numbers of heads in its file's settings.") from error
    if not changes:
        return tensor
    shape = tensor.shape[::-1] if TRANSPOSED in changes else tensor.shape
    keeps_values = not any(change.computes for change in changes)
    format = tensor.format if keeps_values else FP32
    return replace(tensor, shape=shape, format=format, read=partial(_read_undone, tensor, changes, keeps_values))


@lru_cache(maxsize=2)  # its chunks are read one after another
def _undone(tensor: Tensor, changes: tuple[Change, ...], keeps_values: bool) -> NDArray[Any]:
    values = tensor.read(0, tensor.size).reshape(tensor.shape)
    if not keeps_values:
        values = widen(values)
    with np.errstate(all="ignore"):  # the logarithm of a damaged value
        for change in reversed(changes):
            values = change.undo(values)
    return values.ravel()


def _read_undone(
    tensor: Tensor, changes: tuple[Change, ...], keeps_values: bool, start: int, stop: int
) -> NDArray[Any]:
    return _undone(tensor, changes, keeps_values)[start:stop]


def _read_without_rounding(tensor: Tensor, original: Tensor, start: int, stop: int) -> NDArray[Any]:
    """Values that the converter has computed with. Where only its rounding sets them apart, they are the original's."""
    values, expected = tensor.read(start, stop), widen(original.read(start, stop)).astype(np.float32)
    return np.where(np.isclose(values, expected, rtol=_FP32_ROUNDING, atol=_FP32_ROUNDING), expected, values)


def _one_expert(stack: Tensor, index: int) -> Tensor:
    size = math.prod(stack.shape[1:])
    quantised = stack.quantised and replace(stack.quantised, nbytes=stack.quantised.nbytes // stack.shape[0])
    read = partial(_read_from, stack, index * size)
    return replace(stack, shape=stack.shape[1:], read=read, identity=(stack.identity, index), quantised=quantised)


def _read_from(tensor: Tensor, first: int, start: int, stop: int) -> NDArray[Any]:
    return tensor.read(first + start, first + stop)


def _joined(halves: Sequence[Tensor]) -> Tensor:
    """The experts' gate and up projections as one stack, in which each expert has the rows of both."""
    gate, up = halves
    if gate.shape != up.shape or len(gate.shape) != 3:
        raise NumstabError(f"{gate.name} and {up.name} should be stacks of experts of one shape.")
    experts, rows, columns = gate.shape
    quantised = gate.quantised and replace(gate.quantised, nbytes=gate.stored_bytes + up.stored_bytes)
    return Tensor(
        name=gate.name,
        shape=(experts, 2 * rows, columns),
        format=FP32,
        read=partial(_read_in_turn, (gate, up), rows * columns),
        identity=(gate.identity, up.identity),
        quantised=quantised,
    )


def _read_in_turn(halves: tuple[Tensor, Tensor], size: int, start: int, stop: int) -> NDArray[Any]:
    """Read from matrices of `size` values that come from the two tensors in turn."""
    pieces = []
    for matrix in range(start // size, -(-stop // size)):
        expert, half = divmod(matrix, 2)
        first, last = max(start - matrix * size, 0), min(stop - matrix * size, size)
        pieces.append(widen(_read_from(halves[half], expert * size, first, last)))
    return np.concatenate(pieces)
