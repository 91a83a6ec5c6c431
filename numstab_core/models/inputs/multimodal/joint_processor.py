"""Builds the processor that joins a model's tokenizer and its image processor.

transformers' own loader is not used. It would fetch an audio tokenizer that the settings name, and it refuses to load
a model's processor for pictures without that for videos, which needs torchvision.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from numstab_core.base.errors import NumstabError, one_line
from numstab_core.models.inputs.processors import Processors

# SmolVLM's lays pictures out as Idefics3's does, but wants num2words for the sake of videos.
_STAND_INS = {"SmolVLMProcessor": "Idefics3Processor"}
_OTHER_PARTS = ("processor", "tokenizer", "feature_extractor")  # the endings of arguments that take a loaded part


def joint_processor(processors: Processors) -> Any:
    """The model's processor for text and pictures, without its parts for video and sound.

    Raises NumstabError if the model lacks the files for it, or it needs a library that is not installed.
    """
    if processors.tokenizer is None:
        raise NumstabError("There are no tokenizer files to prepare text by. Add tokenizer.json, or give arrays.")
    parts = {"tokenizer": processors.tokenizer}
    try:
        parts["image_processor"] = processors.image_processor
        processor_class = _class_of(processors)
        arguments = {}
        for name in list(inspect.signature(processor_class.__init__).parameters)[1:]:
            if name.endswith(_OTHER_PARTS):
                arguments[name] = parts.get(name)
            elif name in processors.joint_settings:
                arguments[name] = processors.joint_settings[name]
        accepts_missing_parts = {"check_argument_for_proper_class": lambda *_: None}
        return type(processor_class.__name__, (processor_class,), accepts_missing_parts)(**arguments)
    except NumstabError:
        raise
    except Exception as error:  # a processor's class may raise anything
        raise NumstabError(f"The processor of {processors.label} cannot be loaded: {one_line(error)}") from error


def _class_of(processors: Processors) -> Any:
    """The class that the settings name, or else the usual one for the config. It is always transformers' own."""
    import transformers.models.auto.processing_auto  # it is slow to import

    auto: Any = transformers.models.auto.processing_auto
    known = auto.PROCESSOR_MAPPING_NAMES  # by model type
    name = processors.joint_settings.get("processor_class")
    if name not in known.values():
        name = known.get(processors.config.model_type)
    if name is None:
        raise NumstabError(f"transformers has no processor for {processors.label}. Give its inputs as arrays.")
    return getattr(transformers, _STAND_INS.get(name, name))


def processed(
    processor: Any, texts: Sequence[str], pictures: Sequence[Image.Image], origin: str, **options: Any
) -> dict[str, torch.Tensor]:
    """One batch of texts and pictures. `origin` is what an error calls them."""
    try:
        batch = processor(text=list(texts), images=list(pictures), return_tensors="pt", **options)
    except Exception as error:  # as for a picture of one row of pixels, or a text that holds the picture's token
        raise NumstabError(f"{origin} cannot be prepared by the model's processor: {one_line(error)}") from error
    return {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
