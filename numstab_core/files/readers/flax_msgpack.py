"""Reads what `flax.serialization` writes: nested msgpack maps, with each array as an extension.

Unpacking it whole would copy every array, so the library reads all else, and arrays are stepped over.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numstab_core.base.damaged import DamagedError
from numstab_core.base.extras import import_extra
from numstab_core.files import limits
from numstab_core.files.readers.leftovers import FEWEST_BYTES, trailing, unread_bytes
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.nesting import Children, leaves
from numstab_core.files.storage.slices import read_in_parts
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.tensor import Entry, Tensor, VerbatimTensor, lazy_entry, unread_type
from numstab_core.numerics.arrays import DTYPES, UNMEASURED_DTYPES
from numstab_core.results.skipped import Skipped

START = re.compile(rb"(?:[\x81-\x8f]|\xde..)[\xa1-\xbf\xd9][ -~]", re.DOTALL)  # a map whose first key is text
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # of the extensions whose length follows
_FIXED_LENGTHS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_BINARY_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_ARRAY_EXTENSIONS = (1, 3)  # an array, and a NumPy scalar
_CHUNKED = "__msgpack_chunked_array__"  # marks an array of over 1 GiB, stored flat and in parts


@dataclass(frozen=True)
class _Array:
    """An array as the file describes it, not yet checked."""

    shape: Any
    type_name: Any
    data: FileRegion


class _Cursor:
    """Walks a msgpack file from its start, and keeps the position in `at`."""

    def __init__(self, file: FileRegion) -> None:
        self._msgpack = import_extra("msgpack", "flax", "Reading Flax msgpack")
        self._file = file
        self._stream = file.stream()
        self._items = 0
        self.at = 0

    def _unpacked(self, method: str = "unpack") -> Any:
        self._stream.seek(self.at)
        unpacker = self._msgpack.Unpacker(self._stream, read_size=128, max_buffer_size=limits.HEADER_BYTES)
        try:
            value = getattr(unpacker, method)()
        except self._msgpack.UnpackException as error:
            raise DamagedError(f"its msgpack breaks off after byte {self.at:,}") from error
        self.at += unpacker.tell()
        return value

    def _number(self, width: int) -> int:
        self._stream.seek(self._file.part(self.at, width).offset - self._file.offset)
        self.at += width
        return int.from_bytes(self._stream.read(width))

    def value(self, depth: int = 0) -> Any:
        """Read the next value. Maps and lists become dicts, and arrays stay in the file."""
        self._items += 1
        if depth > limits.NESTING or self._items > 8 * limits.TENSORS:
            raise DamagedError("it has more entries, or nests them deeper, than the limit")
        kind = self._number(1)
        if kind in _LENGTH_BYTES | _FIXED_LENGTHS:
            return self._extension(_FIXED_LENGTHS.get(kind) or self._number(_LENGTH_BYTES[kind]))
        if kind in _BINARY_LENGTH_BYTES:
            return self._raw(self._number(_BINARY_LENGTH_BYTES[kind]))
        self.at -= 1
        if kind in _MAPS:
            return {str(self._unpacked()): self.value(depth + 1) for _ in range(self._unpacked("read_map_header"))}
        if kind in _LISTS:
            return {str(index): self.value(depth + 1) for index in range(self._unpacked("read_array_header"))}
        return self._unpacked()

    def _raw(self, length: int) -> Skipped | None:
        self.at += self._file.part(self.at, length).size
        return unread_bytes("", length) if length >= FEWEST_BYTES else None

    def _extension(self, length: int) -> _Array | Skipped | None:
        if self._number(1) not in _ARRAY_EXTENSIONS:
            return self._raw(length)
        end = self.at + length
        self._unpacked("read_array_header")
        shape, type_name = self._unpacked(), self._unpacked()
        size = self._number(_BINARY_LENGTH_BYTES[self._number(1)])
        array = _Array(shape, type_name, self._file.part(self.at, size))
        self.at = end
        return array


def _children(value: Any) -> Children | None:
    if isinstance(value, dict):
        return None if _CHUNKED in value else list(value.items())
    return None if isinstance(value, _Array | Skipped) else ()


def read(file: FileRegion) -> Iterator[Entry]:
    cursor = _Cursor(file)
    for keys, leaf in leaves(cursor.value(), _children, file.path.name):
        name = ".".join(keys)
        if isinstance(leaf, Skipped):
            yield replace(leaf, name=name)
            continue
        if isinstance(leaf, _Array):
            yield _entry(name, leaf)
            continue
        parts: list[Any] = [_entry(name, part) for part in leaf["chunks"].values()]
        shape = whole_numbers(list(leaf["shape"].values()), f"the shape of {name}")
        if not isinstance(parts[0], Tensor | VerbatimTensor):
            yield replace(parts[0], unread=sum(part.unread for part in parts))
        elif sum(part.shape[0] for part in parts) != math.prod(shape):
            raise DamagedError(f"the parts of {name} do not make up its shape")
        else:
            yield lazy_entry(name, shape, parts[0].read(0, 1).dtype, partial(read_in_parts, parts), (file, name))
    yield from trailing(file.after(cursor.at))


def _entry(name: str, array: _Array) -> Entry:
    shape = whole_numbers(array.shape, f"the shape of {name}")
    dtype = (DTYPES | UNMEASURED_DTYPES).get(array.type_name)
    if dtype is None:
        return unread_type(name, str(array.type_name), math.prod(shape))
    if math.prod(shape) * dtype.itemsize != array.data.size:
        raise DamagedError(f"{name} has {array.data.size:,} bytes, which does not fit its shape")
    return stored_tensor(name, array.data, dtype, shape)
