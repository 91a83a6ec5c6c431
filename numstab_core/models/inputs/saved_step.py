"""One training step in a safetensors file: its weights, inputs and random state. It holds no code."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from numstab_core.backends.torch.isolation import copy_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.base.saving import check_regular, replacing

_KEY, _VERSION = "numstab.step", 2
_CHECKSUM_KEY = "numstab.crc32"  # version 1 has none
_WEIGHTS, _RANDOM_STATE = "weights/", "random_state"


def check_step_path(path: Path) -> None:
    """Only an earlier step may be replaced."""
    check_regular(path)
    if path.suffix != ".safetensors" or (path.exists() and not is_saved_step(path)) or not path.parent.is_dir():
        raise NumstabError(
            f"A step is saved as a new .safetensors file in a folder that exists, and {path} is not one."
        )


def is_saved_step(place: Any) -> bool:
    if not isinstance(place, str | os.PathLike) or not str(place).endswith(".safetensors"):
        return False
    try:
        with safe_open(os.path.expanduser(place), "pt") as file:
            return not {_KEY, _CHECKSUM_KEY}.isdisjoint(file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in named}


def save_step(path: Path, name: str, module: nn.Module, inputs: Batch, random_state: Tensor, phase: str) -> None:
    """`module` is the part of the model, of that name, which the loop called. `phase` is where it failed, if known."""
    tensors = {_WEIGHTS + key: tensor for key, tensor in _tensors_of(module).items()} | {_RANDOM_STATE: random_state}

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[key := f"inputs/{len(tensors)}"] = value
            return {"tensor": key}
        if isinstance(value, Mapping):
            return {"dict": {str(key): plain(item) for key, item in value.items()}}
        if isinstance(value, tuple | list):
            return {"list" if isinstance(value, list) else "tuple": list(map(plain, value))}
        if not isinstance(value, str | int | float | None):
            raise NumstabError(f"The step cannot be saved, since one of its inputs is a {type(value).__name__}.")
        return value

    training = [key.replace("_orig_mod.", "") for key, each in module.named_modules() if each.training]
    about = {"version": _VERSION, "module": name, "inputs": plain((inputs.args, inputs.kwargs)), "training": training}
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    description = json.dumps(about | {"phase": phase})
    with replacing(path, _objection_to_replacing) as draft:
        save_file(copies, draft, {_KEY: description, _CHECKSUM_KEY: _checksum(description, copies)})


def _objection_to_replacing(path: Path) -> str | None:
    return None if is_saved_step(path) else "exists and is not a saved step"


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    """The CRC-32 of a step's description, and of each tensor's name, type, shape and bytes."""
    crc = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


@dataclass(frozen=True)
class SavedStep:
    label: str
    module: str
    inputs: Batch
    weights: dict[str, Tensor]
    training: frozenset[str]
    random_state: Tensor
    phase: str

    def put_on(self, model: nn.Module) -> nn.Module:
        """A copy of the part that was called, as it was at the step."""
        part = dict(model.named_modules()).get(self.module)
        own = {} if part is None else _tensors_of(part)
        shapes = ({name: tensor.shape for name, tensor in side.items()} for side in (own, self.weights))
        if part is None or (others := next(shapes).items() ^ next(shapes).items()):
            which = self.module if part is None else min(others)[0]
            raise NumstabError(f"{self.label} is a step of another model: the two differ in {which}.")
        saved = {
            id(x): nn.Parameter(self.weights[name], x.requires_grad)
            if isinstance(x, nn.Parameter)
            else self.weights[name]
            for name, x in own.items()
        }
        copy, state = copy_of(part, saved), self.random_state
        for name, module in copy.named_modules():
            module.training = name in self.training
        copy.register_forward_pre_hook(lambda *_: torch.set_rng_state(state))
        return copy


def read_step(place: str | os.PathLike[str]) -> SavedStep:
    path = Path(place).expanduser()
    with reading_file(path.name), safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), load_file(path)
        about = json.loads(metadata[_KEY])
        if about["version"] > _VERSION:
            raise NumstabError(f"{path.name} is a step of version {about['version']}. Upgrade numstab.")
        has_checksum = about["version"] != 1 or _CHECKSUM_KEY in metadata
        if has_checksum and metadata.get(_CHECKSUM_KEY) != _checksum(metadata[_KEY], tensors):
            raise DamagedError("it does not match its checksum")

        def built(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind in ("tensor", "dict"):
                return tensors[content] if kind == "tensor" else {key: built(item) for key, item in content.items()}
            return (list if kind == "list" else tuple)(map(built, content))

        weights = {key.removeprefix(_WEIGHTS): x for key, x in tensors.items() if key.startswith(_WEIGHTS)}
        inputs, training = Batch(*built(about["inputs"])), frozenset(about["training"])
        return SavedStep(path.name, about["module"], inputs, weights, training, tensors[_RANDOM_STATE], about["phase"])
