"""Made-up checkpoints in bf16, in shards with an index."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file


def _sharded(folder: Path, shards: list[list[str]], shape: tuple[int, int], stretch: float = 1) -> Path:
    folder.mkdir()
    values, weight_map = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02 * stretch, {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: (values * (1 + index % 7)).bfloat16() for index, name in enumerate(names)}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def dense(folder: Path, gigabytes: int, stretch: float = 1) -> Path:
    """A shard of ten matrices for each GB."""
    names = [[f"model.layers.{10 * shard + i}.mlp.up_proj.weight" for i in range(10)] for shard in range(gigabytes)]
    return _sharded(folder, names, (12208, 4096), stretch)


def experts(folder: Path, tensors: int) -> Path:
    """Small matrices, so that their number is what costs, in layers of 1,000."""
    names = [f"model.layers.{i // 1000}.mlp.experts.{i % 1000 // 4}.w{i % 4}.weight" for i in range(tensors)]
    return _sharded(folder, [names[start : start + 5000] for start in range(0, tensors, 5000)], (32, 64))
