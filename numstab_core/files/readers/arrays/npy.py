"""Reads NumPy's .npy files, alone or as the members of an .npz archive.

`np.load` reads an archive's members whole, unpickles objects, and rejects the `<f1` that `np.save` writes for e5m2.
"""

import ast
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from numstab_core.base.damaged import DamagedError
from numstab_core.files.readers import leftovers
from numstab_core.files.readers.arrays.numpy_types import array_entry, column_major
from numstab_core.files.readers.pickled import plain_pickle
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.nesting import prefixed
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, unread_type

MAGIC = b"\x93NUMPY"

_HEADER_BYTES = 10_000  # NumPy's own limit


def read_first(file: FileRegion, options: ReadOptions) -> tuple[list[Entry], FileRegion]:
    """What one call of `np.save` wrote, and the rest of the file. An array of objects may hold many tensors."""
    unverified = replace(file, checksum=None)  # a tensor's member is verified when its values are read
    head = unverified.read(0, 12)
    if not head.startswith(MAGIC) or len(head) < 12:
        raise DamagedError("an array does not start with a whole .npy header")
    start = 10 if head[6] == 1 else 12
    length = int.from_bytes(head[8:start], "little")
    if length > _HEADER_BYTES:
        raise DamagedError(f"its header claims {length:,} bytes, and the limit is {_HEADER_BYTES:,}")
    text = unverified.part(start, length).read().decode("latin-1")
    data = file.after(start + length)
    try:
        header = ast.literal_eval(text)
        descriptor, shape, fortran = header["descr"], header["shape"], header["fortran_order"]
        dtype = np.lib.format.descr_to_dtype(cast("Any", "u1") if descriptor == "<f1" else descriptor)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError) as error:
        raise DamagedError("its header is not one that NumPy writes") from error
    if dtype.hasobject or dtype.kind == "T":
        return plain_pickle.read_first(data, options)
    shape = whole_numbers(shape, "its shape")
    if isinstance(descriptor, str):
        entry = array_entry("", data, descriptor, shape, column_major(shape) if fortran else None, options)
    else:
        floats = sum(math.prod(dtype[name].shape) for name in dtype.names or () if dtype[name].base.kind in "fcV")
        entry = unread_type("", "structured", floats * math.prod(shape))
    if not isinstance(entry, Tensor):
        file.verify()
    return [entry], data.after(math.prod(shape) * dtype.itemsize)


def read_named(file: FileRegion, options: ReadOptions, name: str) -> list[Entry]:
    """Read one .npy file that lies inside another file, and give its entries this name."""
    entries, rest = read_first(file, options)
    return prefixed(name, (*entries, *leftovers.trailing(rest)))


def read_archive(members: dict[str, FileRegion], options: ReadOptions) -> Iterator[Entry]:
    for name, member in members.items():
        if name.lower().endswith(".npy"):
            yield from read_named(member, options, name[: -len(".npy")])
        else:
            yield leftovers.other_member(name, member)
