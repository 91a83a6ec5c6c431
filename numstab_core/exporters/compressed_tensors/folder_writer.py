"""Writes a model under a Precision as compressed-tensors lays it out, with that library doing the packing."""

import copy
import json
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.precision.operand_rounding import rounded_with_grid
from numstab_core.base.progress import Progress
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout
from numstab_core.exporters.compressed_tensors.module_patterns import ANY_EXPERT, module_patterns
from numstab_core.files.sources.companions import CONFIG
from numstab_core.files.writers.carrying import Notes, copy_companions, rewrite_config
from numstab_core.models.sources.hugging_face.stored_weights import weight_files
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.grid import Grid, grid_of
from numstab_core.numerics.scaled.scale_rules import E4M3, is_integer, outer_scale
from numstab_core.numerics.scaled.targets import parse_scaled

_SHARD_BYTES = 500_000_000  # one shard is in memory at a time


def write_model(
    folder: Path,
    layout: CheckpointLayout,
    formats: Mapping[Layer, LayerFormats],
    other_tensors: Iterable[tuple[str, Tensor, torch.dtype]],
    progress: Progress,
    components: Sequence[Path] = (),
) -> Notes:
    """Write the model into `folder`, and return notes on the files that stayed behind.

    `formats` has the quantised layers, and `other_tensors` all else, as `CheckpointLayout.other_tensors` gives it.
    `components` are weights in the model's subfolders, such as a sentence-transformers Dense step, which are copied.
    """

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for index, (layer, layer_formats) in enumerate(formats.items()):
            progress(index / len(formats), f"Writing {layer.name}")
            yield from _packed_tensors(layout, layer, layer_formats)
        yield from layout.under_stored_names(other_tensors)

    _write_shards(folder, tensors())
    notes = _write_companions(folder, layout, components)
    ModelCompressor(quantization_config=_quantization_config(layout, formats)).update_config(str(folder))
    if layout.unpacks_as_it_loads:
        config = json.loads((folder / CONFIG).read_bytes())
        config["quantization_config"]["dequantize"] = True
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
    return notes


def weight_bytes(folder: Path) -> int:
    """The size of a written folder's files of weights."""
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))


def _quantization_args(operand: Operand, *, of_inputs: bool) -> QuantizationArgs:
    """The format of a layer's weights or inputs, in the library's terms."""
    format = parse_scaled(operand.format)
    arguments: dict[str, Any] = {"num_bits": format.bits, "type": "int" if is_integer(format.element) else "float"}
    if format.height > 1:
        arguments |= {"strategy": "block", "block_structure": [format.height, format.span]}
    elif format.rule.has_tensor_scale:
        arguments |= {"strategy": "tensor_group", "group_size": format.span}
    elif isinstance(format.span, int):
        arguments |= {"strategy": "group", "group_size": format.span}
    else:
        arguments |= {"strategy": "token" if of_inputs and format.span == "channel" else format.span}
    if format.rule.scale_dtype:
        arguments["scale_dtype"] = getattr(torch, format.rule.scale_dtype)
    if of_inputs:
        arguments["dynamic"] = "local" if format.rule.has_tensor_scale else format.span != "tensor"
    return QuantizationArgs(symmetric=not format.asymmetric, **arguments)


def _quantization_scheme(formats: LayerFormats, targets: list[str]) -> QuantizationScheme:
    """A layer's formats in the library's terms, for the modules that `targets` match."""
    assert formats.weights
    weights = _quantization_args(formats.weights, of_inputs=False)
    inputs = _quantization_args(formats.inputs, of_inputs=True) if formats.inputs else None
    # Weights are packed as they would be alone, unless they and their inputs are both integers or both floats.
    inputs_of_same_kind = inputs if inputs and inputs.type == weights.type else None
    packing = infer_module_format(
        nn.Linear, QuantizationScheme(targets=[], weights=weights, input_activations=inputs_of_same_kind)
    )
    return QuantizationScheme(targets=targets, weights=weights, input_activations=inputs, format=packing)


def _packed_tensors(layout: CheckpointLayout, layer: Layer, formats: LayerFormats) -> Iterator[tuple[str, Tensor]]:
    """Round and pack a layer's weight, and yield each tensor that the files hold for it, with its name."""
    assert formats.weights
    scheme = _quantization_scheme(formats, targets=[])
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    weight = layout.model.get_parameter(layer.weight)
    for matrix in layout.stored_matrices[layer]:
        grid, values = rounded_with_grid(weight, formats, matrix.index)
        assert isinstance(grid, Grid)
        scales = _weight_scales(grid, formats.weights)
        if layer.part is LayerKind.EXPERTS:
            scales = {name: by_row[matrix.rows] for name, by_row in scales.items()}
        tensors = compressor.compress({"weight": values[matrix.rows], **scales}, scheme)
        if grid.format.rule.has_free_scales:
            tensors["weight_scale"] = tensors["weight_scale"].to(dtype_of(FORMATS[formats.weights.scales]))
        if formats.inputs and formats.inputs.range:
            tensors |= _static_input_scale(formats.inputs)
        for name, tensor in tensors.items():
            yield f"{matrix.module}.{name}", tensor


def _weight_scales(grid: Grid, weights: Operand) -> dict[str, Tensor]:
    """A matrix's scales and any zero points, under the library's names."""
    scales = torch.tensor(grid.scales)
    if grid.format.rule.has_tensor_scale:
        tensor_scale = _tensor_scale(weights)
        block_scales = (scales / tensor_scale).to(torch.float8_e4m3fn).float()
        block_scales = block_scales.clamp(min=E4M3.smallest)  # the library divides by them
        return {"weight_scale": block_scales, "weight_global_scale": 1 / tensor_scale}
    tensors = {"weight_scale": scales.view(1) if grid.format.span == "tensor" else scales}
    if grid.format.asymmetric:
        tensors["weight_zero_point"] = torch.tensor(grid.zeros).to(torch.int8)
    return tensors


def _tensor_scale(operand: Operand) -> Tensor:
    """The scale of the whole tensor, which NVFP4 has beside those of its blocks."""
    assert operand.range
    peak = max(map(abs, operand.range))
    return torch.tensor([outer_scale(peak, parse_scaled(operand.format).element)])


def _static_input_scale(inputs: Operand) -> dict[str, Tensor]:
    """The scale that a layer's inputs get from their calibrated range, under the library's name."""
    format = parse_scaled(inputs.format)
    if format.rule.has_tensor_scale:
        return {"input_global_scale": 1 / _tensor_scale(inputs)}
    scale_type = FORMATS[inputs.scales]
    grid = grid_of(np.zeros((1, 1), np.float32), format, inputs.range, scale_type)
    return {"input_scale": torch.tensor(grid.scales).view(1).to(dtype_of(scale_type))}


def _quantization_config(layout: CheckpointLayout, formats: Mapping[Layer, LayerFormats]) -> QuantizationConfig:
    """The `quantization_config` of config.json: a scheme for each pair of formats, and the layers to leave alone."""
    patterns = module_patterns(layout.stored_module_names, layout.model.base_model_prefix)
    groups = _layers_by_formats(formats)
    schemes = {}
    for number, layers in enumerate(groups):
        targets = ["Linear"] if len(groups) == 1 else _target_patterns(layers, patterns)
        schemes[f"group_{number}"] = _quantization_scheme(formats[layers[0]], targets)

    packings = {scheme.format for scheme in schemes.values()}
    return QuantizationConfig(
        config_groups=schemes,
        ignore=_ignored_patterns(layout, formats, patterns),
        format=packings.pop() if len(packings) == 1 else "mixed-precision",
        quantization_status="compressed",
    )


def _layers_by_formats(formats: Mapping[Layer, LayerFormats]) -> list[list[Layer]]:
    """Group the layers whose weights and inputs have the same formats.

    Experts come first, since transformers takes the first scheme that names experts for all of them.
    """
    groups = defaultdict(list)
    for layer in sorted(formats, key=lambda layer: layer.part is not LayerKind.EXPERTS):
        operands = (formats[layer].weights, formats[layer].inputs)
        groups[tuple(operand.format if operand else None for operand in operands)].append(layer)
    return list(groups.values())


def _target_patterns(layers: list[Layer], patterns: Mapping[str, str]) -> list[str]:
    targets = [patterns[layer.name] for layer in layers if layer.part is not LayerKind.EXPERTS]
    return [ANY_EXPERT, *targets] if _has_experts(layers) else targets


def _ignored_patterns(layout: CheckpointLayout, quantised: Collection[Layer], patterns: Mapping[str, str]) -> list[str]:
    """All that stays unquantised and that a runtime may take for "Linear". vLLM takes routers and experts for that."""
    quantised_names = {layer.name for layer in quantised}
    ignored = [pattern for name, pattern in patterns.items() if name not in quantised_names]
    if _has_experts(layout.layers) and not _has_experts(quantised):
        ignored.append(ANY_EXPERT)
    return ignored


def _has_experts(layers: Iterable[Layer]) -> bool:
    return any(layer.part is LayerKind.EXPERTS for layer in layers)


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the tensors as one safetensors file, or as several with an index."""
    names_by_shard: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = 0
    total_bytes = 0

    def write_pending() -> None:
        # A shard's real name has the number of shards in it, which is not known yet.
        save_file(pending, folder / str(len(names_by_shard)), {"format": "pt"})
        names_by_shard.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > _SHARD_BYTES:
            write_pending()
            pending_bytes = 0
        pending[name] = tensor.detach().contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_pending()
    _name_shards(folder, names_by_shard, total_bytes)


def _name_shards(folder: Path, names_by_shard: list[list[str]], total_bytes: int) -> None:
    """Give the files, which are numbered from 0, the names that transformers looks for, and index them if several."""
    count = len(names_by_shard)
    if count == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_shard):
        file_name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_companions(folder: Path, layout: CheckpointLayout, components: Sequence[Path]) -> Notes:
    """Copy the config, the tokenizer and the like. A model that has no folder gets a config made from its own."""
    notes: Notes = {}
    home = layout.origin.folder
    if home:
        weights = [*weight_files(home, home.name), *components]
        notes = copy_companions(home, folder, converted=weights, weight_folders={path.parent for path in components})
        for path in components:
            copied = folder / path.relative_to(home)
            copied.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copied)
    if not (folder / CONFIG).is_file():
        config = copy.deepcopy(layout.model.config)
        config.architectures = [type(layout.model).__name__]
        config.to_json_file(folder / CONFIG)
    rewrite_config(folder, layout.dtype.dtype.name, is_decoded=True)
    return notes
