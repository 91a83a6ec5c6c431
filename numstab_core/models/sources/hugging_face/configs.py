"""Reads a model's config, and builds the model without weights, from transformers' own classes alone."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.extras import check_versions, import_extra
from numstab_core.files.sources.screening import read_settings

_MOST_LAYERS = 10_000  # building even an empty model takes time and memory for each


def read_config(folder: Path, label: str, is_quantised: bool = False) -> Any:
    """Read and check a folder's config.json, and return it as transformers' config with its cache turned off.

    Raises NumstabError if the model needs code of its own, or is quantised and `is_quantised` does not allow that.
    """
    if not (folder / "config.json").is_file():
        if folder.is_dir():
            problem = "has no config.json"
        elif folder.suffix.lower() == ".gguf":
            raise NumstabError(
                f"{label} is a GGUF file, which runs only as a candidate: `numstab diff ORIGINAL {label}`."
            )
        elif folder.exists():
            problem = "is not a folder"
        else:
            problem = "does not exist"
        raise MissingFileError(
            f"{label} {problem}. A model is a Hugging Face id or folder, an .onnx file or file.py:function.",
            names=["config.json"],
        )
    settings = read_settings(folder, "config.json")
    if settings.get("quantization_config") and not is_quantised:
        raise NumstabError(f"{label} is already quantised, so there is no full-precision model to compare with.")
    if _is_timm_config(settings):
        settings = {"model_type": "timm_wrapper", "architectures": ["TimmWrapperForImageClassification"]} | settings
    model_type = settings.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise NumstabError(
            f"transformers has no model of type {model_type!r}, and numstab never runs a model's own code. "
            "Build it yourself, and pass it to ns.trace."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(checked_settings(settings, label))
    config.use_cache = config.get_text_config().use_cache = False
    return config


def _is_timm_config(settings: dict[str, Any]) -> bool:
    return "architecture" in settings and "pretrained_cfg" in settings


def checked_settings(value: Any, label: str) -> Any:
    """A config's JSON value as transformers takes it. Raises NumstabError for an object that must not be built."""
    if isinstance(value, list):
        return [checked_settings(item, label) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes infinity and NaN
        return float(value["__float__"])
    if any("layer" in key and type(count) is int and count > _MOST_LAYERS for key, count in value.items()):
        raise NumstabError(f"{label} claims more than {_MOST_LAYERS:,} layers, which is the limit.")
    if _is_timm_config(value) or value.get("model_type") == "timm_wrapper":
        _check_timm_name(value.get("architecture"), label)
    if _builds_backbone_by_name(value):
        _check_timm_name(value["backbone"], label)
    return {key: checked_settings(item, label) for key, item in value.items()}


def _builds_backbone_by_name(settings: dict[str, Any]) -> bool:
    """Whether transformers would build a backbone from the name that these settings give it."""
    if not isinstance(settings.get("backbone"), str) or settings.get("backbone_config"):
        return False
    model_type = str(settings.get("model_type"))
    if model_type == "timm_backbone" or model_type not in transformers.CONFIG_MAPPING:
        return True
    return "backbone_config" in transformers.CONFIG_MAPPING[model_type].sub_configs


def _check_timm_name(name: Any, label: str) -> None:
    """Refuse any name but one of timm's architectures. transformers and timm would look for others on the Hub."""
    if not (re.fullmatch(r"[\w.]+", str(name)) and import_extra("timm", "timm", label).is_model(name)):
        raise NumstabError(
            f"{label} names {name!r}, which is not one of timm's own architectures, and numstab fetches nothing that "
            "a config names. Load the model yourself, and pass it to ns.trace."
        )


def named_class(config: Any) -> Any:
    """The class in the config's `architectures`, or None if transformers has none of those."""
    for name in config.architectures or ():
        model_class = getattr(transformers, name, None)
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    return None


def without_weights(config: Any, label: str) -> Any:
    """Build the config's model on the meta device. Without a known class, that is only the base model."""
    if getattr(config, "backbone", None) or getattr(config, "backbone_config", None):
        # transformers 4 would fetch whatever the config names as its backbone.
        check_versions("Opening a model with a separate backbone", "transformers")
    if getattr(getattr(config, "backbone_config", None), "model_type", None) == "timm_backbone":
        import_extra("timm", "timm", label)
    with torch.device("meta"):
        model_class = named_class(config)
        return (
            model_class(config) if model_class else transformers.AutoModel.from_config(config, trust_remote_code=False)
        )
