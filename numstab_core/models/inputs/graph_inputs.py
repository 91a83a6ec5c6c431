"""A graph's inputs: the user's arrays, what the tokenizer or preprocessor beside it makes, or made-up ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numstab_core.backends.onnx.declared import Declared
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.models.inputs import made_up
from numstab_core.models.inputs.array_inputs import arrays_of, without_zeros
from numstab_core.models.inputs.data_files import Data, Medium, read_data
from numstab_core.models.inputs.made_up import Arrays
from numstab_core.models.inputs.pretrained_inputs import prepared_inputs
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs, check_count
from numstab_core.models.inputs.sounds import SOUND_INPUTS
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import format_of

_MADE_UP_BATCHES = 4
_PADDING = 3  # tokens


def graph_inputs(
    declared: Sequence[Declared], companions: Processors, style: TextStyle, prompt: InputOptions
) -> PreparedInputs:
    """Each batch has all the graph's inputs, by name. Raises NumstabError for one that does not fit."""
    inputs, axes = _given(declared, companions, style, prompt), dict(prompt.axes)
    if unknown := axes.keys() - made_up.free_axes(declared).keys():
        raise NumstabError(f"{companions.label} has no free axis called {min(unknown)}.")
    labels = inputs.labels or [f"batch {number:,}" for number in range(1, len(inputs.batches) + 1)]
    given = [_checked(declared, batch, label) for batch, label in zip(inputs.batches, labels, strict=True)]
    batches = [made_up.completed(declared, batch, axes, seed) for seed, batch in enumerate(given)]
    for batch, label in zip(batches, labels, strict=True):
        _check_not_empty(batch, label)
    lacking = [each.name for each in declared if any(each.name not in batch for batch in given)]
    invented = [name for name in lacking if not (given[0] and made_up.is_implied(name))]
    shapes = [f"{name} {list(batches[0][name].shape)}" for name in invented[:6]]
    note = f"These inputs were made up, and may hide what real ones would show: {listed(shapes)}." if invented else ""
    tensors = [{name: _as_tensors(value) for name, value in batch.items()} for batch in batches]
    if not given[0]:
        tensors = [_padded(declared, batch, number, extend=False) for number, batch in enumerate(tensors)]
    return PreparedInputs(tensors, labels, f"{inputs.note} {note}".strip(), is_made_up=bool(invented))


def adapted(declared: Sequence[Declared], args: tuple[Any, ...], kwargs: Arrays, label: str) -> Arrays:
    """Another model's batch as this graph's: by name if any name is shared, and else in their order."""
    kwargs = _with_decoder(kwargs, Processors()) if "labels" in kwargs and "input_ids" in kwargs else kwargs
    shared = {each.name: kwargs[each.name] for each in declared if each.name in kwargs}
    others = [each for each in declared if each.name not in shared]
    arrays = tuple(each for each in (args if shared else (*args, *kwargs.values())) if hasattr(each, "shape"))
    given = _checked(declared, shared | _named(others, arrays), "the reference's input")
    if lacking := [each.name for each in others if each.name not in given and not made_up.is_implied(each.name)]:
        raise NumstabError(f"{label} takes {listed(lacking)}, which the reference does not.")
    return made_up.completed(declared, given, {}, 0)


def _given(
    declared: Sequence[Declared], companions: Processors, style: TextStyle, prompt: InputOptions
) -> PreparedInputs:
    if prompt.is_ready_made:
        batches = prompt.text if isinstance(prompt.text, list) else [prompt.text]
        return PreparedInputs([_named(declared, batch) for batch in batches], [])
    medium = _medium(declared, companions)
    data = None if prompt.data is None else read_data(prompt.data, medium, companions.label)
    if data and data.medium is Medium.ARRAYS:
        return _stored(declared, data)
    if medium is Medium.ARRAYS:
        if prompt.texts or prompt.target or prompt.image:
            raise NumstabError(
                f"No tokenizer or preprocessor beside {companions.label} makes its inputs, {_listed(declared)}. "
                "Add that, or give arrays as data."
            )
        count = _MADE_UP_BATCHES if declared else 1
        return PreparedInputs([{}] * count, [f"made-up input {number + 1}" for number in range(count)])
    inputs = prepared_inputs(medium, companions, style, prompt, data)
    names = {each.name for each in declared}
    if medium is Medium.TEXT:
        own = (
            {name: x for name, x in _with_decoder(batch, companions).items() if name in names}
            for batch in inputs.batches
        )
        return replace(inputs, batches=[_padded(declared, batch, number) for number, batch in enumerate(own)])
    main = next(name for name in inputs.batches[0] if "mask" not in name)
    renamed = (
        {declared[0].name if name == main and main not in names else name: x for name, x in batch.items()}
        for batch in inputs.batches
    )
    return replace(inputs, batches=[{name: x for name, x in batch.items() if name in names} for batch in renamed])


def _medium(declared: Sequence[Declared], companions: Processors) -> Medium:
    names = {each.name for each in declared}
    if "input_ids" in names:
        return Medium.TEXT if companions.folder and has_tokenizer(companions.folder) else Medium.ARRAYS
    if (settings := companions.settings("preprocessor_config.json")) is None or not declared:
        return Medium.ARRAYS
    if "sampling_rate" in settings:
        return Medium.SOUND if names.intersection(SOUND_INPUTS) else Medium.ARRAYS
    return Medium.PICTURES if "pixel_values" in names or len(declared[0].shape or ()) == 4 else Medium.ARRAYS


def _with_decoder(batch: Arrays, companions: Processors) -> Arrays:
    """A decoder reads its target, or else the source, after the token that starts it."""
    start = getattr(companions.config, "decoder_start_token_id", None) or 0
    target = batch["labels" if "labels" in batch else "input_ids"].clamp(min=0)
    return {"decoder_input_ids": torch.nn.functional.pad(target[:, :-1], (1, 0), value=start)} | batch


def _padded(declared: Sequence[Declared], batch: Arrays, number: int, extend: bool = True) -> Arrays:
    """To a length that the graph fixes. Else every other text gets some padding, without which no mask is tried."""
    shape = next((each.shape for each in declared if each.name == "input_ids"), None)
    if "input_ids" not in batch or batch["input_ids"].dim() != 2:
        return batch
    length, has_mask = batch["input_ids"].shape[1], "attention_mask" in batch
    if not extend:
        if has_mask and number % 2 and length > _PADDING:
            batch["attention_mask"][..., -_PADDING:] = 0
        return batch
    is_short = has_mask and number % 2 and length < 100  # so that the padding cannot pass the model's limit
    wanted = shape[-1] if shape and isinstance(shape[-1], int) else length + _PADDING * bool(is_short)
    return {name: torch.nn.functional.pad(value, (0, wanted - value.shape[1])) for name, value in batch.items()}


def _stored(declared: Sequence[Declared], data: Data) -> PreparedInputs:
    files = (example.file for example in data.examples if example.file)
    found = [pair for file in files for pair in _examples(declared, _named(declared, arrays_of(file)), file.name)]
    return without_zeros(found, data.note)


def _examples(declared: Sequence[Declared], arrays: Arrays, label: str) -> Iterator[tuple[str, Arrays]]:
    """A file is split along its first axis, if the graph says that this counts examples."""
    shapes = {each.name: each.shape for each in declared}
    counts = {
        len(x) if x.dim() == len(own := shapes.get(name) or ()) > 0 and made_up.is_batch_axis(own[0]) else 1
        for name, x in arrays.items()
    }
    if len(counts) != 1 or (count := counts.pop()) <= 1:
        yield label, arrays
        return
    check_count(count, label)
    for index in range(count):
        yield f"{label}[{index}]", {name: values[index : index + 1] for name, values in arrays.items()}


def _named(declared: Sequence[Declared], batch: Any) -> Arrays:
    """A tuple is the inputs in their order, and a lone array that is named after none of them is the first."""
    names = [each.name for each in declared]
    if isinstance(batch, Mapping) and (len(batch) != 1 or next(iter(batch)) in names):
        return dict(batch)
    values = list(batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch])
    if len(values) > len(names):
        raise NumstabError(f"A batch has {counted(len(values), 'input')}, but the graph takes {_listed(declared)}.")
    return dict(zip(names, values, strict=False))


def _checked(declared: Sequence[Declared], batch: Arrays, label: str) -> Arrays:
    by_name, found = {each.name: each for each in declared}, dict[str, Any]()
    for name, value in batch.items():
        if name not in by_name:
            raise NumstabError(f"{label} has {name}, but the graph takes {_listed(declared)}.")
        found[name] = _fitted(by_name[name], value, label) if by_name[name].dtype else value
    return found


def _check_not_empty(batch: Arrays, label: str) -> None:
    """One input may be, as a cache is at first."""
    main = {name: x for name, x in batch.items() if isinstance(x, np.ndarray) and not made_up.is_implied(name)}
    if main and not any(x.size for x in main.values()):
        name = next(iter(main))
        raise NumstabError(f"In {label}, {name} is empty: its shape is {list(main[name].shape)}. Give it some values.")


def _fitted(wanted: Declared, value: Any, label: str) -> Any:
    assert wanted.dtype is not None
    values = as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    is_float, shape = format_of(values.dtype) is not None, wanted.shape
    if shape and values.ndim == len(shape) - 1 and made_up.is_batch_axis(shape[0]):
        values = values[None]
    fits = shape is None or (
        values.ndim == len(shape)
        and all(isinstance(a, str) or a == b for a, b in zip(shape, values.shape, strict=True))
    )
    if not fits:
        raise NumstabError(f"In {label}, {wanted.name} has shape {list(values.shape)}, but the graph takes {wanted}.")
    try:
        with np.errstate(all="ignore"):
            converted = values.astype(wanted.dtype)
        if wanted.dtype.kind in "biu" and (is_float or values.dtype.kind in "iu") and (converted != values).any():
            raise ValueError
    except (ValueError, TypeError) as error:
        raise NumstabError(
            f"In {label}, {wanted.name} has values that its type, {wanted.dtype}, cannot hold."
        ) from error
    return converted


def _listed(declared: Sequence[Declared]) -> str:
    return listed([*map(str, declared[:6]), *["more"] * (len(declared) > 6)] or ["no input"])


def _as_tensors(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value
