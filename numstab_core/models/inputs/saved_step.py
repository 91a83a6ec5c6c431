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

from numstab_core.backends.torch.copying import copy_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.base.saving import check_regular, replacing

_VERSION = 2
_KEY = "numstab.step"  # in the file's metadata, of the JSON that describes the step
_CHECKSUM_KEY = "numstab.crc32"  # version 1 has none
_WEIGHTS = "weights/"  # the prefix of those tensors' names
_RANDOM_STATE = "random_state"


def check_step_path(path: Path) -> None:
    """Raise NumstabError unless a step can be saved at this path. Only an earlier step may be replaced."""
    check_regular(path)
    if path.suffix != ".safetensors" or (path.exists() and not is_saved_step(path)) or not path.parent.is_dir():
        raise NumstabError(
            f"A step is saved as a new .safetensors file in a folder that exists, and {path} is not one."
        )


def is_saved_step(location: Any) -> bool:
    """Whether this is the path of a file that `save_step` wrote."""
    if not isinstance(location, str | os.PathLike) or not str(location).endswith(".safetensors"):
        return False
    try:
        with safe_open(os.path.expanduser(location), "pt") as file:
            return not {_KEY, _CHECKSUM_KEY}.isdisjoint(file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, by their names without what torch.compile adds."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in named}


def save_step(path: Path, name: str, module: nn.Module, inputs: Batch, random_state: Tensor, phase: str) -> None:
    """Write one training step to a file, so that it can be run again.

    `module` is the part of the model, of that name, which the loop called. `phase` is where it failed, if known.
    """
    tensors = {_WEIGHTS + key: tensor for key, tensor in _tensors_of(module).items()} | {_RANDOM_STATE: random_state}
    header = {
        "version": _VERSION,
        "module": name,
        "inputs": _to_json((inputs.args, inputs.kwargs), tensors),
        "training": [key.replace("_orig_mod.", "") for key, part in module.named_modules() if part.training],
        "phase": phase,
    }
    description = json.dumps(header)
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    with replacing(path, _objection_to_replacing) as draft:
        save_file(copies, draft, {_KEY: description, _CHECKSUM_KEY: _checksum(description, copies)})


def _to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Describe nested inputs as JSON. Each tensor in them is added to `tensors`, and referred to by its key."""
    if isinstance(value, Tensor):
        key = f"inputs/{len(tensors)}"
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {"dict": {str(key): _to_json(item, tensors) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_to_json(item, tensors) for item in value]}
    if not isinstance(value, str | int | float | None):
        raise NumstabError(f"The step cannot be saved, since one of its inputs is a {type(value).__name__}.")
    return value


def _from_json(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Rebuild the inputs that `_to_json` described."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _from_json(item, tensors) for key, item in content.items()}
    items = [_from_json(item, tensors) for item in content]
    return items if kind == "list" else tuple(items)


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
    """A training step as `read_step` gives it. A trace runs it again on the user's model."""

    label: str
    module: str  # the name of the part of the model that the loop called
    inputs: Batch
    weights: dict[str, Tensor]  # that part's parameters and buffers
    training: frozenset[str]  # its modules that were in training mode
    random_state: Tensor
    phase: str  # where the step failed, if known

    def put_on(self, model: nn.Module) -> nn.Module:
        """Return a copy of the part of `model` that was called, with the step's weights, modes and random state."""
        part = dict(model.named_modules()).get(self.module)
        if part is None:
            raise self._other_model_error(self.module)
        tensors = _tensors_of(part)
        differing = _names_and_shapes(tensors) ^ _names_and_shapes(self.weights)
        if differing:
            raise self._other_model_error(min(differing)[0])

        replacements = {}
        for name, tensor in tensors.items():
            saved = self.weights[name]
            if isinstance(tensor, nn.Parameter):
                saved = nn.Parameter(saved, requires_grad=tensor.requires_grad)
            replacements[id(tensor)] = saved
        copy = copy_of(part, replacements)
        for name, module in copy.named_modules():
            module.training = name in self.training
        random_state = self.random_state  # so that the hook does not hold the whole step
        copy.register_forward_pre_hook(lambda *_: torch.set_rng_state(random_state))
        return copy

    def _other_model_error(self, differing_name: str) -> NumstabError:
        return NumstabError(f"{self.label} is a step of another model: the two differ in {differing_name}.")


def _names_and_shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in tensors.items()}


def read_step(location: str | os.PathLike[str]) -> SavedStep:
    """Read what `save_step` wrote. Raises NumstabError if the file is damaged, or of a newer version."""
    path = Path(location).expanduser()
    with reading_file(path.name), safe_open(path, "pt") as file:
        metadata = file.metadata()
        tensors = load_file(path)
        header = json.loads(metadata[_KEY])
        if header["version"] > _VERSION:
            raise NumstabError(f"{path.name} is a step of version {header['version']}. Upgrade numstab.")
        has_checksum = header["version"] != 1 or _CHECKSUM_KEY in metadata
        if has_checksum and metadata.get(_CHECKSUM_KEY) != _checksum(metadata[_KEY], tensors):
            raise DamagedError("it does not match its checksum")
        args, kwargs = _from_json(header["inputs"], tensors)
        return SavedStep(
            label=path.name,
            module=header["module"],
            inputs=Batch(args, kwargs),
            weights={key.removeprefix(_WEIGHTS): tensor for key, tensor in tensors.items() if key.startswith(_WEIGHTS)},
            training=frozenset(header["training"]),
            random_state=tensors[_RANDOM_STATE],
            phase=header["phase"],
        )
