"""Finds the parameter that each tensor of an optimizer's state belongs to, where the checkpoint lets that be known."""

import re
from collections import defaultdict

from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.results.vocabulary import Role
from numstab_core.tensors.naming import Label

_STATE = re.compile(r"((?:.*[./])?)state\.(.+)\.(\w+)", re.DOTALL)  # the optimizer, the parameter's key, the part


def owners_of(checkpoint: Checkpoint, labels: dict[str, Label]) -> dict[str, str]:
    """A saved optimizer mostly numbers its parameters, so then states and weights are matched by shape and order."""
    weights = {name: tensor.shape for name, tensor in checkpoint.tensors.items() if labels[name].role is Role.WEIGHT}
    parts: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name in checkpoint.tensors:
        if labels[name].role is Role.OPTIMIZER and (found := _STATE.fullmatch(name)):
            parts[found[1], found[2]].append(name)
    if not parts:
        return {}

    groups, own_names = dict[tuple[str, str], str](), dict[tuple[str, str], str]()
    for group in checkpoint.groups:
        keys = [(group.name.rpartition("param_groups")[0], member) for member in group.members]
        groups |= dict.fromkeys(keys, group.name)
        own_names |= dict(zip(keys, group.member_names, strict=False))
    by_ending = {ending: name for name in reversed(weights) for ending in _endings(name)}
    owners = {key: by_ending[own] for key in parts if (own := own_names.get(key, key[1])) in by_ending}

    numbered = defaultdict(list)
    for key in sorted((key for key in parts if key not in owners and key[1].isdecimal()), key=_by_number):
        numbered[key[0], checkpoint.tensors[parts[key][0]].shape].append(key)
    by_shape = defaultdict(list)
    for name, shape in weights.items():
        by_shape[shape].append(name)
    in_order = list(weights) != sorted(weights)  # safetensors sorts the names, which loses the model's order
    for (_, shape), keys in numbered.items():
        alike = by_shape[shape]
        if len(alike) == len(keys) and (len(keys) == 1 or (in_order and len({groups.get(key) for key in keys}) == 1)):
            owners |= dict(zip(keys, alike, strict=True))
    return {name: owner for key, owner in owners.items() for name in parts[key]}


def _by_number(key: tuple[str, str]) -> tuple[int, str]:
    return len(key[1]), key[1]


def _endings(name: str) -> list[str]:
    """Without the keys that a checkpoint puts before a model's own names. A bare number is never a name."""
    starts = [0, *(found.end() for found in re.finditer(r"[./]", name))]
    return [name[start:] for start in starts if not name[start:].isdecimal()]
