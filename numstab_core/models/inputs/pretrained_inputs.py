"""Picks the way in which a Hugging Face model's inputs are made."""

import inspect
from dataclasses import replace
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.array_inputs import array_inputs
from numstab_core.models.inputs.data_files import Data, Medium, read_data
from numstab_core.models.inputs.pictures import lone_tensor_file, picture_inputs
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.sounds import SOUND_INPUTS, sound_inputs
from numstab_core.models.inputs.text_inputs import TextStyle, text_inputs

_MEDIA = {"input_ids": Medium.TEXT, "pixel_values": Medium.PICTURES} | dict.fromkeys(SOUND_INPUTS, Medium.SOUND)


def inputs_for(model: Any, processors: Processors, style: TextStyle, prompt: InputOptions) -> PreparedInputs:
    """The model need not have its weights. Raises NumstabError if the prompt is not of the kind that it takes."""
    if prompt.is_ready_made:
        return PreparedInputs(prompt.text if isinstance(prompt.text, list) else [prompt.text], [])
    medium = _MEDIA.get(model.main_input_name, Medium.ARRAYS)
    arguments = inspect.signature(model.forward).parameters
    takes_both = {"input_ids", "pixel_values"} <= arguments.keys() and "return_loss" in arguments  # as CLIP does
    if takes_both or type(model).__name__.endswith("ForMultipleChoice"):
        medium = Medium.ARRAYS
    if medium is Medium.PICTURES and (file := lone_tensor_file(prompt.data)):
        prompt = replace(prompt, image=file, data=None)
    data = None if prompt.data is None else read_data(prompt.data, medium, processors.label)
    if data and data.medium is Medium.ARRAYS:
        return array_inputs(model, data)
    if medium is Medium.ARRAYS:
        raise NumstabError(
            f"numstab cannot make the inputs of a {type(model).__name__}. Save what its processor gives as an .npz "
            "file, and give that as data."
        )
    return prepared_inputs(medium, processors, style, prompt, data)


def prepared_inputs(
    medium: Medium, processors: Processors, style: TextStyle, prompt: InputOptions, data: Data | None
) -> PreparedInputs:
    """By the model's own tokenizer or preprocessor."""
    if medium is Medium.TEXT:
        return text_inputs(processors, style, prompt, data)
    return (picture_inputs if medium is Medium.PICTURES else sound_inputs)(processors, prompt, data)
