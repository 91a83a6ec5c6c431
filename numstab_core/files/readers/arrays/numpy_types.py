"""Makes an entry from an array's raw bytes and NumPy's description of its type, such as `<f4`."""

import math
import re
from dataclasses import replace

import numpy as np

from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.stored import row_major, stored_tensor
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, unread_type
from numstab_core.numerics.formats import FORMATS, stored_format

_FORMAT_NAMES = {"f8": "fp64", "f4": "fp32", "f2": "fp16", "f1": "fp8_e5m2"}
# np.save keeps only the width of these ml_dtypes types.
_LIKELIEST = {"V2": FORMATS["bf16"], "V1": FORMATS["fp8_e4m3"]}


def column_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return row_major(shape[::-1])[::-1]


def array_entry(
    name: str,
    data: FileRegion | bytes,
    descriptor: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    options: ReadOptions,
) -> Entry:
    code = descriptor.lstrip("<>|=")
    assumption = ""
    if code in _FORMAT_NAMES:
        dtype = stored_format(_FORMAT_NAMES[code]).dtype
    elif code in _LIKELIEST:
        format = next((named for named in options.untyped if named.bits == _LIKELIEST[code].bits), _LIKELIEST[code])
        dtype = format.dtype
        assumption = f"NumPy arrays of type {code} do not record their format, and were read as {format.name}."
        if format not in options.untyped:
            assumption += " If that is assumed wrongly, name the format with the `untyped` option."
    elif re.fullmatch(r"[iu][1248]|b1", code):
        dtype = np.dtype(code)
    else:
        return unread_type(
            name, f"complex{8 * int(code[1:])}" if code in ("c8", "c16") else descriptor, math.prod(shape)
        )
    entry = stored_tensor(name, data, dtype, shape, strides, big_endian=descriptor.startswith(">"))
    return replace(entry, assumption=assumption) if isinstance(entry, Tensor) else entry
