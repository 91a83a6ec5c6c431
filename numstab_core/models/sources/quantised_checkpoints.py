"""Builds somebody's quantised checkpoint as the values that it stands for, with what it declares of its activations."""

import copy
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.layer_discovery import layers_of
from numstab_core.backends.torch.spill import SpillingStore
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import check_versions
from numstab_core.base.phrases import first_of
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantised_layers import Layer
from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig, config_in, section, sections
from numstab_core.files.sources.checkpoint import Checkpoint, Source
from numstab_core.files.sources.llama_cpp import as_in_transformers
from numstab_core.models.sources import configs, stored_weights
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.targets import ScaledFormat, parse_scaled
from numstab_core.results.run import Skipped

_SCALES = re.compile(r"\.(input_(?:global_)?scale|input_zero_point|[kv]_scale|[kv]_zero_point|activation_scale)$")
_SMOOTHED = ("W8A8_SQ_PER_CHANNEL", "NVFP4_AWQ")
_MODELOPT_INPUTS = {
    **dict.fromkeys(("FP8", "W4A8_MXFP4_FP8"), "fp8_e4m3:tensor"),
    "NVFP4": "nvfp4",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_e4m3:channel",
    "MXFP8": "mxfp8",
    "MXFP4": "mxfp4",
}


@dataclass(frozen=True)
class DequantisedModel:
    model: Any  # in fp32
    formats: list[str]  # that its weights are stored in, the commonest first; empty if none is quantised
    nearest: dict[str, ScaledFormat]  # for each quantised weight, the nearest format that numstab knows
    inputs: dict[str, LayerFormats]  # by weight
    unread: tuple[Skipped, ...]


def decoded_model(source: Source, folder: Path | None, like: Any) -> DequantisedModel:
    """With the config in `folder`, or for a bare file of weights, with that of the model `like`."""
    check_versions("Running a quantised checkpoint, or weights without their config,", "transformers")
    config = configs.read_config(folder, source.label, is_quantised=True) if folder else copy.deepcopy(like.config)
    vars(config).pop("quantization_config", None)
    empty = configs.without_weights(config, source.label)
    own = empty.state_dict()
    checkpoint = as_in_transformers(source.checkpoints[-1], [*own, *stored_weights.as_stored(empty, own)])
    if unread := next((entry for entry in checkpoint.skipped if entry.unread), None):
        raise NumstabError(f"{source.label} cannot be run, since {unread.name} cannot be read: {unread.reason}.")
    spill, stored = SpillingStore(), dict[str, Tensor]()
    for name, tensor in (checkpoint.tensors | checkpoint.ties).items():
        stored[name] = spill.keep(torch.tensor(widen(tensor.read(0, tensor.size))).view(tensor.shape).float())
    scales = {name: stored.pop(name) for name in list(stored) if _SCALES.search(name)}
    loaded = stored_weights.from_stored(empty, stored, folder, source.label)
    check_has_all(loaded, like, source.label)
    kinds = [tensor.quantised.name for tensor in checkpoint.tensors.values() if tensor.quantised]
    nearest = {name: tensor.quantised.like for name, tensor in checkpoint.tensors.items() if tensor.quantised}
    settings = config_in(folder) if folder else QuantisationConfig()
    inputs, undeclared = _declared_inputs(loaded.model, checkpoint, settings, scales)
    return DequantisedModel(
        loaded.model, sorted(set(kinds), key=lambda kind: -kinds.count(kind)), nearest, inputs, undeclared
    )


def check_has_all(loaded: stored_weights.Loaded, like: Any, label: str) -> None:
    """Of the weights that the model `like` was given. Those that it lacks too are zero there."""
    given = {} if like is None else dict(like.named_parameters())
    if missing := [name for name in loaded.missing if name in given and given[name].any()]:
        raise NumstabError(f"{label} lacks {first_of(missing)}, which its model needs.")


def _declared_inputs(
    model: Any, checkpoint: Checkpoint, config: QuantisationConfig, scales: dict[str, Tensor]
) -> tuple[dict[str, LayerFormats], tuple[Skipped, ...]]:
    """A layer whose weights are quantised has its inputs rounded too, if the config says so."""
    prefix, found, unread = f"{model.base_model_prefix}.", {}, {}
    quantised = {name.removeprefix(prefix) for name, tensor in checkpoint.tensors.items() if tensor.quantised}
    scales = {name.removeprefix(prefix): scale for name, scale in scales.items()}
    has_experts = any("experts" in name for name in quantised)
    for layer in layers_of(model):
        name = layer.name.removeprefix(prefix)
        if f"{name}.weight" in quantised or (has_experts and len(layer.shape) == 3):
            try:
                if format := _format_of_inputs(config, layer, model.get_submodule(layer.weight.rpartition(".")[0])):
                    found[layer.weight] = LayerFormats(None, _operand(layer, format, scales, name), layer.form.value)
            except NumstabError as error:
                unread["Its activations"] = str(error)
    if config.settings.get("kv_cache_scheme") or config.settings.get("kv_cache_quant_algo"):
        unread["Its KV cache"] = "the config says that it is quantised; test that with `numstab trace --kv-cache`"
    return found, tuple(Skipped(name, reason, unread=1) for name, reason in unread.items())


def _format_of_inputs(config: QuantisationConfig, layer: Layer, module: nn.Module) -> str | None:
    settings = config.settings
    if config.method == "modelopt":
        own = section(section(settings, "quantized_layers"), layer.name) or settings
        if (algorithm := str(own.get("quant_algo")).upper()) in _SMOOTHED:
            raise NumstabError(f"{algorithm} smooths them before it rounds them, which numstab does not do")
        return _MODELOPT_INPUTS.get(algorithm)
    if config.method in ("fp8", "fbgemm_fp8"):
        if settings.get("activation_scheme") == "static":
            return "fp8_e4m3:tensor"
        block = settings.get("weight_block_size")
        return f"fp8_e4m3:block{block[-1]}" if isinstance(block, list) else "fp8_e4m3:channel"
    groups = sections(settings, "config_groups")
    named = (g for g in groups if any(_is_named(str(target), layer.name) for target in g.get("targets", ())))
    by_class = (g for g in groups if "Linear" in g.get("targets", ()) and isinstance(module, nn.Linear))
    return _in_compressed_tensors(section(next(chain(named, by_class), {}), "input_activations"))


def _is_named(target: str, name: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name


def _in_compressed_tensors(arguments: ConfigSection) -> str | None:
    if not arguments:
        return None
    bits, strategy, size = (arguments.get(key) for key in ("num_bits", "strategy", "group_size"))
    if arguments.get("type") == "float" and bits == 4:
        return "nvfp4" if strategy == "tensor_group" else "mxfp4:near"
    if "uint8" in str(arguments.get("scale_dtype")):
        return "mxfp8:near"
    span = {"token": "channel", "tensor": "tensor", "group": f"block{size}"}.get(str(strategy), strategy)
    element = "fp8_e4m3" if arguments.get("type") == "float" else f"int{bits}"
    return f"{element}:{span}{':asym' * (arguments.get('symmetric') is False)}"


def _operand(layer: Layer, name: str, scales: dict[str, Tensor], module: str) -> Operand:
    """A stored scale is turned back into the range that it covers."""
    try:
        format = parse_scaled(name)
    except NumstabError:
        raise NumstabError(f"they are declared as {name:.60}, which numstab cannot round to") from None
    top = format.rule.peak_per_scale(format.element)
    inverse, scale = (
        scales.get(f"{module}.input_global_scale"),
        scales.get(f"{module}.input_scale", scales.get(f"{module}.activation_scale")),
    )
    peak = top / float(inverse.min()) if inverse is not None else None if scale is None else top * float(scale.max())
    return Operand(layer.format_in(format).name, (-peak, peak) if peak else None)
