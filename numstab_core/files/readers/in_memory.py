"""Reads arrays and torch tensors that the caller already holds, alone or nested in mappings and lists."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from numstab_core.files.param_groups import ParamGroup, adam_group
from numstab_core.files.storage.nesting import Children, leaves
from numstab_core.files.tensor import (
    Entry,
    Tensor,
    flat_range,
    layout_identity,
    lazy_entry,
    skipped_meta,
    skipped_type,
)
from numstab_core.numerics.arrays import DTYPES, WHOLE_DTYPES, as_array, is_torch_tensor, torch_type_name
from numstab_core.results.run import Skipped


def read(source: Any) -> Iterator[Entry]:
    if hasattr(source, "state_dict"):
        source = source.state_dict()
    for keys, value in leaves(source, _children, "The source"):
        yield (_group(value, ".".join(keys)) or entry_for(".".join(keys), value))


def _group(value: Any, name: str = "") -> ParamGroup | None:
    return adam_group(name, value) if isinstance(value, Mapping) and "params" in value else None


def _children(value: Any) -> Children | None:
    if hasattr(value, "__array__") or _group(value):
        return None
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    return [(str(index), item) for index, item in enumerate(value)] if isinstance(value, list | tuple) else ()


def entry_for(name: str, value: Any) -> Tensor | Skipped:
    """One array or tensor. One on an accelerator stays there, and is copied a chunk at a time."""
    if is_torch_tensor(value):
        if value.is_meta or "Uninitialized" in type(value).__name__:
            return skipped_meta(name)
        if value.is_nested or str(value.layout) != "torch.strided":
            return Skipped(name, "a sparse or nested tensor; pass a dense one to scan it")
        type_name = torch_type_name(value)
        if (dtype := (DTYPES | WHOLE_DTYPES).get(type_name)) is None:
            return skipped_type(name, type_name)
        place, strides = (str(value.device), value.data_ptr()), [step * value.element_size() for step in value.stride()]
    else:
        value = as_array(value)
        dtype, place, strides = value.dtype, ("cpu", value.ctypes.data), value.strides
    shape = tuple(value.shape)
    identity = (place, dtype.name, layout_identity(shape, strides))
    return lazy_entry(name, shape, dtype, partial(flat_range, value, convert=as_array), identity)
