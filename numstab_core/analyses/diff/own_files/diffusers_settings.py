"""Compares the settings of two diffusers models. A pipeline reads many of them between its calls to its models."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from numstab_core.backends.torch.diffusion.loading_rules import components_of
from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.rules.ports import OtherPart

_WITHOUT_EFFECT = ("force_upcast", "sample_size")  # the first is turned off, and the second only sets a default


def differing_settings(reference: nn.Module, candidate: nn.Module) -> Iterator[OtherPart]:
    """The first setting that differs in each component: a model, a scheduler, a tokenizer or the pipeline itself."""
    expected_parts, given_parts = _settings_by_part(reference), _settings_by_part(candidate)
    for part in expected_parts | given_parts:
        expected, given = expected_parts.get(part, {}), given_parts.get(part, {})
        key = next((key for key in expected | given if expected.get(key) != given.get(key)), None)
        if key:
            values = f", where it has {given.get(key)!r:.60} for {expected.get(key)!r:.60}"
            how = f"it differs in its {key}{'' if key == 'vocabulary' else values}"
            yield OtherPart(part or "config", how, was_run=True, may_matter_elsewhere=True)


def _settings_by_part(model: nn.Module) -> dict[str, dict[str, Any]]:
    """A text encoder is left out, since all of its settings show in its own output."""
    parts: dict[str, Any] = {name: part for name, part in components_of(model).items() if not is_pretrained(part)}
    if isinstance(model, PipelineModule):
        parts |= model.other_arguments()
    return {name: _settings_of(part) for name, part in parts.items()}


def _settings_of(part: Any) -> dict[str, Any]:
    if hasattr(part, "get_vocab"):
        return {"vocabulary": part.get_vocab(), "pad_token": part.pad_token, "model_max_length": part.model_max_length}
    if not hasattr(part, "config"):
        return {"value": part}
    keys = (key for key in part.config if not key.startswith("_") and key not in _WITHOUT_EFFECT)
    as_in_json = {
        key: list(part.config[key]) if isinstance(part.config[key], tuple) else part.config[key] for key in keys
    }
    return {"class": type(part).__name__} | as_in_json
