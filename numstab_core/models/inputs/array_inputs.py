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
from numstab_core.models.inputs.data_files import Data
from numstab_core.models.inputs.prompt import PreparedInputs, blank_note, check_count
from numstab_core.numerics.masks import names_a_mask


def array_inputs(model: nn.Module, data: Data) -> PreparedInputs:
    """A file is a batch, except for a Hugging Face model, whose first axis is known to count its examples."""
    examples: list[tuple[str, dict[str, Any]]] = []
    for file in (example.file for example in data.examples if example.file):
        arrays = _arguments(model, arrays_of(file), file)
        examples += _examples(arrays, file.name) if is_pretrained(model) else [(file.name, arrays)]
    inputs = without_zeros(examples, data.note)
    return replace(inputs, batches=[batch.get("", batch) for batch in inputs.batches])


def without_zeros(examples: Sequence[tuple[str, dict[str, Tensor]]], note: str) -> PreparedInputs:
    """The labelled examples as inputs, but for those whose arrays hold nothing but zeros."""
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
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        found = np.load(file, allow_pickle=False)
        named = {"": found} if isinstance(found, np.ndarray) else found
        return {name: torch.tensor(array.astype(_usable(array.dtype))) for name, array in named.items()}
    except Exception as error:
        raise NumstabError(f"{file.name} cannot be read as arrays of numbers: {one_line(error)}") from error


def _usable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Tokens are often stored as uint16, which torch's ops do not take."""
    return np.dtype(np.int64) if dtype.kind in "iu" and dtype.itemsize > 1 else dtype.newbyteorder("=")


def _arguments(model: nn.Module, arrays: dict[str, Tensor], file: Path) -> dict[str, Tensor]:
    """A lone array that is named after no argument is the first, which here has the empty name."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if len(arrays) == 1 and not arrays.keys() <= set(names):
        return {getattr(model, "main_input_name", ""): next(iter(arrays.values()))}
    if not arrays or (names and not arrays.keys() <= set(names)):
        held = listed(list(arrays)[:6] or ["no array"])
        raise NumstabError(f"{file.name} holds {held}, but the model's arguments are {listed(names or ['unnamed'])}.")
    return arrays


def _examples(arrays: dict[str, Tensor], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if "pixel_values" in arrays and arrays["pixel_values"].dim() == 3:  # one picture's channels are no examples
        arrays = {key: array[None] for key, array in arrays.items()}
    if "input_ids" in arrays:
        arrays = {key: array if array.is_floating_point() else torch.atleast_2d(array) for key, array in arrays.items()}
    counts: Sequence[int] = sorted({len(array) if array.dim() > 1 else 1 for array in arrays.values()})
    if len(counts) > 1 or counts[0] <= 1:
        yield name, arrays
        return
    check_count(counts[0], name)
    for index in range(counts[0]):
        yield f"{name}[{index}]", {key: array[index : index + 1] for key, array in arrays.items()}
