"""Picks the way in which a Hugging Face model's inputs are made."""

import inspect
from dataclasses import replace
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.array_inputs import array_inputs
from numstab_core.models.inputs.data_files import DataExamples, Medium, read_data
from numstab_core.models.inputs.multimodal.chat_inputs import chat_inputs
from numstab_core.models.inputs.multimodal.matching_inputs import matching_inputs
from numstab_core.models.inputs.processors import Processors, picture_token_id
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.sounds import SOUND_INPUTS, sound_inputs
from numstab_core.models.inputs.text_inputs import TextStyle, text_inputs
from numstab_core.models.inputs.vision.pictures import lone_tensor_file, picture_inputs

_MEDIA = {"input_ids": Medium.TEXT, "pixel_values": Medium.PICTURES} | dict.fromkeys(SOUND_INPUTS, Medium.SOUND)


def inputs_for(model: Any, processors: Processors, style: TextStyle, options: InputOptions) -> PreparedInputs:
    """Make the inputs of a Hugging Face model, which need not have its weights.

    Raises NumstabError if the inputs are not of the kind that the model takes.
    """
    if options.is_ready_made:
        return PreparedInputs(options.text if isinstance(options.text, list) else [options.text], labels=[])
    medium = _medium_of(model)
    if medium is Medium.PICTURES:
        tensor_file = lone_tensor_file(options.data)
        if tensor_file:
            options = replace(options, image=tensor_file, data=None)
    data = _read(options, medium, processors.label)
    if data and data.medium is Medium.ARRAYS:
        return array_inputs(model, data)
    if medium is Medium.ARRAYS:
        raise NumstabError(
            f"numstab cannot make the inputs of a {type(model).__name__}. Save what its processor gives as an .npz "
            "file, and give that as data."
        )
    if matches_pictures_with_texts(model):
        return matching_inputs(processors, options, data)
    if reads_pictures_in_text(model):
        return chat_inputs(processors, style, options, data)
    return prepared_inputs(medium, processors, style, options, data)


def _read(options: InputOptions, medium: Medium, label: str) -> DataExamples | None:
    """Read the user's data, if there is any. Beside a text, it must be pictures for a model that takes both."""
    if options.data is None:
        return None
    if medium is Medium.PICTURES_WITH_TEXT and options.text is not None:
        data = read_data(options.data, Medium.PICTURES, f"Beside a text, {label}")
        if data.medium is Medium.PICTURES:
            return data
    options.check_data_is_alone()
    return read_data(options.data, medium, label)


def matches_pictures_with_texts(model: Any) -> bool:
    """Whether the model has a tower for each, and gives the likeness of every picture to every text, as CLIP does."""
    has_towers = hasattr(model, "get_image_features") and hasattr(model, "get_text_features")
    return has_towers and _takes(model, "input_ids", "pixel_values", "return_loss")


def reads_pictures_in_text(model: Any) -> bool:
    """Whether the model takes a text in which some tokens stand for pictures, as LLaVA does."""
    has_token = picture_token_id(model.config) is not None and not model.config.is_encoder_decoder
    return has_token and model.main_input_name == "input_ids" and _takes(model, "pixel_values")


def _takes(model: Any, *arguments: str) -> bool:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under a PEFT adapter
    return set(arguments) <= inspect.signature(base.forward).parameters.keys()


def _medium_of(model: Any) -> Medium:
    """What the model takes. It is arrays for a model whose inputs numstab cannot make."""
    if matches_pictures_with_texts(model) or reads_pictures_in_text(model):
        return Medium.PICTURES_WITH_TEXT
    if _takes(model, "input_ids", "pixel_values", "return_loss") or type(model).__name__.endswith("ForMultipleChoice"):
        return Medium.ARRAYS
    return _MEDIA.get(model.main_input_name, Medium.ARRAYS)


def prepared_inputs(
    medium: Medium, processors: Processors, style: TextStyle, options: InputOptions, data: DataExamples | None
) -> PreparedInputs:
    """Make batches of text, pictures or sound with the model's own tokenizer or preprocessor."""
    if medium is Medium.TEXT:
        return text_inputs(processors, style, options, data)
    if medium is Medium.PICTURES:
        return picture_inputs(processors, options, data)
    return sound_inputs(processors, options, data)
