"""A graph's inputs: the user's arrays, what the tokenizer or preprocessor beside it makes, or made-up ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numstab_core.backends.onnx.declared import DeclaredInput
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.engine import name_guesses
from numstab_core.models.inputs.array_inputs import arrays_of, without_zeros
from numstab_core.models.inputs.data_files import DataExamples, Medium, read_data
from numstab_core.models.inputs.graphs import made_up
from numstab_core.models.inputs.graphs.made_up import Arrays
from numstab_core.models.inputs.pretrained_inputs import prepared_inputs
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs, check_example_count
from numstab_core.models.inputs.sounds import SOUND_INPUTS
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import format_of

_PADDING = 3  # tokens, on every other text. Without any padding, no mask would be tried.
_LONGEST_PADDED = 100  # tokens. Padding a longer text might pass the model's limit.
_MOST_LISTED = 6  # inputs in a message


def graph_inputs(
    declared: Sequence[DeclaredInput], processors: Processors, style: TextStyle, options: InputOptions
) -> PreparedInputs:
    """The batches to run a graph on, each with all its inputs by name. Those that nothing supplies are made up.

    Raises NumstabError for an input that does not fit the graph.
    """
    inputs = _given(declared, processors, style, options)
    axes = dict(options.axes)
    if options.input_size and not inputs.batches[0]:  # all its inputs are made up
        long_axes = [axis for axis, usual_size in made_up.free_axes(declared).items() if usual_size > 1]
        if not long_axes:
            raise NumstabError(f"{processors.label} takes inputs of one size only, so it has no use for input_size.")
        axes = dict.fromkeys(long_axes, options.input_size) | axes
    unknown_axes = axes.keys() - made_up.free_axes(declared).keys()
    if unknown_axes:
        raise NumstabError(f"{processors.label} has no free axis called {min(unknown_axes)}.")
    labels = inputs.labels or [f"batch {number:,}" for number in range(1, len(inputs.batches) + 1)]
    given = [_checked(declared, batch, label) for batch, label in zip(inputs.batches, labels, strict=True)]
    batches = [made_up.completed_inputs(declared, batch, axes, seed) for seed, batch in enumerate(given)]
    for batch, label in zip(batches, labels, strict=True):
        _check_not_empty(batch, label)

    tensors = [{name: _as_tensors(value) for name, value in batch.items()} for batch in batches]
    invented = [spec.name for spec in declared if any(spec.name not in batch for batch in given)]
    if given[0]:
        invented = [name for name in invented if not name_guesses.is_implied_input(name)]
    else:
        for batch in tensors[1::2]:
            _mask_last_tokens(batch)
    note = inputs.note
    if invented:
        shapes = [f"{name} {list(batches[0][name].shape)}" for name in invented[:_MOST_LISTED]]
        note += f" These inputs were made up, and may hide what real ones would show: {listed(shapes)}."
    return PreparedInputs(tensors, labels, note.strip(), is_made_up=bool(invented))


def built_in_inputs(declared: Sequence[DeclaredInput], processors: Processors, style: TextStyle) -> list[Any]:
    """The built-in texts, pictures or sounds as the graph takes them. There are none if any input is made up."""
    if _medium(declared, processors) is Medium.ARRAYS:
        return []
    try:
        inputs = graph_inputs(declared, processors, style, InputOptions(apart=True, with_long_text=False))
    except Exception:  # the processors may be of no use, which is why the user gave arrays
        return []
    return [] if inputs.is_made_up else inputs.batches


def adapted_batch(declared: Sequence[DeclaredInput], args: tuple[Any, ...], kwargs: Arrays, label: str) -> Arrays:
    """Turns another model's batch into this graph's: by name if any name is shared, and else in their order.

    Raises NumstabError if the graph needs an input that the batch does not have.
    """
    if "labels" in kwargs and "input_ids" in kwargs:
        kwargs = _with_decoder(kwargs, Processors())
    by_name = {spec.name: kwargs[spec.name] for spec in declared if spec.name in kwargs}
    unnamed = [spec for spec in declared if spec.name not in by_name]
    in_order = args if by_name else (*args, *kwargs.values())
    arrays = tuple(value for value in in_order if hasattr(value, "shape"))
    given = _checked(declared, by_name | _named(unnamed, arrays), "the reference's input")
    lacking = [spec.name for spec in unnamed if spec.name not in given and not name_guesses.is_implied_input(spec.name)]
    if lacking:
        raise NumstabError(f"{label} takes {listed(lacking)}, which the reference does not.")
    return made_up.completed_inputs(declared, given, axes={}, seed=0)


def _given(
    declared: Sequence[DeclaredInput], processors: Processors, style: TextStyle, options: InputOptions
) -> PreparedInputs:
    """The inputs that come from the user or from the graph's processors. A batch may lack some, or all."""
    if options.is_ready_made:
        batches = options.text if isinstance(options.text, list) else [options.text]
        return PreparedInputs([_named(declared, batch) for batch in batches], labels=[])
    options.check_data_is_alone()
    medium = _medium(declared, processors)
    data = None if options.data is None else read_data(options.data, medium, processors.label)
    if data and data.medium is Medium.ARRAYS:
        return _stored(declared, data)
    if medium is Medium.ARRAYS:
        if options.texts or options.target or options.image:
            raise NumstabError(
                f"No tokenizer or preprocessor beside {processors.label} makes its inputs, {_listed(declared)}. "
                "Add that, or give arrays as data."
            )
        count = options.made_up_batches if declared else 1
        return PreparedInputs([{}] * count, [f"made-up input {number + 1}" for number in range(count)])

    inputs = prepared_inputs(medium, processors, style, options, data)
    if medium is Medium.TEXT:
        texts = [_only_declared(declared, _with_decoder(batch, processors)) for batch in inputs.batches]
        padded = [_padded(declared, batch, wants_padding=number % 2 == 1) for number, batch in enumerate(texts)]
        return replace(inputs, batches=padded)
    # The picture or the sound goes to the graph's first input, unless one has the processor's name for it.
    main = next(name for name in inputs.batches[0] if not name_guesses.is_mask_input(name))
    renames = {} if any(spec.name == main for spec in declared) else {main: declared[0].name}
    renamed = [{renames.get(name, name): value for name, value in batch.items()} for batch in inputs.batches]
    return replace(inputs, batches=[_only_declared(declared, batch) for batch in renamed])


def _only_declared(declared: Sequence[DeclaredInput], batch: Arrays) -> Arrays:
    names = {spec.name for spec in declared}
    return {name: value for name, value in batch.items() if name in names}


def _medium(declared: Sequence[DeclaredInput], processors: Processors) -> Medium:
    """What the processors beside the graph can make its inputs from. Arrays, if they cannot make them."""
    names = {spec.name for spec in declared}
    if "input_ids" in names:
        return Medium.TEXT if processors.folder and has_tokenizer(processors.folder) else Medium.ARRAYS
    settings = processors.settings("preprocessor_config.json")
    if settings is None or not declared:
        return Medium.ARRAYS
    if "sampling_rate" in settings:
        return Medium.SOUND if names.intersection(SOUND_INPUTS) else Medium.ARRAYS
    return Medium.PICTURES if "pixel_values" in names or len(declared[0].shape or ()) == 4 else Medium.ARRAYS


def _with_decoder(batch: Arrays, processors: Processors) -> Arrays:
    """The batch with a decoder's input, if it has none: the start token, then the target or else the source."""
    start = getattr(processors.config, "decoder_start_token_id", None) or 0
    target = batch["labels" if "labels" in batch else "input_ids"].clamp(min=0)
    return {"decoder_input_ids": torch.nn.functional.pad(target[:, :-1], (1, 0), value=start)} | batch


def _has_tokens(batch: Arrays) -> bool:
    return "input_ids" in batch and batch["input_ids"].dim() == 2


def _padded(declared: Sequence[DeclaredInput], batch: Arrays, wants_padding: bool) -> Arrays:
    """A batch of text at the length that the graph fixes. Without one, it is padded a little if that is wanted."""
    if not _has_tokens(batch):
        return batch
    shape = next((spec.shape for spec in declared if spec.name == "input_ids"), None)
    length = batch["input_ids"].shape[1]
    if shape and isinstance(shape[-1], int):
        length = shape[-1]
    elif wants_padding and "attention_mask" in batch and length < _LONGEST_PADDED:
        length += _PADDING
    return {name: torch.nn.functional.pad(value, (0, length - value.shape[1])) for name, value in batch.items()}


def _mask_last_tokens(batch: Arrays) -> None:
    """Turns the end of a made-up text into padding, in place."""
    if _has_tokens(batch) and "attention_mask" in batch and batch["input_ids"].shape[1] > _PADDING:
        batch["attention_mask"][..., -_PADDING:] = 0


def _stored(declared: Sequence[DeclaredInput], data: DataExamples) -> PreparedInputs:
    """The inputs in the user's files of arrays."""
    examples: list[tuple[str, Arrays]] = []
    for file in data.files:
        examples += _examples(declared, _named(declared, arrays_of(file)), file.name)
    return without_zeros(examples, data.note)


def _examples(declared: Sequence[DeclaredInput], arrays: Arrays, label: str) -> Iterator[tuple[str, Arrays]]:
    """The examples in one file, with their labels. It is split along its first axis, if that counts examples."""
    shapes = {spec.name: spec.shape for spec in declared}
    counts = {_example_count(values, shapes.get(name)) for name, values in arrays.items()}
    count = counts.pop() if len(counts) == 1 else 1
    if count <= 1:
        yield label, arrays
        return
    check_example_count(count, label)
    for index in range(count):
        yield f"{label}[{index}]", {name: values[index : index + 1] for name, values in arrays.items()}


def _example_count(values: torch.Tensor, shape: tuple[int | str, ...] | None) -> int:
    if shape and values.dim() == len(shape) and name_guesses.is_batch_axis(shape[0]):
        return len(values)
    return 1


def _named(declared: Sequence[DeclaredInput], batch: Any) -> Arrays:
    """A batch by the inputs' names. A tuple has them in order, and a lone array with no such name is the first."""
    names = [spec.name for spec in declared]
    if isinstance(batch, Mapping):
        if len(batch) != 1 or next(iter(batch)) in names:
            return dict(batch)
        values = list(batch.values())
    else:
        values = list(batch) if isinstance(batch, tuple) else [batch]
    if len(values) > len(names):
        raise NumstabError(f"A batch has {counted(len(values), 'input')}, but the graph takes {_listed(declared)}.")
    return dict(zip(names, values, strict=False))


def _checked(declared: Sequence[DeclaredInput], batch: Arrays, label: str) -> Arrays:
    """The batch with each input in its declared type. Raises NumstabError for one that the graph cannot take."""
    specs = {spec.name: spec for spec in declared}
    checked = {}
    for name, value in batch.items():
        if name not in specs:
            raise NumstabError(f"{label} has {name}, but the graph takes {_listed(declared)}.")
        checked[name] = _fitted(specs[name], value, label) if specs[name].dtype else value
    return checked


def _check_not_empty(batch: Arrays, label: str) -> None:
    """Raises NumstabError if all the main inputs are empty. One of several may be, as a cache is at first."""
    main = {
        name: values
        for name, values in batch.items()
        if isinstance(values, np.ndarray) and not name_guesses.is_implied_input(name)
    }
    if main and not any(values.size for values in main.values()):
        name = next(iter(main))
        raise NumstabError(f"In {label}, {name} is empty: its shape is {list(main[name].shape)}. Give it some values.")


def _fitted(wanted: DeclaredInput, value: Any, label: str) -> Any:
    """One input as an array of its declared type, with a batch axis added if it lacks that."""
    assert wanted.dtype is not None
    values = as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    is_numeric = format_of(values.dtype) is not None or values.dtype.kind in "iu"
    shape = wanted.shape
    if shape and values.ndim == len(shape) - 1 and name_guesses.is_batch_axis(shape[0]):
        values = values[None]
    fits = shape is None or (
        values.ndim == len(shape)
        and all(isinstance(axis, str) or axis == size for axis, size in zip(shape, values.shape, strict=True))
    )
    if not fits:
        raise NumstabError(f"In {label}, {wanted.name} has shape {list(values.shape)}, but the graph takes {wanted}.")
    try:
        with np.errstate(all="ignore"):
            converted = values.astype(wanted.dtype)
        if wanted.dtype.kind in "biu" and is_numeric and (converted != values).any():
            raise ValueError
    except (ValueError, TypeError) as error:
        raise NumstabError(
            f"In {label}, {wanted.name} has values that its type, {wanted.dtype}, cannot hold."
        ) from error
    return converted


def _listed(declared: Sequence[DeclaredInput]) -> str:
    names = [str(spec) for spec in declared[:_MOST_LISTED]]
    if len(declared) > _MOST_LISTED:
        names.append("more")
    return listed(names or ["no input"])


def _as_tensors(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value
