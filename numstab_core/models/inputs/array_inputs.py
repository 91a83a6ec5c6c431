"""Inputs that are already arrays, which suit any model."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import listed
from numstab_core.models.inputs.data_files import DataExamples
from numstab_core.models.inputs.prompt import PreparedInputs, blank_note, check_example_count
from numstab_core.numerics.masks import names_a_mask

_UNNAMED = ""  # stands for the name of a lone array, which is passed as the first argument
_MOST_ARRAYS_NAMED = 6  # in a message


def array_inputs(model: nn.Module, data: DataExamples) -> PreparedInputs:
    """Read files of arrays as the model's inputs.

    A file is one batch. For a Hugging Face model, whose first axis is known to count examples, it is split into those.
    """
    examples: list[tuple[str, dict[str, Any]]] = []
    for file in data.files:
        arrays = _as_arguments(model, arrays_of(file), file)
        if is_pretrained(model):
            examples += _split_into_examples(arrays, file.name)
        else:
            examples.append((file.name, arrays))
    inputs = without_zeros(examples, data.note)
    return replace(inputs, batches=[batch.get(_UNNAMED, batch) for batch in inputs.batches])


def without_zeros(examples: Sequence[tuple[str, dict[str, Tensor]]], note: str) -> PreparedInputs:
    """Make inputs of the labelled examples, leaving out those whose arrays hold nothing but zeros."""
    batches, labels, blank = [], [], []
    for label, arrays in examples:
        values = [array for name, array in arrays.items() if not names_a_mask(name)]
        if values and all(array.numel() and not array.any() for array in values):
            blank.append(label)
        else:
            batches.append(arrays)
            labels.append(label)
    return PreparedInputs(batches, labels, note + blank_note(blank, len(batches), "all zeros"))


def arrays_of(file: Path) -> dict[str, Tensor]:
    """Read a .safetensors, .npz or .npy file as tensors by name. Raises NumstabError if that fails."""
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        content = np.load(file, allow_pickle=False)
        arrays = {_UNNAMED: content} if isinstance(content, np.ndarray) else content
        return {name: torch.tensor(array.astype(_dtype_for_torch(array.dtype))) for name, array in arrays.items()}
    except Exception as error:  # a damaged file makes numpy, zipfile and zlib raise errors of many kinds
        raise NumstabError(f"{file.name} cannot be read as arrays of numbers: {one_line(error)}") from error


def _dtype_for_torch(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to convert an array to. Tokens are often stored as uint16, which torch's ops do not take."""
    return np.dtype(np.int64) if dtype.kind in "iu" and dtype.itemsize > 1 else dtype.newbyteorder("=")


def _as_arguments(model: nn.Module, arrays: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
    """Check that the arrays are named after the model's arguments. A lone array that is not becomes the first."""
    argument_names = [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    names_fit = arrays.keys() <= set(argument_names)
    if len(arrays) == 1 and not names_fit:
        return {getattr(model, "main_input_name", _UNNAMED): next(iter(arrays.values()))}
    if not arrays or (argument_names and not names_fit):
        held = listed(list(arrays)[:_MOST_ARRAYS_NAMED] or ["no array"])
        wanted = listed(argument_names or ["unnamed"])
        raise NumstabError(f"{file.name} holds {held}, but the model's arguments are {wanted}.")
    return arrays


def _split_into_examples(arrays: dict[str, Tensor], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each example with its label. Arrays whose first axes disagree stay together as one batch."""
    if "pixel_values" in arrays and arrays["pixel_values"].dim() == 3:  # one picture's channels are no examples
        arrays = {key: array[None] for key, array in arrays.items()}
    if "input_ids" in arrays:
        arrays = {key: array if array.is_floating_point() else torch.atleast_2d(array) for key, array in arrays.items()}
    counts: Sequence[int] = sorted({len(array) if array.dim() > 1 else 1 for array in arrays.values()})
    if len(counts) > 1 or counts[0] <= 1:
        yield name, arrays
        return
    check_example_count(counts[0], name)
    for index in range(counts[0]):
        yield f"{name}[{index}]", {key: array[index : index + 1] for key, array in arrays.items()}
