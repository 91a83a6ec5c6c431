"""Inputs for a graph, from their declared shapes and the meaning of their names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.declared import DeclaredInput
from numstab_core.base.errors import NumstabError
from numstab_core.engine import name_guesses

Arrays = dict[str, Any]

MOST_VALUES = 1 << 26  # in one input
# The sizes of free axes.
_TOKENS = 32
_FRAMES = 64
_PIXELS = 224
_COLOURS = 3
_SAMPLE_RATE = 16_000  # so a sound lasts one second

_MOST_SETTINGS = 4  # a float input this small, beside others, is a speed or a scale
_SMALL_INTEGERS = 10  # how many values an integer input takes, if nothing tells its range


def free_axes(declared: Sequence[DeclaredInput]) -> dict[str, int]:
    """The axes whose size the graph leaves open, by name, each with the size that it gets unless the user gives one."""
    sizes: dict[str, int] = {}
    for spec in sorted(declared, key=lambda spec: name_guesses.is_implied_input(spec.name)):
        for position, axis in enumerate(spec.shape or ()):
            if isinstance(axis, str):
                sizes.setdefault(axis, _usual_size(spec, position, axis))
    return sizes


def _usual_size(spec: DeclaredInput, position: int, axis: str) -> int:
    shape = spec.shape or ()
    may_count_examples = position == 0 and (len(shape) > 1 or name_guesses.is_length_input(spec.name))
    if name_guesses.is_batch_axis(axis) or (may_count_examples and not name_guesses.is_time_axis(axis)):
        return 1
    if name_guesses.is_cache_input(spec.name):
        return 0
    if len(shape) == 4:  # a picture
        channel_position = 3 if shape[3] in (1, _COLOURS) else 1
        return _COLOURS if position == channel_position else _PIXELS
    if spec.dtype is None or spec.dtype.kind != "f":
        return _TOKENS
    return _SAMPLE_RATE if name_guesses.is_sound_axis(spec.name, axis) else _FRAMES


def completed_inputs(declared: Sequence[DeclaredInput], given: Arrays, axes: Mapping[str, int], seed: int) -> Arrays:
    """All the graph's inputs: those that are `given`, and made-up ones for the rest.

    `axes` are the user's sizes for free axes. Raises NumstabError for an input that cannot be made up.
    """
    sizes = free_axes(declared) | dict(axes)
    for spec in declared:
        if spec.name in given and spec.shape and spec.dtype:
            given_sizes = zip(spec.shape, np.shape(given[spec.name]), strict=False)
            sizes |= {axis: size for axis, size in given_sizes if isinstance(axis, str)}
    arrays = dict(given)
    random = np.random.default_rng(seed)
    for spec in sorted(declared, key=_follows_from_others):
        if spec.name not in arrays:
            values = _values(spec, _shape(spec, sizes), arrays, is_alone=len(declared) == 1, random=random)
            arrays[spec.name] = np.asarray(values, spec.dtype)
    return {spec.name: arrays[spec.name] for spec in declared}


def _follows_from_others(spec: DeclaredInput) -> bool:
    return name_guesses.is_implied_input(spec.name) or name_guesses.is_length_input(spec.name)


def _shape(spec: DeclaredInput, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """The shape to make an input up in. Raises NumstabError if it cannot be made up, or would be too large."""
    if spec.dtype is None or spec.shape is None or spec.dtype.kind not in "biuf":
        what = "has no declared shape" if spec.dtype and spec.shape is None else "is not a tensor of numbers"
        raise NumstabError(f"The input {spec.name} {what}, so it cannot be made up. Give the inputs as data.")
    shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape)
    if math.prod(shape) > MOST_VALUES:
        raise NumstabError(f"{spec.name} would have {math.prod(shape):,} values. The limit is {MOST_VALUES:,}.")
    return shape


def _values(
    spec: DeclaredInput, shape: tuple[int, ...], others: Arrays, is_alone: bool, random: np.random.Generator
) -> NDArray[Any]:
    """Plausible values for an input, by its name and type. `others` are the inputs that exist so far."""
    assert spec.dtype is not None
    assert spec.shape is not None
    name = spec.name
    has_free_length = len(spec.shape) == 2 and isinstance(spec.shape[1], str)
    if "input_ids" in others and name_guesses.is_implied_input(name) and has_free_length:
        is_decoders = name_guesses.is_decoder_input(name) and "decoder_input_ids" in others
        shape = others["decoder_input_ids" if is_decoders else "input_ids"].shape
    if name_guesses.is_position_input(name):
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    if name_guesses.is_usually_zero_input(name):
        return np.zeros(shape)
    if name_guesses.is_mask_input(name) or spec.dtype.kind == "b":
        return np.ones(shape)
    if spec.dtype.kind == "f":
        is_setting = math.prod(shape) <= _MOST_SETTINGS and not is_alone
        return np.ones(shape) if is_setting else random.standard_normal(shape)
    return _integers(spec, shape, others, random)


def _integers(spec: DeclaredInput, shape: tuple[int, ...], others: Arrays, random: np.random.Generator) -> NDArray[Any]:
    if name_guesses.is_length_input(spec.name):
        sequence = next((array for array in others.values() if np.ndim(array) > 1), None)
        if sequence is not None:
            return np.full(shape, sequence.shape[1])
    if name_guesses.is_sample_rate_input(spec.name):
        return np.full(shape, _SAMPLE_RATE)
    if spec.rows:
        return random.integers(0, spec.rows, shape)
    if spec.dtype == np.uint8:
        return random.integers(0, 256, shape)
    return np.ones(shape) if math.prod(shape) == 1 else random.integers(0, _SMALL_INTEGERS, shape)
