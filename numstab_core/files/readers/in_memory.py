"""Reads arrays and torch tensors that the caller already holds, alone or nested in containers and modules."""

import dataclasses
import math
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, ValuesView
from functools import partial
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.param_groups import ParamGroup, adam_group
from numstab_core.files.readers.leftovers import FEWEST_NUMBERS
from numstab_core.files.storage.nesting import Children, leaves
from numstab_core.files.tensor import (
    Entry,
    Tensor,
    flat_range,
    layout_identity,
    lazy_entry,
    unread_meta,
    unread_tensor,
    unread_type,
)
from numstab_core.numerics.arrays import (
    DTYPES,
    UNMEASURED_DTYPES,
    as_array,
    is_torch_tensor,
    is_wrapper,
    torch_type_name,
    unwrapped,
)
from numstab_core.results.skipped import Skipped

_SEQUENCES = (list, tuple, deque, set, frozenset, ValuesView, GeneratorType)


def read(source: Any) -> Iterator[Entry]:
    for keys, value in leaves(source, _children, "The source"):
        name = ".".join(keys)
        if isinstance(value, Skipped):
            yield dataclasses.replace(value, name=name)
        else:
            yield _group(value, name) or entry_for(name, value)


def _group(value: Any, name: str = "") -> ParamGroup | None:
    return adam_group(name, value) if isinstance(value, Mapping) and "params" in value else None


def _children(value: Any) -> Children | None:
    """What is inside a container, by key. None for a leaf, such as an array, and nothing for any other value."""
    if isinstance(value, type):
        return ()
    if isinstance(value, np.ndarray) and value.dtype == object and not any(isinstance(x, float) for x in value.flat):
        return [(str(index) if value.ndim else None, item) for index, item in enumerate(value.flat)]
    if hasattr(type(value), "columns") and hasattr(value, "dtypes") and len(set(value.dtypes)) > 1:  # of pandas
        return [(str(key), column) for key, column in value.items()]
    if hasattr(value, "__array__") or hasattr(type(value), "nnz") or _group(value):
        return None
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if callable(getattr(value, "state_dict", None)):
        return [(None, value.state_dict())]
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace | Namespace):
        return list(vars(value).items())
    return _numbered(list(value)) if isinstance(value, _SEQUENCES) else ()


def _numbered(items: list[Any]) -> Children:
    """A sequence's items under their indices. As in a pickle, its Python floats are one array if there are enough."""
    children: list[tuple[str | None, Any]] = [(str(index), item) for index, item in enumerate(items)]
    rows = (item if isinstance(item, list | tuple) else [item] for item in items)
    floats = [value for row in rows if len(row) < FEWEST_NUMBERS for value in row if type(value) is float]
    return [(None, np.array(floats)), *children] if len(floats) >= FEWEST_NUMBERS else children


def entry_for(name: str, value: Any) -> Tensor | Skipped:
    """Make the entry for one array or tensor. One on an accelerator stays there, and is copied a chunk at a time."""
    if is_torch_tensor(value):
        return _torch_entry(name, value)
    if hasattr(type(value), "nnz"):  # of SciPy
        return unread_tensor(name, "a sparse array; pass a dense one to scan it", value.dtype.name, value.nnz)
    array = as_array(value)
    identity = (("cpu", array.ctypes.data), array.dtype.name, layout_identity(array.shape, array.strides))
    entry = lazy_entry(name, array.shape, array.dtype, partial(flat_range, array), identity)
    if type(entry) is not Skipped:
        return entry
    is_text = array.dtype == object and all(isinstance(item, str) for item in array.flat)
    return unread_type(name, "str" if is_text else array.dtype.name, array.size)


def _torch_entry(name: str, tensor: Any) -> Tensor | Skipped:
    type_name = torch_type_name(tensor)
    if "Uninitialized" in type(tensor).__name__:
        return unread_meta(name, type_name, 1)  # it has no size yet
    if tensor.is_meta:
        return unread_meta(name, type_name, tensor.numel())
    if tensor.is_nested or str(tensor.layout) != "torch.strided":
        return unread_tensor(name, "a sparse or nested tensor; pass a dense one to scan it", type_name, tensor.numel())
    shape = tuple(tensor.shape)
    dtype = (DTYPES | UNMEASURED_DTYPES).get(type_name)
    if dtype is None:
        return unread_type(name, type_name, math.prod(shape))
    if is_wrapper(tensor):  # it has no memory of its own to be known by, and may not be sliced
        try:
            unwrapped(tensor)
        except NumstabError as error:
            return unread_tensor(name, str(error).rstrip("."), type_name, math.prod(shape))
        return lazy_entry(name, shape, dtype, partial(_read_wrapped, tensor), id(tensor))
    strides = [step * tensor.element_size() for step in tensor.stride()]
    identity = ((str(tensor.device), tensor.data_ptr()), dtype.name, layout_identity(shape, strides))
    return lazy_entry(name, shape, dtype, partial(flat_range, tensor, convert=as_array), identity)


def _read_wrapped(tensor: Any, start: int, stop: int) -> NDArray[Any]:
    """Read a range of a wrapper tensor.

    It is unwrapped for each read, so that a quantised model is never held whole in full precision.
    """
    return flat_range(unwrapped(tensor), start, stop, as_array)
