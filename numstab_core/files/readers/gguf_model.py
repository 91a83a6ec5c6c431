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
from numstab_core.base.extras import import_extra
from numstab_core.files import limits
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, Metadata, QuantisedStorage, Tensor
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.numerics.scaled.targets import GGML_FORMATS, parse_scaled
from numstab_core.results.skipped import Skipped

MAGIC = b"GGUF"
ARCHITECTURE = "general.architecture"

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
# The types of a header's values, by their codes.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class _TensorInfo(NamedTuple):
    """What the header says of one tensor. `kind` is the code of its GGML type."""

    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int


class _Header:
    """Reads a header's fields one after another, within the limit on its size."""

    def __init__(self, file: FileRegion) -> None:
        self._stream = file.stream()
        self._end = min(file.size, limits.HEADER_BYTES)
        self.position = 0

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

    def tensor(self) -> _TensorInfo:
        name = self.text().decode()
        (rank,) = self.numbers("I")
        shape = whole_numbers(self.numbers(f"{rank}Q")[::-1], f"the shape of {name}")
        kind, offset = self.numbers("IQ")
        return _TensorInfo(name, shape, kind, offset)


def _library() -> Any:
    return import_extra("gguf", "gguf", "Reading GGUF")


def read(file: FileRegion) -> Iterator[Entry]:
    header = _Header(file)
    name = file.path.name
    alignment = _DEFAULT_ALIGNMENT
    _, version, tensor_count, setting_count = header.numbers("IIQQ")
    if version and not version & 0xFFFF:
        raise NumstabError(f"{name} is big-endian. Run gguf-convert-endian on it first.")
    if version not in _VERSIONS:
        raise NumstabError(f"{name} is of GGUF version {version}, which is not supported. numstab reads 2 and 3.")
    limits.check_count(max(tensor_count, setting_count), name)
    settings = {}  # what it takes to undo the layout of llama.cpp
    for _ in range(setting_count):
        key = header.text()
        (kind,) = header.numbers("I")
        if (key, kind) == (b"general.alignment", _UINT32):
            (alignment,) = header.numbers("I")
        elif (key, kind) == (ARCHITECTURE.encode(), _STRING):
            settings[ARCHITECTURE] = header.text().decode()
        elif kind == _UINT32 and b".attention.head_count" in key:
            settings[key.decode()] = str(header.numbers("I")[0])
        else:
            header.skip(kind)
    if alignment.bit_count() != 1:
        raise DamagedError(f"its alignment, {alignment}, is not a power of two")
    infos = [header.tensor() for _ in range(tensor_count)]
    start = header.position + -header.position % alignment
    entries = within_view_limit((_entry(file, start, info) for info in infos), file.size, name)
    return chain(entries, [Metadata(settings)] if settings else [])


def _entry(file: FileRegion, start: int, info: _TensorInfo) -> Entry:
    """Make a tensor's entry. `start` is where the file's data begins."""
    name, shape, code, offset = info
    gguf = _library()
    size = math.prod(shape)
    if code not in gguf.GGML_QUANT_SIZES:
        return _unsupported(name, str(code), size)
    kind = gguf.GGMLQuantizationType(code)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[code]
    if (shape and shape[-1] % block_values) or size % block_values:
        raise DamagedError(f"the rows of {name} are not whole blocks of {block_values}")
    data = file.part(start + offset, size // block_values * block_bytes) if size else b""
    if block_values == 1 or not size:
        dtype = (
            FORMATS["bf16"].dtype if kind.name == "BF16" or block_values > 1 else f"{kind.name[0].lower()}{block_bytes}"
        )
        return stored_tensor(name, data, np.dtype(dtype), shape)
    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
    except NotImplementedError:
        return _unsupported(name, kind.name, size)
    assert isinstance(data, FileRegion)
    bits = max(int(re.findall(r"\d", kind.name)[0]), 2)
    is_known = kind.name in GGML_FORMATS or kind.name.endswith("FP4")
    like = parse_scaled(kind.name if is_known else f"int{bits}:group32")
    quantised = QuantisedStorage(kind.name, like, data.size)
    return Tensor(name, shape, FP32, read=partial(_read, data, code), identity=data, quantised=quantised)


def _unsupported(name: str, kind: str, size: int) -> Skipped:
    reason = f"its GGUF type ({kind}) is not supported by the gguf library here; `pip install -U gguf` may add it"
    return Skipped(name, reason, unread=size)


def _read(data: FileRegion, kind: int, start: int, stop: int) -> NDArray[Any]:
    """Dequantise the blocks that hold the elements `start` to `stop`, and return those elements."""
    gguf = _library()
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    first, last = start // block_values, -(-stop // block_values)
    with np.errstate(all="ignore"):
        blocks = np.frombuffer(data.read(first * block_bytes, last * block_bytes), np.uint8)
        values: NDArray[Any] = gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))
    return values[start - first * block_values : stop - first * block_values]
