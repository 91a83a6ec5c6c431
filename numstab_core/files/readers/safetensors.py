"""Reads safetensors: eight bytes of length, a JSON header, then raw data.

The library's own NumPy reader copies every tensor and has no fp8.
"""

import json
import math
import re
from collections.abc import Iterator

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers.leftovers import trailing
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.tensor import Entry, Metadata, unread_type
from numstab_core.numerics.arrays import DTYPES, UNMEASURED_DTYPES

START = re.compile(rb".{7}\0\{", re.DOTALL)
DTYPE_OF = {
    code: (DTYPES | UNMEASURED_DTYPES)[name]
    for code, name in {
        "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
        "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
        "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool", "C64": "complex64",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}  # fmt: skip


def read(file: FileRegion) -> Iterator[Entry]:
    length = int.from_bytes(file.read(0, 8), "little")
    if length > limits.HEADER_BYTES:
        raise NumstabError(
            f"{file.path.name} claims a header of {length:,} bytes; the limit is {limits.HEADER_BYTES:,}."
        )
    text = file.part(8, length).read()
    limits.check_count(text.count(b'"data_offsets"'), file.path.name)
    try:
        header = json.loads(text)
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        described = [(name, str(info["dtype"]), info["shape"], info["data_offsets"]) for name, info in header.items()]
        claimed = sum(end - begin for *_, (begin, end) in described)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError("its header is not the JSON that safetensors writes") from error
    data = file.after(8 + length)
    if claimed > data.size:
        raise DamagedError(f"its header lists {claimed:,} bytes of tensors, but {data.size:,} are there")
    if metadata:
        yield Metadata(metadata)
    for name, type_name, sizes, offsets in described:
        shape = whole_numbers(sizes, f"the shape of {name}")
        dtype = DTYPE_OF.get(type_name)
        if dtype is None:
            yield unread_type(name, type_name, math.prod(shape))
            continue
        begin, end = whole_numbers(offsets, f"the position of {name}")
        if end - begin != math.prod(shape) * dtype.itemsize:
            raise DamagedError(
                f"{name} has {end - begin:,} bytes, which does not fit {type_name} of shape {list(shape)}"
            )
        yield stored_tensor(name, data.part(begin, end - begin), dtype, shape)
    yield from trailing(data.after(max((end for *_, (_, end) in described), default=0)))
