"""Gives a Hugging Face model its weights, mapped from their files in the type in which they are stored."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.weights.lazy_tensors import lazy_tensor
from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.files.quantised.dequantise import SCALE_SUFFIX
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.sources.grouping import LOADED_NAMES
from numstab_core.files.sources.screening import read_settings
from numstab_core.files.storage import archive
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.sources.loaded_model import StoredModel
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, Format
from numstab_core.numerics.rounding import widen
from numstab_core.results.skipped import Skipped


class LoadedWeights(NamedTuple):
    """A model with its weights, and what did not match between it and its files."""

    model: Any  # in fp32 and eval mode
    missing: list[str]  # weights that the files lack
    unused: dict[str, int]  # those that the model has no place for, with their sizes
    origin: StoredModel


def with_weights(empty: Any, folder: Path, label: str) -> LoadedWeights:
    """Build a model like `empty`, which is on the meta device, with the weights in the folder."""
    return from_stored(empty, read_all_weights(weight_files(folder, label)), folder, label)


def read_all_weights(files: list[Path]) -> dict[str, Tensor]:
    """Map the weights in all of a model's files. Those in fp8 are multiplied by their scales."""
    stored = {name: tensor for file in files for name, tensor in read_weights(file).items()}
    return _with_scales_applied(stored, files)


def read_weights(file: Path) -> dict[str, Tensor]:
    """Map a safetensors or torch file. torch's loader ignores the checksums in its files, so they are checked here."""
    with reading_file(file.name):
        archive.verify_checksums(FileRegion.whole(file))
    weights: dict[str, Tensor] = load_state_dict(str(file))
    return weights


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of its weights as the files have them, where transformers renames or joins them as it loads."""
    from transformers.core_model_loading import revert_weight_conversion  # transformers 4 has none

    stored: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    return stored


@transformers_silenced()
def from_stored(empty: Any, stored: dict[str, Tensor], folder: Path | None, label: str) -> LoadedWeights:
    """Build a model like `empty` with these weights. Each large one is widened to fp32 only when it is used."""
    model, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict={name: lazy_tensor(tensor, torch.float32) for name, tensor in stored.items()},
        dtype=torch.float32,
        output_loading_info=True,
    )
    surplus = _weights_of_surplus_layers(model, report["unexpected_keys"])
    if surplus:
        raise NumstabError(f"{label}'s weights do not fit its config, which has too few layers for {surplus[0]}.")
    generation_settings = read_settings(folder, "generation_config.json") if folder and model.can_generate() else None
    if generation_settings is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(generation_settings)
    unused = {name: stored[name].numel() if name in stored else 0 for name in report["unexpected_keys"]}
    origin = StoredModel(folder, dtype=main_format(stored.values()), missing=frozenset(report["missing_keys"]))
    return LoadedWeights(model.eval(), missing=sorted(report["missing_keys"]), unused=unused, origin=origin)


def main_format(tensors: Iterable[Tensor]) -> Format:
    """The format that most of the tensors' values are stored in: fp32, fp16 or bf16."""
    sizes = Counter[torch.dtype]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.numel()
    return max((FP32, *(FORMATS[name] for name in MODEL_FORMATS)), key=lambda format: sizes[dtype_of(format)])


def _with_scales_applied(stored: dict[str, Tensor], files: list[Path]) -> dict[str, Tensor]:
    """Replace each fp8 weight and its scale by the values that they stand for.

    from_pretrained would take the fp8 elements for the weights themselves, and drop the scales beside them. Raises
    NumstabError for a narrow weight whose values cannot be known.
    """
    if not any(tensor.itemsize == 1 and tensor.dtype != torch.bool for tensor in stored.values()):
        return stored
    checkpoint = open_source(files, ReadOptions()).checkpoints[-1]
    for entry in checkpoint.skipped:
        if entry.unread:
            raise NumstabError(f"{entry.name} cannot be read: {entry.reason}.")
    decoded = {
        name: tensor.read(0, tensor.size).reshape(tensor.shape)
        for name, tensor in (checkpoint.tensors | checkpoint.ties).items()
        if tensor.quantised and name in stored
    }
    scale_names = {name + SCALE_SUFFIX for name in decoded}
    without_scales = {name: tensor for name, tensor in stored.items() if name not in scale_names}
    return without_scales | {name: torch.tensor(widen(values)) for name, values in decoded.items()}


def weight_files(folder: Path, label: str) -> list[Path]:
    """The files that from_pretrained would read."""
    main_file = next((folder / name for name in LOADED_NAMES if (folder / name).is_file()), None)
    if main_file is None:
        raise MissingFileError(
            f"{label} has neither {LOADED_NAMES[0]} nor {LOADED_NAMES[2]}, nor an index of shards.", names=LOADED_NAMES
        )
    if main_file.suffix != ".json":
        return [main_file]
    shard_names = set(json.loads(main_file.read_bytes())["weight_map"].values())
    return [folder / Path(name).name for name in sorted(shard_names)]


def _weights_of_surplus_layers(model: Any, unused: Collection[str]) -> list[str]:
    """Weights that were not loaded, and whose names differ from a loaded one's only in a number or a prefix."""

    def pattern(name: str) -> str:
        return re.sub(r"\d+", "#", name.removeprefix(f"{model.base_model_prefix}."))

    loaded = {pattern(name) for name, _ in model.named_parameters()}
    return sorted(name for name in unused if "#" in pattern(name) and pattern(name) in loaded)


def zero_missing_weights(
    model: Any, missing: list[str], label: str, is_finite: Callable[[], bool]
) -> tuple[Skipped, ...]:
    """Check that the output does not depend on the `missing` weights, set them to zero, and list them as skipped.

    A checkpoint may lack what only training uses. To be sure of that, the model is run with NaN in their place, and
    `is_finite` says whether its output stays finite. Raises NumstabError if it does not.
    """
    tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
    floats = [tensors[name] for name in missing if tensors[name].is_floating_point()]
    for tensor in floats:
        tensor.data = torch.full(tensor.shape, torch.nan)
    if floats and not is_finite():
        raise NumstabError(f"{label}'s weights do not fit its config: the files lack {first_of(missing)}.")
    for tensor in floats:
        tensor.data = torch.zeros(tensor.shape)
    return tuple(Skipped(name, "the checkpoint lacks it, and the output does not depend on it") for name in missing)


def lost_head(config: Any, unused: dict[str, int]) -> tuple[Skipped, ...]:
    """Report the head as unread, for a model that was built without it because its class is unknown.

    A tied head leaves no weight unused, so a config that names a class is reason enough.
    """
    if not config.architectures and not unused:
        return ()
    cause = "its config names no class"
    if config.architectures:
        cause = f"transformers has no class {config.architectures[0]}"
    reason = f"{cause}, so only the base model was built. Set `architectures` in config.json to a known class"
    return (Skipped("The model's head", reason, unread=max(sum(unused.values()), 1)),)
