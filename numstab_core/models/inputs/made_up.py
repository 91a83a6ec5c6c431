"""Inputs for a graph, from their declared shapes and the meaning of their names."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.declared import Declared
from numstab_core.base.errors import NumstabError

Arrays = dict[str, Any]

MOST_VALUES = 1 << 26  # in one input
_TOKENS, _FRAMES, _PIXELS, _SAMPLE_RATE = 32, 64, 224, 16_000
_MOST_SETTINGS = 4  # a float input this small, beside others, is a speed or a scale
_BATCH = re.compile("batch|^[nb]$|^bs$", re.IGNORECASE)
_LENGTH = re.compile("length|_lens?$")
# These follow from the tokens, so nothing is invented in them.
_IMPLIED = re.compile("attention_mask|token_type_ids|position_ids|^past|use_cache|cache_position|pixel_mask")


def is_batch_axis(axis: int | str) -> bool:
    return axis == 1 or _BATCH.search(str(axis)) is not None


def is_implied(name: str) -> bool:
    return _IMPLIED.search(name) is not None


def free_axes(declared: Sequence[Declared]) -> dict[str, int]:
    """Each with the size that it gets unless the user gives one."""
    found: dict[str, int] = {}
    for each in sorted(declared, key=lambda each: is_implied(each.name)):
        for place, axis in enumerate(each.shape or ()):
            if isinstance(axis, str):
                found.setdefault(axis, _usual_size(each, place, axis))
    return found


def _usual_size(of: Declared, place: int, axis: str) -> int:
    rank, is_float = len(of.shape or ()), of.dtype is not None and of.dtype.kind == "f"
    if is_batch_axis(axis) or (not place and (rank > 1 or _LENGTH.search(of.name)) and not re.search("seq|time", axis)):
        return 1
    if of.name.startswith("past"):
        return 0
    if rank == 4:
        channels = 3 if of.shape and of.shape[3] in (1, 3) else 1
        return 3 if place == channels else _PIXELS
    if is_float and re.search("input_values|audio|wav|sample", f"{of.name} {axis}"):
        return _SAMPLE_RATE
    return _FRAMES if is_float else _TOKENS


def completed(declared: Sequence[Declared], given: Arrays, axes: Mapping[str, int], seed: int) -> Arrays:
    """`given`, with every input that it lacks."""
    sizes, arrays, random = free_axes(declared) | dict(axes), dict(given), np.random.default_rng(seed)
    for each in (each for each in declared if each.name in given and each.shape):
        pairs = zip(each.shape or (), np.shape(given[each.name]) if each.dtype else (), strict=False)
        sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
    for each in sorted(declared, key=lambda each: is_implied(each.name) or bool(_LENGTH.search(each.name))):
        if each.name in arrays:
            continue
        if each.dtype is None or each.shape is None or each.dtype.kind not in "biuf":
            what = "has no declared shape" if each.dtype and each.shape is None else "is not a tensor of numbers"
            raise NumstabError(f"The input {each.name} {what}, so it cannot be made up. Give the inputs as data.")
        shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in each.shape)
        if math.prod(shape) > MOST_VALUES:
            raise NumstabError(f"{each.name} would have {math.prod(shape):,} values. The limit is {MOST_VALUES:,}.")
        arrays[each.name] = np.asarray(_values(each, shape, arrays, len(declared) == 1, random), each.dtype)
    return {each.name: arrays[each.name] for each in declared}


def _values(
    of: Declared, shape: tuple[int, ...], others: Arrays, is_alone: bool, random: np.random.Generator
) -> NDArray[Any]:
    assert of.dtype is not None
    name = of.name
    if "input_ids" in others and is_implied(name) and len(shape) == 2 and isinstance((of.shape or "")[-1], str):
        shape = others[
            "decoder_input_ids" if "decoder" in name and "decoder_input_ids" in others else "input_ids"
        ].shape
    if re.search("position_ids|cache_position", name):
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    if re.search("token_type|segment_ids|^past|use_cache|padding_mask", name):
        return np.zeros(shape)
    if "mask" in name or of.dtype.kind == "b":
        return np.ones(shape)
    if of.dtype.kind == "f":
        return np.ones(shape) if math.prod(shape) <= _MOST_SETTINGS and not is_alone else random.standard_normal(shape)
    if _LENGTH.search(name) and (first := next((x for x in others.values() if np.ndim(x) > 1), None)) is not None:
        return np.full(shape, first.shape[1])
    if re.fullmatch("sr|sampl(e|ing)_rate", name):
        return np.full(shape, _SAMPLE_RATE)
    rows = of.rows or (256 if of.dtype == np.uint8 else None)
    return (
        random.integers(0, rows, shape)
        if rows
        else np.ones(shape)
        if math.prod(shape) == 1
        else random.integers(0, 10, shape)
    )
