"""Makes entries of the NumPy arrays, and the lists of floats, that a pickle describes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numstab_core.files.readers.arrays.numpy_types import array_entry, column_major
from numstab_core.files.readers.leftovers import FEWEST_NUMBERS
from numstab_core.files.readers.pickled.inert_pickle import PickledObject, bytes_in, short_name
from numstab_core.files.storage.mapped import whole_numbers
from numstab_core.files.storage.stored import row_major, stored_tensor
from numstab_core.files.tensor import Entry, ReadOptions, unread_tensor, unread_type
from numstab_core.numerics.arrays import DTYPES

_MAKERS = {"_reconstruct", "_frombuffer", "_mareconstruct"}
OTHER_ARRAYS = ("array.array", "array._array_reconstructor", "pyarrow.lib._restore_array")


def is_array(node: PickledObject) -> bool:
    return short_name(node) in _MAKERS and "numpy" in node.name and bool(node.args)


def objects_in(array: PickledObject) -> list[Any] | None:
    """The elements of an array of Python objects, and None for any other array."""
    data = array.state[4] if isinstance(array.state, tuple) else None
    return data.items if data and short_name(data) == "list" else None


def array(name: str, node: PickledObject, options: ReadOptions) -> Entry:
    """Make the entry for a pickled NumPy array of numbers."""
    if short_name(node) == "_frombuffer":  # pickle protocol 5
        data, dtype, shape, order, *axes = node.args
    else:
        _, shape, dtype, fortran, data, *_ = node.state
        axes = []
        order = "F" if fortran is True else "C"
    shape = whole_numbers(shape, f"the shape of {name}")
    strides = column_major(shape) if order == "F" else row_major(shape)
    if order == "K":  # the shape is in the order of memory
        shape, strides = (tuple(sizes[axis] for axis in axes[0]) for sizes in (shape, strides))
    code = dtype.args[0]
    _, byte_order, _, fields, *_ = dtype.state
    content = bytes_in(data) or b""
    if fields:
        return unread_type(name, "structured", math.prod(shape))
    if isinstance(code, str):
        return array_entry(name, content, byte_order + code, shape, strides, options)
    type_name = short_name(code)
    if type_name in DTYPES:  # ml_dtypes pickles the type itself
        return stored_tensor(name, content, DTYPES[type_name], shape, strides)
    return unread_type(name, type_name, math.prod(shape))


def other_array(name: str, node: PickledObject) -> Entry:
    """Make the entry for an array of Python's or Arrow's.

    It is not read, and counts as unknown if it may hold floats.
    """
    if node.name.startswith("array."):
        code = next(argument for argument in node.args if isinstance(argument, str))
        type_name = "float" if code in "fd" else "int64"
        count = 1
    else:
        kind, count, *_ = node.args[0]
        type_name = kind.args[0] if short_name(kind) == "type_for_alias" else short_name(kind)
    return unread_tensor(name, f"an array of {node.name.partition('.')[0]}'s; save it as NumPy's", type_name, count)


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    if short_name(value) == "scalar" and value.args[0].args[0] in ("f2", "f4", "f8"):  # of NumPy
        byte_order, code = value.args[0].state[1], value.args[0].args[0]
        dtype = byte_order + code
        content = bytes_in(value.args[1])
        return float(np.frombuffer(content, dtype)[0]) if isinstance(content, bytes) else None
    return None


def _as_row(item: Any) -> Sequence[Any]:
    if isinstance(item, tuple):
        return item
    return item.items if short_name(item) == "list" else [item]


def floats_in(items: Sequence[Any]) -> list[float]:
    """The floats among a list's items, or among those of its short rows, if there are enough to be data."""
    rows = map(_as_row, items)
    numbers = (_number(value) for row in rows if len(row) < FEWEST_NUMBERS for value in row)
    floats = [number for number in numbers if number is not None]
    return floats if len(floats) >= FEWEST_NUMBERS else []


def float_list(name: str, floats: list[float]) -> Entry:
    return stored_tensor(name, np.array(floats, "<f8").tobytes(), np.dtype(np.float64), (len(floats),))
