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
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError, reading_file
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
ALIGNMENT, DEFAULT_ALIGNMENT = "general.alignment", 32
SUFFIX = ".gguf"

_VERSIONS = (2, 3)
# The types of a header's values, by their codes.
_STRING, _ARRAY = 8, 9
NUMBER_TYPES = {
    code: np.dtype(name)
    for code, name in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "u1 i1 u2 i2 u4 i4 f4 ? u8 i8 f8".split(), strict=True)
}

GgufMetadata = dict[str, Any]  # text, lists of text, and NumPy's numbers and arrays, which keep the file's types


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

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(*self.numbers("IQ"))
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> Any:
        if kind in NUMBER_TYPES:
            return np.frombuffer(self.take(count * NUMBER_TYPES[kind].itemsize), NUMBER_TYPES[kind])
        if kind == _STRING:
            return [self.text().decode(errors="replace") for _ in range(count)]
        if kind == _ARRAY:
            return [self.value(kind) for _ in range(count)]
        raise DamagedError(f"its header has a value of unknown type {kind}")

    def metadata(self, name: str) -> tuple[GgufMetadata, int]:
        """Read the header of the file `name` up to its tensors. Returns its metadata, and how many tensors follow."""
        _, version, tensor_count, key_count = self.numbers("IIQQ")
        if version and not version & 0xFFFF:
            raise NumstabError(f"{name} is big-endian. Run gguf-convert-endian on it first.")
        if version not in _VERSIONS:
            raise NumstabError(f"{name} is of GGUF version {version}, which is not supported. numstab reads 2 and 3.")
        limits.check_count(max(tensor_count, key_count), name)
        return {self.value(_STRING): self.value(*self.numbers("I")) for _ in range(key_count)}, tensor_count

    def tensor(self) -> _TensorInfo:
        name = self.text().decode()
        (rank,) = self.numbers("I")
        shape = whole_numbers(self.numbers(f"{rank}Q")[::-1], f"the shape of {name}")
        kind, offset = self.numbers("IQ")
        return _TensorInfo(name, shape, kind, offset)


def _library() -> Any:
    return import_extra("gguf", "gguf", "Reading GGUF")


def read_metadata(path: Path) -> GgufMetadata:
    """All of a GGUF file's settings, with its vocabulary."""
    with reading_file(path.name):
        metadata, _ = _Header(FileRegion.whole(path)).metadata(path.name)
    return metadata


def read(file: FileRegion) -> Iterator[Entry]:
    header = _Header(file)
    name = file.path.name
    metadata, tensor_count = header.metadata(name)
    settings = layout_settings(metadata)
    alignment = int(metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT))
    if alignment.bit_count() != 1:
        raise DamagedError(f"its alignment, {alignment}, is not a power of two")
    infos = [header.tensor() for _ in range(tensor_count)]
    start = header.position + -header.position % alignment
    entries = within_view_limit((_entry(file, start, info) for info in infos), file.size, name)
    return chain(entries, [Metadata(settings)] if settings else [])


def layout_settings(metadata: GgufMetadata) -> dict[str, str]:
    """The architecture and its sizes, as text. They are what it takes to undo llama.cpp's layout of the tensors."""
    if ARCHITECTURE not in metadata:
        return {}
    architecture = str(metadata[ARCHITECTURE])
    sizes = {key: value for key, value in metadata.items() if isinstance(value, np.integer)}
    return {ARCHITECTURE: architecture} | {key: str(sizes[key]) for key in sizes if key.startswith(f"{architecture}.")}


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
        # F32, I8 and the like are NumPy's f4 and i1. An empty quantised tensor may have any type.
        is_numpy_type = block_values == 1 and kind.name != "BF16"
        dtype = f"{kind.name[0].lower()}{block_bytes}" if is_numpy_type else FORMATS["bf16"].dtype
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
