"""Picks the way in which a Hugging Face model's inputs are made."""

import inspect
from dataclasses import replace
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.array_inputs import array_inputs
from numstab_core.models.inputs.data_files import DataExamples, Medium, read_data
from numstab_core.models.inputs.pictures import lone_tensor_file, picture_inputs
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.sounds import SOUND_INPUTS, sound_inputs
from numstab_core.models.inputs.text_inputs import TextStyle, text_inputs

_MEDIA = {"input_ids": Medium.TEXT, "pixel_values": Medium.PICTURES} | dict.fromkeys(SOUND_INPUTS, Medium.SOUND)


def inputs_for(model: Any, processors: Processors, style: TextStyle, prompt: InputOptions) -> PreparedInputs:
    """Make the inputs of a Hugging Face model, which need not have its weights.

    Raises NumstabError if the prompt is not of the kind that the model takes.
    """
    if prompt.is_ready_made:
        return PreparedInputs(prompt.text if isinstance(prompt.text, list) else [prompt.text], labels=[])
    medium = _medium_of(model)
    if medium is Medium.PICTURES:
        tensor_file = lone_tensor_file(prompt.data)
        if tensor_file:
            prompt = replace(prompt, image=tensor_file, data=None)
    data = None if prompt.data is None else read_data(prompt.data, medium, processors.label)
    if data and data.medium is Medium.ARRAYS:
        return array_inputs(model, data)
    if medium is Medium.ARRAYS:
        raise NumstabError(
            f"numstab cannot make the inputs of a {type(model).__name__}. Save what its processor gives as an .npz "
            "file, and give that as data."
        )
    return prepared_inputs(medium, processors, style, prompt, data)


def _medium_of(model: Any) -> Medium:
    """What the model takes. It is arrays for a model whose inputs numstab cannot make."""
    arguments = inspect.signature(model.forward).parameters
    pairs_text_with_pictures = {"input_ids", "pixel_values", "return_loss"} <= arguments.keys()  # as CLIP does
    if pairs_text_with_pictures or type(model).__name__.endswith("ForMultipleChoice"):
        return Medium.ARRAYS
    return _MEDIA.get(model.main_input_name, Medium.ARRAYS)


def prepared_inputs(
    medium: Medium, processors: Processors, style: TextStyle, prompt: InputOptions, data: DataExamples | None
) -> PreparedInputs:
    """Make batches of text, pictures or sound with the model's own tokenizer or preprocessor."""
    if medium is Medium.TEXT:
        return text_inputs(processors, style, prompt, data)
    if medium is Medium.PICTURES:
        return picture_inputs(processors, prompt, data)
    return sound_inputs(processors, prompt, data)
