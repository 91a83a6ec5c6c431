"""Reads GGUF through the gguf library, and dequantises a range of blocks at a time."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import extra_library
from numstab_core.files import limits
from numstab_core.files.storage.mapped import Region, stored_tensor, whole_numbers
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, Quantised, Tensor, skipped_type
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.numerics.scaled_formats import parse_scaled

MAGIC = b"GGUF"


def _library() -> Any:
    return extra_library("gguf", "gguf", "Reading GGUF")


def _header(file: Region) -> Any:
    gguf, content = _library(), file.map()

    class Reader(gguf.GGUFReader):  # type: ignore[misc, name-defined]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            """The library's own reads short without saying so."""
            file.part(int(offset), int(count) * np.dtype(dtype).itemsize)
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Steps over arrays. The library would make objects of a whole vocabulary, which takes many seconds."""
            if kind != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, kind)
            item, count, end = self._get(start, np.uint32)[0], int(self._get(start + 4, np.uint64)[0]), start + 12
            if item in self.gguf_scalar_to_np:
                return 12 + count * np.dtype(self.gguf_scalar_to_np[item]).itemsize, [], [], [kind]
            for _ in range(count):
                is_text = item == gguf.GGUFValueType.STRING
                end += (
                    8 + int.from_bytes(content[end : end + 8], "little")
                    if is_text
                    else self._get_field_parts(end, item)[0]
                )
                if end > min(file.size, limits.HEADER_BYTES):
                    raise DamagedError(f"its header runs past its end, or the limit of {limits.HEADER_BYTES:,} bytes")
            return end - start, [], [], [kind]

    if bytes(content[4:6]) == b"\0\0":
        raise NumstabError(f"{file.path.name} is big-endian. Run gguf-convert-endian on it first.")
    limits.check_count(max(np.frombuffer(file.part(8, 16).map(), "<u8")), file.path.name)
    with np.errstate(over="raise"):
        return Reader(file.path)


def read(file: Region) -> Iterator[Entry]:
    return within_view_limit((_entry(file, found) for found in _header(file).tensors), file.size, file.path.name)


def _entry(file: Region, found: Any) -> Entry:
    name, kind, gguf = found.name, found.tensor_type.name, _library()
    shape = whole_numbers(found.shape.tolist()[::-1], f"the shape of {name}")
    data, (length, width) = file.part(found.data_offset, found.n_bytes), gguf.GGML_QUANT_SIZES[found.tensor_type]
    if length == 1 or not math.prod(shape):
        return stored_tensor(name, data, FORMATS["bf16"].dtype if kind == "BF16" else found.data.dtype, shape)
    try:
        gguf.dequantize(np.zeros(width, np.uint8), found.tensor_type)
    except NotImplementedError:
        return skipped_type(name, kind)
    bits = max(int(re.findall(r"\d", kind)[0]), 2)
    like = parse_scaled(kind if kind.endswith("FP4") else f"int{bits}:group32")
    read = partial(_read, data, int(found.tensor_type))
    return Tensor(name, shape, FP32, read, data, quantised=Quantised(kind, like, data.size))


def _read(data: Region, kind: int, start: int, stop: int) -> NDArray[Any]:
    gguf = _library()
    length, width = gguf.GGML_QUANT_SIZES[kind]
    first, last = start // length, -(-stop // length)
    with np.errstate(all="ignore"):
        blocks = np.frombuffer(data.map()[first * width : last * width], np.uint8)
        values: NDArray[Any] = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))
    return values[start - first * length : stop - first * length]
