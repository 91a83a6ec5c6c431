"""Reads a model's config, and builds the model without weights, from transformers' own classes alone."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.extras import check_versions, extra_library
from numstab_core.files.writers.carrying import UNLOADABLE

_MOST_LAYERS = 10_000
# These can name code or files for transformers to load.
_DROPPED = ("auto_map", "transformers_weights", "custom_pipelines", "use_pretrained_backbone")


def read_config(folder: Path, label: str, is_quantised: bool = False) -> Any:
    if not (folder / "config.json").is_file():
        problem = (
            "has no config.json" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        )
        raise MissingFileError(
            f"{label} {problem}. A model is a Hugging Face id or folder, an .onnx file or file.py:function."
        )
    settings = json.loads((folder / "config.json").read_bytes(), object_hook=lambda each: _checked(each, label))
    if settings.get("quantization_config") == UNLOADABLE:  # its scales are applied as it is read
        del settings["quantization_config"]
    if settings.get("quantization_config") and not is_quantised:
        raise NumstabError(f"{label} is already quantised, so there is no full-precision model to compare with.")
    if _is_timms(settings):
        settings = {"model_type": "timm_wrapper", "architectures": ["TimmWrapperForImageClassification"]} | settings
    if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise NumstabError(
            f"transformers has no model of type {model_type!r}, and numstab never runs a model's own code. "
            "Build it yourself, and pass it to ns.trace."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    config.use_cache = config.get_text_config().use_cache = False
    return config


def _is_timms(settings: dict[str, Any]) -> bool:
    return "architecture" in settings and "pretrained_cfg" in settings


def _checked(settings: dict[str, Any], label: str) -> Any:
    """Each object of the file."""
    if settings.keys() == {"__float__"}:  # how transformers writes infinity and NaN
        return float(settings["__float__"])
    if any("layer" in key and type(value) is int and value > _MOST_LAYERS for key, value in settings.items()):
        raise NumstabError(f"{label} claims more than {_MOST_LAYERS:,} layers, which is the limit.")
    if _is_timms(settings) or settings.get("model_type") == "timm_backbone":
        extra_library("timm", "timm", label)
        name = settings.get("architecture") or settings.get("backbone")
        if not re.fullmatch(r"[\w.]+", str(name)):  # timm would fetch a name such as hf-hub:...
            raise NumstabError(f"{label} names {name!r}, which is not one of timm's own architectures.")
    return {key: value for key, value in settings.items() if key not in _DROPPED and "_implementation" not in key}


def named_class(config: Any) -> Any:
    """The class in the config's `architectures`, or None if transformers has none of those."""
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    return next((c for c in named if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)), None)


def without_weights(config: Any, label: str) -> Any:
    if getattr(config, "backbone", None) or getattr(config, "backbone_config", None):
        # transformers 4 would fetch whatever the config names as its backbone.
        check_versions("Opening a model with a separate backbone", "transformers")
    if getattr(getattr(config, "backbone_config", None), "model_type", None) == "timm_backbone":
        extra_library("timm", "timm", label)
    with torch.device("meta"):
        kind = named_class(config)
        return kind(config) if kind else transformers.AutoModel.from_config(config, trust_remote_code=False)
