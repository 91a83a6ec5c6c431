"""Reads NumPy's .npy files, alone or as the members of an .npz archive.

`np.load` cannot map the members of an archive, and rejects the `<f1` that `np.save` writes for e5m2.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numstab_core.base.damaged import DamagedError
from numstab_core.files.storage.mapped import Region, row_major, stored_tensor, whole_numbers
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, skipped_type
from numstab_core.numerics.formats import FORMATS, stored_format
from numstab_core.results.run import Skipped

MAGIC = b"\x93NUMPY"

_HEADER_BYTES = 10_000  # NumPy's own limit
_FORMAT_NAMES = {"f8": "fp64", "f4": "fp32", "f2": "fp16", "f1": "fp8_e5m2"}
# np.save keeps only the width of these ml_dtypes types.
_LIKELIEST = {"V2": FORMATS["bf16"], "V1": FORMATS["fp8_e4m3"]}


def read_array(file: Region, options: ReadOptions, name: str = "") -> Entry:
    content = file.map()
    if content[:6] != MAGIC or len(content) < 12:
        raise DamagedError(f"{name or 'it'} does not start with a whole .npy header")
    start = 10 if content[6] == 1 else 12
    length = int.from_bytes(content[8:start], "little")
    if length > _HEADER_BYTES:
        raise DamagedError(f"its header claims {length:,} bytes, and the limit is {_HEADER_BYTES:,}")
    try:
        header = ast.literal_eval(str(file.part(start, length).map(), "latin-1"))
        descriptor, shape, fortran = header["descr"], header["shape"], header["fortran_order"]
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError) as error:
        raise DamagedError("its header is not one that NumPy writes") from error
    data = file.part(start + length, file.size - start - length)
    return array_entry(name, data, descriptor, whole_numbers(shape, "its shape"), bool(fortran), options)


def read_archive(members: dict[str, Region], options: ReadOptions) -> Iterator[Entry]:
    for name, member in members.items():
        if name.lower().endswith(".npy"):
            yield read_array(member, options, name[: -len(".npy")])
        else:
            yield Skipped(name, "not a NumPy array")


def array_entry(
    name: str, data: Region | bytes, descriptor: object, shape: tuple[int, ...], fortran: bool, options: ReadOptions
) -> Entry:
    """An array from its raw bytes and NumPy's description of its type, such as `<f4`."""
    if not isinstance(descriptor, str):
        return skipped_type(name, "structured")
    code, assumption = descriptor.lstrip("<>|="), ""
    if code in _FORMAT_NAMES:
        dtype = stored_format(_FORMAT_NAMES[code]).dtype
    elif code in _LIKELIEST:
        format = next((f for f in options.untyped if f.bits == _LIKELIEST[code].bits), _LIKELIEST[code])
        dtype = format.dtype
        assumption = f"NumPy arrays of type {code} do not record their format, and were read as {format.name}."
        if format not in options.untyped:
            assumption += " If that is assumed wrongly, name the format with the `untyped` option."
    elif code.startswith("O"):
        return Skipped(name, "an array of pickled Python objects, which is never loaded")
    elif re.fullmatch(r"[iu][1248]|b1", code):
        dtype = np.dtype(code)
    else:
        return skipped_type(name, f"complex{8 * int(code[1:])}" if code in ("c8", "c16") else descriptor)
    strides = row_major(shape[::-1])[::-1] if fortran else None
    entry = stored_tensor(name, data, dtype, shape, strides, big_endian=descriptor.startswith(">"))
    return replace(entry, assumption=assumption) if isinstance(entry, Tensor) else entry
