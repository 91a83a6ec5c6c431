"""Finds the parameter that each tensor of an optimizer's state belongs to, where the checkpoint lets that be known."""

import re
from collections import defaultdict

from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.results.vocabulary import Role
from numstab_core.tensors.naming import TensorLabel

_STATE = re.compile(r"((?:.*[./])?)state\.(.+)\.(\w+)", re.DOTALL)  # the optimizer, the parameter's key, the part


_StateKey = tuple[str, str]  # the optimizer's prefix, and the parameter's key in its state


def owners_of(checkpoint: Checkpoint, labels: dict[str, TensorLabel]) -> dict[str, str]:
    """Map the name of each tensor of optimizer state to the name of its weight, where that can be known."""
    weights = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if labels[name].role is Role.WEIGHT}
    states: defaultdict[_StateKey, list[str]] = defaultdict(list)
    for name in checkpoint.tensors:
        match = _STATE.fullmatch(name) if labels[name].role is Role.OPTIMIZER else None
        if match:
            states[match[1], match[2]].append(name)
    if not states:
        return {}

    group_of: dict[_StateKey, str] = {}
    parameter_names: dict[_StateKey, str] = {}
    for group in checkpoint.groups:
        keys = [(group.name.rpartition("param_groups")[0], member) for member in group.members]
        group_of |= dict.fromkeys(keys, group.name)
        parameter_names |= dict(zip(keys, group.member_names, strict=False))
    weight_by_ending = {ending: name for name in reversed(weights) for ending in _endings(name)}
    owners = {}
    for key in states:
        parameter_name = parameter_names.get(key, key[1])
        if parameter_name in weight_by_ending:
            owners[key] = weight_by_ending[parameter_name]

    # A saved optimizer mostly numbers its parameters, and then states and weights are matched by shape and order.
    numbered = defaultdict(list)
    for key in sorted((key for key in states if key not in owners and key[1].isdecimal()), key=_by_number):
        numbered[key[0], checkpoint.tensors[states[key][0]].shape].append(key)
    weights_by_shape = defaultdict(list)
    for name, shape in weights.items():
        weights_by_shape[shape].append(name)
    in_model_order = list(weights) != sorted(weights)  # safetensors sorts the names, which loses the model's order
    for (_, shape), keys in numbered.items():
        candidates = weights_by_shape[shape]
        in_one_group = len({group_of.get(key) for key in keys}) == 1
        if len(candidates) == len(keys) and (len(keys) == 1 or (in_model_order and in_one_group)):
            owners |= dict(zip(keys, candidates, strict=True))
    return {name: owner for key, owner in owners.items() for name in states[key]}


def _by_number(key: tuple[str, str]) -> tuple[int, str]:
    return len(key[1]), key[1]


def _endings(name: str) -> list[str]:
    """The name with each number of its leading keys dropped, since a checkpoint puts keys before a model's own names.

    A bare number is never a name.
    """
    starts = [0, *(separator.end() for separator in re.finditer(r"[./]", name))]
    return [name[start:] for start in starts if not name[start:].isdecimal()]
