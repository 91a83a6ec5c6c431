"""Reads GGUF, and dequantises a range of blocks at a time through the gguf library.

The header is parsed here. The library's reader maps the file, takes many seconds over a vocabulary, and gives up on
the whole file at one type that it does not know.
"""

import math
import re
import struct
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import extra_library
from numstab_core.files import limits
from numstab_core.files.storage.mapped import Region, whole_numbers
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, Metadata, Quantised, Tensor
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.numerics.scaled.targets import parse_scaled
from numstab_core.results.run import Skipped

MAGIC = b"GGUF"
ARCHITECTURE = "general.architecture"

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
# The types of a header's values, by their codes.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class _Listed(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int


class _Header:
    def __init__(self, file: Region) -> None:
        self._stream, self._end, self.position = file.stream(), min(file.size, limits.HEADER_BYTES), 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._end:
            raise DamagedError(f"its header runs past its end, or the limit of {limits.HEADER_BYTES:,} bytes")
        return self._stream.read(size)

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> bytes:
        return self.take(int.from_bytes(self.take(8), "little"))

    def skip(self, kind: int, count: int = 1) -> None:
        if kind in _WIDTHS:
            self.take(count * _WIDTHS[kind])
        elif kind == _STRING:
            for _ in range(count):
                self.text()
        elif kind == _ARRAY:
            for _ in range(count):
                self.skip(*self.numbers("IQ"))
        else:
            raise DamagedError(f"its header has a value of unknown type {kind}")

    def tensor(self) -> _Listed:
        name, (rank,) = self.text().decode(), self.numbers("I")
        shape = whole_numbers(self.numbers(f"{rank}Q")[::-1], f"the shape of {name}")
        return _Listed(name, shape, *self.numbers("IQ"))


def _library() -> Any:
    return extra_library("gguf", "gguf", "Reading GGUF")


def read(file: Region) -> Iterator[Entry]:
    header, name, alignment = _Header(file), file.path.name, _DEFAULT_ALIGNMENT
    _, version, tensors, settings = header.numbers("IIQQ")
    if version and not version & 0xFFFF:
        raise NumstabError(f"{name} is big-endian. Run gguf-convert-endian on it first.")
    if version not in _VERSIONS:
        raise NumstabError(f"{name} is of GGUF version {version}, which is not supported. numstab reads 2 and 3.")
    limits.check_count(max(tensors, settings), name)
    kept = {}  # what it takes to undo the layout of llama.cpp
    for _ in range(settings):
        key, (kind,) = header.text(), header.numbers("I")
        if (key, kind) == (b"general.alignment", _UINT32):
            (alignment,) = header.numbers("I")
        elif (key, kind) == (ARCHITECTURE.encode(), _STRING):
            kept[ARCHITECTURE] = header.text().decode()
        elif kind == _UINT32 and b".attention.head_count" in key:
            kept[key.decode()] = str(header.numbers("I")[0])
        else:
            header.skip(kind)
    if alignment.bit_count() != 1:
        raise DamagedError(f"its alignment, {alignment}, is not a power of two")
    listed = [header.tensor() for _ in range(tensors)]
    start = header.position + -header.position % alignment
    entries = within_view_limit((_entry(file, start, *found) for found in listed), file.size, name)
    return chain(entries, [Metadata(kept)] if kept else [])


def _entry(file: Region, start: int, name: str, shape: tuple[int, ...], code: int, offset: int) -> Entry:
    gguf, size = _library(), math.prod(shape)
    if code not in gguf.GGML_QUANT_SIZES:
        return _unsupported(name, str(code), size)
    kind, (length, width) = gguf.GGMLQuantizationType(code), gguf.GGML_QUANT_SIZES[code]
    if (shape and shape[-1] % length) or size % length:
        raise DamagedError(f"the rows of {name} are not whole blocks of {length}")
    data = file.part(start + offset, size // length * width) if size else b""
    if length == 1 or not size:
        dtype = FORMATS["bf16"].dtype if kind.name == "BF16" or length > 1 else f"{kind.name[0].lower()}{width}"
        return stored_tensor(name, data, np.dtype(dtype), shape)
    try:
        gguf.dequantize(np.zeros(width, np.uint8), kind)
    except NotImplementedError:
        return _unsupported(name, kind.name, size)
    assert isinstance(data, Region)
    bits = max(int(re.findall(r"\d", kind.name)[0]), 2)
    like = parse_scaled(kind.name if kind.name.endswith("FP4") else f"int{bits}:group32")
    return Tensor(name, shape, FP32, partial(_read, data, code), data, quantised=Quantised(kind.name, like, data.size))


def _unsupported(name: str, kind: str, size: int) -> Skipped:
    reason = f"its GGUF type ({kind}) is not supported by the gguf library here; `pip install -U gguf` may add it"
    return Skipped(name, reason, unread=size)


def _read(data: Region, kind: int, start: int, stop: int) -> NDArray[Any]:
    gguf = _library()
    length, width = gguf.GGML_QUANT_SIZES[kind]
    first, last = start // length, -(-stop // length)
    with np.errstate(all="ignore"):
        blocks = np.frombuffer(data.read(first * width, last * width), np.uint8)
        values: NDArray[Any] = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))
    return values[start - first * length : stop - first * length]
