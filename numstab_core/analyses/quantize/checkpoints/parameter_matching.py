"""Finds the parameter of a model that each of a checkpoint's tensors was loaded into."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.arrays import as_array
from numstab_core.results.vocabulary import Role
from numstab_core.tensors.naming import role_of

_SPARE_SHARE = 0.05  # of the weights, for a head that the task does not use, such as BERT's pooler, which is under 1%

_Fingerprint = tuple[tuple[int, ...], bytes]


def parameter_names(module: nn.Module, checkpoint: Checkpoint) -> dict[str, str]:
    """The parameter's name for each stored tensor that has one. Loaders rename, so they are matched by their values."""
    unmatched: defaultdict[_Fingerprint, list[str]] = defaultdict(list)
    for name, parameter in module.named_parameters():
        unmatched[_fingerprint(parameter.shape, as_array(in_memory(parameter)))].append(name)
    matches = {}
    for stored_name, tensor in checkpoint.tensors.items():
        equal = unmatched[_stored_fingerprint(tensor)]
        if equal:
            similar_names = (name for name in equal if name.endswith(stored_name) or stored_name.endswith(name))
            matches[stored_name] = next(similar_names, equal[0])
            equal.remove(matches[stored_name])
    return matches


def with_ties(module: nn.Module, formats: Mapping[str, str]) -> dict[str, str]:
    """These parameters' formats, under every name that the module has for them."""
    by_weight = {module.get_parameter(name): format for name, format in formats.items()}
    all_names = module.named_parameters(remove_duplicate=False)
    return {name: by_weight[weight] for name, weight in all_names if weight in by_weight}


def check_is_its_checkpoint(model: LoadedModel, checkpoint: Checkpoint) -> None:
    """Raise NumstabError unless the checkpoint is, near enough, what was loaded. Only then does a run speak for it."""
    matches = parameter_names(model.module, checkpoint)
    stored = {name: tensor.size for name, tensor in checkpoint.tensors.items() if role_of(tensor) == Role.WEIGHT}
    unused = [name for name in stored if name not in matches]
    if unused:  # a tied weight is one parameter, but may be stored twice
        loaded = {_stored_fingerprint(checkpoint.tensors[name]) for name in matches}
        unused = [name for name in unused if _stored_fingerprint(checkpoint.tensors[name]) not in loaded]
    _check_few(unused, stored, model.label, "are not part of the model that its config builds")

    parameters = {name: parameter.numel() for name, parameter in model.module.named_parameters()}
    not_stored = sorted(parameters.keys() - matches.values())
    _check_few(not_stored, parameters, model.label, "are not in these files as the model has them")


def _check_few(names: Sequence[str], sizes: Mapping[str, int], label: str, problem: str) -> None:
    share = sum(sizes[name] for name in names) / max(sum(sizes.values()), 1)
    if share > _SPARE_SHARE:
        raise NumstabError(f"{share:.0%} of the weights of {label}, such as {names[0]}, {problem}.")


def _fingerprint(shape: Sequence[int], values: NDArray[Any]) -> _Fingerprint:
    return tuple(shape), hashlib.sha256(np.ascontiguousarray(values, np.float32).data).digest()


def _stored_fingerprint(tensor: Tensor) -> _Fingerprint:
    return _fingerprint(tensor.shape, tensor.read(0, tensor.size))
