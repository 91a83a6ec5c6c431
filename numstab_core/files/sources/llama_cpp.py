"""Gives a GGUF file's tensors the names and the layout that they have in transformers."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.extras import import_extra
from numstab_core.files.readers.gguf_model import ARCHITECTURE
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.rounding import widen

_Transform = Callable[[NDArray[Any]], NDArray[Any]]

# llama.cpp rotates neighbouring channels in these, so its converter interleaves the rows of queries and keys.
_INTERLEAVED = ("llama", "granite", "granitemoe", "olmo", "minicpm", "internlm2", "baichuan", "deepseek", "smollm3")
_HEADS = {"attn_q": "attention.head_count", "attn_k": "attention.head_count_kv"}
_CONV1D = re.compile(r"blk\.\d+\.(?:attn_qkv|attn_output|ffn_up|ffn_down)\.weight")


def settings_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The settings from a GGUF file's header. Empty for any other checkpoint."""
    return next((shard.metadata for shard in checkpoint.shards if ARCHITECTURE in shard.metadata), {})


def as_in_transformers(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Rename a GGUF checkpoint's tensors to match `names`, those of the other side, and undo llama.cpp's layout.

    What has no name among those stays as it is, and so does any other checkpoint.
    """
    settings = settings_of(checkpoint)
    if not settings or checkpoint.tensors.keys() & set(names):
        return checkpoint
    gguf = import_extra("gguf", "gguf", "Reading GGUF")
    architecture = next((kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == settings[ARCHITECTURE]), None)
    if architecture not in gguf.MODEL_TENSORS:
        return checkpoint
    matches = (re.match(r"blk\.(\d+)", name) for name in checkpoint.tensors)
    blocks = {match[1] for match in matches if match}
    name_map = gguf.get_tensor_name_map(architecture, len(blocks))
    by_gguf_name: dict[str, str] = {}
    for name in names:
        spellings = (name, f"model.{name}", f"transformer.{name}", name.partition(".")[2])
        gguf_names = (name_map.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        by_gguf_name.setdefault(next(filter(None, gguf_names), ""), name)
    tensors = (
        _laid_out(tensor, settings, by_gguf_name[name]) if name in by_gguf_name else tensor
        for name, tensor in checkpoint.tensors.items()
    )
    return replace(checkpoint, tensors={tensor.name: tensor for tensor in tensors})


def _laid_out(tensor: Tensor, settings: Mapping[str, str], name: str) -> Tensor:
    """The tensor under its name in transformers, with what llama.cpp's converter did to its values undone."""
    architecture = settings[ARCHITECTURE]
    part = tensor.name.split(".")[-2:][0]
    renamed = replace(tensor, name=name)
    if architecture in _INTERLEAVED and part in _HEADS:
        counts = (settings.get(f"{architecture}.{key}") for key in (_HEADS[part], _HEADS["attn_q"]))
        heads = int(next(filter(None, counts), 0))
        if heads and tensor.shape[0] % (2 * heads) == 0:
            return replace(renamed, read=partial(_read, tensor, partial(_deinterleave, heads)))
    if architecture == "gpt2" and _CONV1D.fullmatch(tensor.name):
        return replace(renamed, shape=tensor.shape[::-1], read=partial(_read, tensor, np.transpose))
    if re.fullmatch(r"gemma[23]?", architecture) and tensor.name.endswith("norm.weight"):  # it has the one added in
        return replace(renamed, format=FP32, read=partial(_read, tensor, _less_one))
    return renamed


def _deinterleave(heads: int, values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(heads, -1, 2, *values.shape[1:]).swapaxes(1, 2)


def _less_one(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(widen(values) - 1)


@lru_cache(maxsize=2)  # its chunks are read one after another
def _changed(tensor: Tensor, change: _Transform) -> NDArray[Any]:
    return change(tensor.read(0, tensor.size).reshape(tensor.shape)).ravel()


def _read(tensor: Tensor, change: _Transform, start: int, stop: int) -> NDArray[Any]:
    return _changed(tensor, change)[start:stop]
