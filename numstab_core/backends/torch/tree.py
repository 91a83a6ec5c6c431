"""Finds the tensors in nested arguments and outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor

from numstab_core.backends.torch.private import tree_leaves

_PLAIN = (int, float, str, type(None), slice, torch.dtype)


def is_real(value: object) -> TypeGuard[Tensor]:
    """Whether the value is a dense tensor of real floating-point numbers."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def is_complex(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_complex() and value.layout == torch.strided


def attributes_of(value: object) -> dict[str, Any]:
    """An object's attributes by name, both those in slots and those in its dict."""
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()) if name[:2] != "__")
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """Every tensor in a nest of containers, in pytree's order.

    Unlike pytree, it also looks inside mappings and dataclasses that nobody registered, since models return those.
    """
    if isinstance(tree, Tensor):
        yield tree
    elif type(tree) in (tuple, list, dict):  # as the arguments of nearly every op are, and pytree is slow
        for item in tree.values() if type(tree) is dict else tree:
            if isinstance(item, Tensor):
                yield item
            elif not isinstance(item, _PLAIN):
                yield from tensors_in(item)
    else:
        for leaf in tree_leaves(tree):
            if isinstance(leaf, Tensor):
                yield leaf
            elif isinstance(leaf, Mapping | tuple | list):
                yield from tensors_in(dict(leaf) if isinstance(leaf, Mapping) else list(leaf))
            elif is_dataclass(leaf) and not isinstance(leaf, type):
                yield from tensors_in(attributes_of(leaf))
