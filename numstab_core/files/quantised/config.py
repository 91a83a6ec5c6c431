"""What a checkpoint's folder says about how it was quantised."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numstab_core.files.json_settings import object_in

ConfigSection = dict[str, Any]


@dataclass(frozen=True)
class QuantisationConfig:
    """The quantisation settings of a checkpoint, in the terms of the tool that wrote it."""

    method: str = ""  # its quant_method; empty if there is no config
    settings: ConfigSection = field(default_factory=dict)
    model_type: str = ""

    @property
    def is_given(self) -> bool:
        """Whether the checkpoint has any such settings, even ones that name no method."""
        return bool(self.method or self.settings)

    @property
    def rounds_activations(self) -> bool:
        """Whether the settings have the inputs of layers, or the KV cache, quantised as the model runs."""
        groups = (self.settings, *sections(self.settings, "config_groups"))
        keys = (
            "input_activations",
            "output_activations",
            "activation_scheme",
            "kv_cache_scheme",
            "kv_cache_quant_algo",
        )
        return any(group.get(key) for group in groups for key in keys)


def config_in(folder: Path) -> QuantisationConfig:
    """Read a folder's quantisation settings.

    A file that is missing or is not JSON says nothing, so weights that depend on it are left unread.
    """
    model = object_in(folder / "config.json")
    model_type = str(model.get("model_type", ""))
    settings = (
        section(model, "quantization_config")
        or section(section(model, "text_config"), "quantization_config")
        or section(model, "compression_config")
    )
    method = str(settings.get("quant_method", "")).lower()
    if method.startswith("modelopt") or not method:
        # ModelOpt's own file lists each layer's algorithm, which config.json may leave out.
        modelopt = section(object_in(folder / "hf_quant_config.json"), "quantization")
        if modelopt:
            return QuantisationConfig("modelopt", modelopt, model_type)
        if "quant_algo" in settings:
            return QuantisationConfig("modelopt", settings, model_type)
    gptq = object_in(folder / "quantize_config.json") if method in ("", "gptq") else {}
    if gptq:
        return QuantisationConfig(method or str(gptq.get("quant_method", "gptq")).lower(), gptq | settings, model_type)
    return QuantisationConfig(method, settings, model_type)


def section(settings: ConfigSection, key: str) -> ConfigSection:
    """The object under a key. Empty if there is none, or something else is there."""
    value = settings.get(key)
    return value if isinstance(value, dict) else {}


def sections(settings: ConfigSection, key: str) -> list[ConfigSection]:
    """The objects within an object, such as the settings of each group of layers."""
    return [value for value in section(settings, key).values() if isinstance(value, dict)]
