"""Writes a model under a Precision as compressed-tensors lays it out, with that library doing the packing."""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from numstab_core.engine.quantised_layers import Layer, LayerKind
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout
from numstab_core.files.sources.companions import CONFIG
from numstab_core.files.writers.carrying import Notes, copy_companions, rewrite_config
from numstab_core.models.sources.stored_weights import weight_files
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.grid import Grid, grid_of
from numstab_core.numerics.scaled.scale_rules import E4M3, is_integer, outer_scale
from numstab_core.numerics.scaled.targets import parse_scaled

_SHARD_BYTES = 500_000_000  # one shard is in memory at a time


def write_model(
    folder: Path,
    contents: CheckpointLayout,
    formats: Mapping[Layer, LayerFormats],
    others: Iterable[tuple[str, Tensor, torch.dtype]],
    progress: Progress,
    components: Sequence[Path] = (),
) -> Notes:
    """Write the model into `folder`, and return notes on the files that stayed behind.

    `others` are as `Contents.others` gives them. `components` are weights in the model's subfolders, such as a
    sentence-transformers Dense step, which are copied as they are.
    """

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for index, (layer, own) in enumerate(formats.items()):
            progress(index / len(formats), f"Writing {layer.name}")
            yield from _packed(contents, layer, own)
        yield from contents.stored(others)

    _write_shards(folder, tensors())
    notes = _write_companions(folder, contents, components)
    ModelCompressor(quantization_config=_config(contents, formats)).update_config(str(folder))
    if contents.unpacks_as_it_loads:
        config = json.loads((folder / CONFIG).read_bytes())
        config["quantization_config"]["dequantize"] = True
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
    return notes


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))


def _arguments(operand: Operand, of_inputs: bool) -> QuantizationArgs:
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


def _scheme(formats: LayerFormats, targets: list[str]) -> QuantizationScheme:
    """Weights are packed as they would be alone, unless their inputs are of their own kind."""
    assert formats.weights
    weights, inputs = _arguments(formats.weights, False), _arguments(formats.inputs, True) if formats.inputs else None
    alike = inputs if inputs and inputs.type == weights.type else None
    layout = infer_module_format(nn.Linear, QuantizationScheme(targets=[], weights=weights, input_activations=alike))
    return QuantizationScheme(targets=targets, weights=weights, input_activations=inputs, format=layout)


def _packed(contents: CheckpointLayout, layer: Layer, formats: LayerFormats) -> Iterator[tuple[str, Tensor]]:
    assert formats.weights
    scheme, weight = _scheme(formats, []), contents.model.get_parameter(layer.weight)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    for piece in contents.pieces[layer]:
        grid, values = rounded_with_grid(weight, formats, piece.matrix)
        scales = _scales(grid, formats.weights)
        if layer.part is LayerKind.EXPERTS:
            scales = {name: own[piece.rows] for name, own in scales.items()}
        tensors = compressor.compress({"weight": values[piece.rows], **scales}, scheme)
        if grid.format.rule.has_free_scales:
            tensors["weight_scale"] = tensors["weight_scale"].to(dtype_of(FORMATS[formats.weights.scales]))
        tensors |= _fixed_scale(formats.inputs) if formats.inputs and formats.inputs.range else {}
        yield from ((f"{piece.module}.{name}", tensor) for name, tensor in tensors.items())


def _scales(grid: Grid, operand: Operand) -> dict[str, Tensor]:
    scales = torch.tensor(grid.scales)
    if grid.format.rule.has_tensor_scale:
        outer = _outer(operand)
        inner = (scales / outer).to(torch.float8_e4m3fn).float().clamp(min=E4M3.smallest)  # the library divides by it
        return {"weight_scale": inner, "weight_global_scale": 1 / outer}
    zeros = {"weight_zero_point": torch.tensor(grid.zeros).to(torch.int8)} if grid.format.asymmetric else {}
    return {"weight_scale": scales.view(1) if grid.format.span == "tensor" else scales} | zeros


def _outer(operand: Operand) -> Tensor:
    assert operand.range
    return torch.tensor([outer_scale(max(map(abs, operand.range)), parse_scaled(operand.format).element)])


def _fixed_scale(inputs: Operand) -> dict[str, Tensor]:
    format, scale_type = parse_scaled(inputs.format), FORMATS[inputs.scales]
    if format.rule.has_tensor_scale:
        return {"input_global_scale": 1 / _outer(inputs)}
    grid = grid_of(np.zeros((1, 1), np.float32), format, inputs.range, scale_type)
    return {"input_scale": torch.tensor(grid.scales).view(1).to(dtype_of(scale_type))}


def _config(contents: CheckpointLayout, formats: Mapping[Layer, LayerFormats]) -> QuantizationConfig:
    """transformers takes the first scheme that names experts for all of them."""
    alike = defaultdict(list)
    for layer in sorted(formats, key=lambda layer: layer.part is not LayerKind.EXPERTS):
        alike[tuple(side and side.format for side in (formats[layer].weights, formats[layer].inputs))].append(layer)
    prefix = f"{contents.model.base_model_prefix}."

    def target(name: str) -> str:
        """It must match with any head, and with none."""
        return f"re:({re.escape(prefix)})?{re.escape(name.removeprefix(prefix))}$"

    def targets(layers: list[Layer]) -> list[str]:
        names = [target(layer.name) for layer in layers if layer.part is not LayerKind.EXPERTS]
        return ["Linear"] if len(alike) == 1 else [r"re:.*\.experts\..*"] * (len(names) < len(layers)) + names

    schemes = {f"group_{n}": _scheme(formats[own[0]], targets(own)) for n, own in enumerate(alike.values())}
    quantised, layouts = {layer.name for layer in formats}, {scheme.format for scheme in schemes.values()}
    linear = (name for name, module in contents.model.named_modules() if isinstance(module, nn.Linear))
    return QuantizationConfig(
        config_groups=schemes,
        ignore=[target(name) if name.startswith(prefix) else name for name in linear if name not in quantised],
        format=layouts.pop() if len(layouts) == 1 else "mixed-precision",
        quantization_status="compressed",
    )


def _write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > _SHARD_BYTES:
            flush()
            size = 0
        held[name], size, total = tensor.detach().contiguous(), size + tensor.nbytes, total + tensor.nbytes
    flush()
    count = len(shards)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_companions(folder: Path, contents: CheckpointLayout, components: Sequence[Path]) -> Notes:
    notes: Notes = {}
    home = contents.origin.folder
    if home:
        weights = [*weight_files(home, home.name), *components]
        notes = copy_companions(home, folder, weights, {path.parent for path in components})
        for path in components:
            (folder / path.relative_to(home)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / path.relative_to(home))
    if not (folder / CONFIG).is_file():
        config = copy.deepcopy(contents.model.config)
        config.architectures = [type(contents.model).__name__]
        config.to_json_file(folder / CONFIG)
    rewrite_config(folder, contents.dtype.dtype.name, is_decoded=True)
    return notes
