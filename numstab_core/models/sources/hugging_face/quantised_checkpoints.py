"""Loads a quantised checkpoint as an fp32 model of its decoded values, and reads how its activations are quantised."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.layers.layer_discovery import layers_of
from numstab_core.backends.torch.spill import SpillingStore
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import check_versions
from numstab_core.base.phrases import first_of
from numstab_core.engine import name_guesses
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantising.quantised_layers import Layer
from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig, config_in, section, sections
from numstab_core.files.quantised.layouts import modelopt
from numstab_core.files.sources.checkpoint import Checkpoint, Source, commonest_formats
from numstab_core.models.sources.hugging_face import configs, stored_weights
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.targets import Target, parse_scaled
from numstab_core.results.skipped import Skipped

_ACTIVATION_SCALE = re.compile(
    r"\.(input_(?:global_)?scale|input_zero_point|[kv]_scale|[kv]_zero_point|activation_scale)$"
)
_SMOOTHING_ALGORITHMS = ("W8A8_SQ_PER_CHANNEL", "NVFP4_AWQ")
_MODELOPT_INPUT_FORMATS = {
    **dict.fromkeys(("FP8_PB_WO", "W8A16", "W4A16_AWQ", "W4A16_NVFP4", "W4A16_MXFP4")),  # they round only weights
    **dict.fromkeys(("FP8", "W4A8_MXFP4_FP8"), "fp8_e4m3:tensor"),
    "NVFP4": "nvfp4",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_e4m3:channel",
    "MXFP8": "mxfp8",
    "MXFP4": "mxfp4",
}


@dataclass(frozen=True)
class DequantisedModel:
    """A quantised checkpoint as a model that runs, with what a diff needs to know of its quantisation."""

    model: Any  # in fp32
    formats: list[str]  # that its weights are stored in, the commonest first; empty if none is quantised
    nearest: dict[str, Target]  # for each quantised weight, the nearest format that numstab knows
    inputs: dict[str, LayerFormats]  # how each layer's inputs are rounded, by the name of its weight
    unread: tuple[Skipped, ...]  # quantisation that its config declares, and numstab does not emulate


def decoded_model(source: Source, folder: Path | None, like: Any) -> DequantisedModel:
    """Build the model of a checkpoint that may be quantised.

    Its config is the one in `folder`, or for a bare file of weights, that of the model `like`.
    """
    config = configs.read_config(folder, source.label, is_quantised=True) if folder else copy.deepcopy(like.config)
    return dequantised(source.checkpoints[-1], config, folder, like, source.label)


def dequantised(checkpoint: Checkpoint, config: Any, folder: Path | None, like: Any, label: str) -> DequantisedModel:
    """`decoded_model` for a config that is at hand, and tensors that have transformers' names."""
    check_versions("Running a quantised checkpoint, or weights without their config,", "transformers")
    vars(config).pop("quantization_config", None)
    empty = configs.without_weights(config, label)
    weights = _decoded_tensors(checkpoint, label)
    scales = {name: weights.pop(name) for name in list(weights) if _ACTIVATION_SCALE.search(name)}
    loaded = stored_weights.from_stored(empty, weights, folder, label)
    check_no_weight_missing(loaded, like, label)

    storages = {name: tensor.quantised for name, tensor in checkpoint.tensors.items() if tensor.quantised}
    quantisation = config_in(folder) if folder else QuantisationConfig()
    inputs, unread = _declared_inputs(loaded.model, checkpoint, quantisation, scales)
    return DequantisedModel(
        model=loaded.model,
        formats=commonest_formats(checkpoint),
        nearest={name: storage.like for name, storage in storages.items()},
        inputs=inputs,
        unread=unread,
    )


def _decoded_tensors(checkpoint: Checkpoint, label: str) -> dict[str, Tensor]:
    """All of the checkpoint's tensors in fp32. Raises NumstabError if any cannot be read."""
    for entry in checkpoint.skipped:
        if entry.unread:
            raise NumstabError(f"{label} cannot be run, since {entry.name} cannot be read: {entry.reason}.")
    store = SpillingStore()
    return {
        name: store.keep(torch.tensor(widen(tensor.read(0, tensor.size))).view(tensor.shape).float())
        for name, tensor in (checkpoint.tensors | checkpoint.ties).items()
    }


def check_no_weight_missing(loaded: stored_weights.LoadedWeights, like: Any, label: str) -> None:
    """Raise NumstabError if the files lack a weight that the model `like` has. One that `like` lacks too is zero."""
    expected = {} if like is None else dict(like.named_parameters())
    missing = [name for name in loaded.missing if name in expected and expected[name].any()]
    if missing:
        raise NumstabError(f"{label} lacks {first_of(missing)}, which its model needs.")


def _declared_inputs(
    model: Any, checkpoint: Checkpoint, config: QuantisationConfig, scales: dict[str, Tensor]
) -> tuple[dict[str, LayerFormats], tuple[Skipped, ...]]:
    """How the config has each quantised layer's inputs rounded, and what it declares that cannot be emulated."""
    prefix = f"{model.base_model_prefix}."
    quantised = {name.removeprefix(prefix) for name, tensor in checkpoint.tensors.items() if tensor.quantised}
    scales = {name.removeprefix(prefix): scale for name, scale in scales.items()}
    has_quantised_experts = any(name_guesses.belongs_to_experts(name) for name in quantised)
    inputs: dict[str, LayerFormats] = {}
    unread_reasons: dict[str, str] = {}
    for layer in layers_of(model):
        name = layer.name.removeprefix(prefix)
        is_quantised = f"{name}.weight" in quantised or (has_quantised_experts and len(layer.shape) == 3)
        if not is_quantised:
            continue
        module = model.get_submodule(layer.weight.rpartition(".")[0])
        try:
            format_name = _format_of_inputs(config, layer, module)
            if format_name:
                operand = _input_operand(layer, format_name, scales, name)
                inputs[layer.weight] = LayerFormats(weights=None, inputs=operand, form=layer.form.value)
        except NumstabError as error:
            unread_reasons["Its activations"] = str(error)
    if any(group.get("output_activations") for group in sections(config.settings, "config_groups")):
        unread_reasons["Its layers' results"] = "the config says that they are quantised, which numstab does not do"
    if config.settings.get("kv_cache_scheme") or config.settings.get("kv_cache_quant_algo"):
        unread_reasons["Its KV cache"] = (
            "the config says that it is quantised; test that with `numstab trace --kv-cache`"
        )
    return inputs, tuple(Skipped(name, reason, unread=1) for name, reason in unread_reasons.items())


def _format_of_inputs(config: QuantisationConfig, layer: Layer, module: nn.Module) -> str | None:
    """The name of the format that the config gives this layer's inputs. None if they are not quantised."""
    settings = config.settings
    if config.method == "modelopt":
        algorithm = str(modelopt.settings_for(layer.weight, settings).get("quant_algo")).upper()
        if algorithm in _SMOOTHING_ALGORITHMS:
            raise NumstabError(f"{algorithm} smooths them before it rounds them, which numstab does not do")
        if algorithm not in _MODELOPT_INPUT_FORMATS:
            raise NumstabError(f"numstab cannot tell from the config whether {layer.name} rounds them")
        return _MODELOPT_INPUT_FORMATS[algorithm]
    if config.method in ("fp8", "fbgemm_fp8"):
        if settings.get("activation_scheme") == "static":
            return "fp8_e4m3:tensor"
        block = settings.get("weight_block_size")
        return f"fp8_e4m3:block{block[-1]}" if isinstance(block, list) else "fp8_e4m3:channel"
    return _compressed_tensors_format(section(_config_group_of(settings, layer, module), "input_activations"))


def _config_group_of(settings: ConfigSection, layer: Layer, module: nn.Module) -> ConfigSection:
    """The group of a compressed-tensors config that targets the layer: by its name, or else by its class."""
    groups = sections(settings, "config_groups")
    for group in groups:
        if any(_target_matches(str(target), layer.name) for target in group.get("targets", ())):
            return group
    for group in groups:
        if "Linear" in group.get("targets", ()) and isinstance(module, nn.Linear):
            return group
    return {}


def _target_matches(target: str, name: str) -> bool:
    return bool(re.match(target.removeprefix("re:"), name)) if target.startswith("re:") else target == name


def _compressed_tensors_format(arguments: ConfigSection) -> str | None:
    """numstab's name for the format that compressed-tensors' quantisation arguments describe."""
    if not arguments:
        return None
    bits = arguments.get("num_bits")
    strategy = arguments.get("strategy")
    is_float = arguments.get("type") == "float"
    if is_float and bits == 4:
        return "nvfp4" if strategy == "tensor_group" else "mxfp4:near"
    if "uint8" in str(arguments.get("scale_dtype")):
        return "mxfp8:near"
    spans = {"token": "channel", "tensor": "tensor", "group": f"block{arguments.get('group_size')}"}
    element = "fp8_e4m3" if is_float else f"int{bits}"
    name = f"{element}:{spans.get(str(strategy), strategy)}"
    return f"{name}:asym" if arguments.get("symmetric") is False else name


def _input_operand(layer: Layer, format_name: str, scales: dict[str, Tensor], module: str) -> Operand:
    """How the layer's inputs are rounded. A stored scale is turned back into the range that it covers."""
    try:
        format = parse_scaled(format_name)
    except NumstabError:
        raise NumstabError(f"they are declared as {format_name:.60}, which numstab cannot round to") from None
    peak_per_scale = format.rule.peak_per_scale(format.element)
    inverse_scale = scales.get(f"{module}.input_global_scale")
    scale = scales.get(f"{module}.input_scale", scales.get(f"{module}.activation_scale"))
    peak = None
    if inverse_scale is not None:
        peak = peak_per_scale / float(inverse_scale.min())
    elif scale is not None:
        peak = peak_per_scale * float(scale.max())
    return Operand(layer.format_in(format).name, range=(-peak, peak) if peak else None)
