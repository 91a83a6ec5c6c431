"""Reads safetensors: eight bytes of length, a JSON header, then raw data.

The library's own NumPy reader copies every tensor and has no fp8.
"""

import json
import math
from collections.abc import Iterator

from numstab_core.files import limits
from numstab_core.files.mapped import DamagedError, Region, stored_tensor, whole_numbers
from numstab_core.files.tensor import Entry, skipped_type
from numstab_core.numerics.errors import NumstabError
from numstab_core.numerics.formats import stored_format

FORMAT_NAMES = {
    "F64": "fp64",
    "F32": "fp32",
    "F16": "fp16",
    "BF16": "bf16",
    "F8_E4M3": "fp8_e4m3",
    "F8_E5M2": "fp8_e5m2",
    "F8_E4M3FNUZ": "fp8_e4m3fnuz",
    "F8_E5M2FNUZ": "fp8_e5m2fnuz",
}


def read(file: Region) -> Iterator[Entry]:
    length = int.from_bytes(file.map()[:8], "little")
    if length > limits.HEADER_BYTES:
        raise NumstabError(
            f"{file.path.name} claims a header of {length:,} bytes; the limit is {limits.HEADER_BYTES:,}."
        )
    try:
        header = json.loads(bytes(file.part(8, length).map()))
        header.pop("__metadata__", None)
        described = [
            (name, str(about["dtype"]), about["shape"], about["data_offsets"]) for name, about in header.items()
        ]
        claimed = sum(end - begin for *_, (begin, end) in described)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError("its header is not the JSON that safetensors writes") from error
    data = file.part(8 + length, file.size - 8 - length)
    if claimed > data.size:
        raise DamagedError(f"its header lists {claimed:,} bytes of tensors, but {data.size:,} are there")
    for name, type_name, sizes, offsets in described:
        if type_name not in FORMAT_NAMES:
            yield skipped_type(name, type_name)
            continue
        format, shape = stored_format(FORMAT_NAMES[type_name]), whole_numbers(sizes, f"the shape of {name}")
        begin, end = whole_numbers(offsets, f"the position of {name}")
        if end - begin != math.prod(shape) * format.bits // 8:
            raise DamagedError(
                f"{name} has {end - begin:,} bytes, which does not fit {type_name} of shape {list(shape)}"
            )
        yield stored_tensor(name, data.part(begin, end - begin), format, shape)
