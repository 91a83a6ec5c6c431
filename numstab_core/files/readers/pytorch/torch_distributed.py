"""Reads a torch.distributed.checkpoint folder: a pickled `.metadata`, and each rank's pieces as torch.save files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.files import limits
from numstab_core.files.readers.pickled import inert_pickle
from numstab_core.files.readers.pickled.inert_pickle import PickledObject
from numstab_core.files.readers.pytorch import torch_save
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.nesting import prefixed
from numstab_core.files.storage.slices import Slices, read_in_slices
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, VerbatimTensor, lazy_entry
from numstab_core.results.skipped import Skipped

METADATA, DATA_SUFFIX = ".metadata", ".distcp"
MARK = b"torch.distributed.checkpoint"


@dataclass(frozen=True)
class _Piece:
    """The block of a tensor that one rank saved. `corner` is the index of its first element."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]
    data: FileRegion

    def read_entry(self) -> Entry:
        """Read the piece's own header.

        That is put off until it is needed, since a thousand ranks make a million pieces.
        """
        with reading_file(self.data.path.name):
            (entry,) = torch_save.read_nested(self.data, ReadOptions())
            if getattr(entry, "shape", self.shape) != self.shape:  # an entry that was skipped has no shape
                raise DamagedError(f"a piece does not have the shape that {METADATA} gives it")
            return entry


def _pairs(node: PickledObject) -> Iterator[tuple[Any, Any]]:
    return zip(node.pairs[::2], node.pairs[1::2], strict=True)


def _fields(node: PickledObject) -> dict[str, Any]:
    return {key: value for key, value in _pairs(node.state) if isinstance(key, str)}


def _size(node: PickledObject) -> tuple[int, ...]:
    return whole_numbers(node.args[0], "a shape")


def read(file: FileRegion) -> Iterator[Entry]:
    file.check_size(limits.HEADER_BYTES)
    metadata = _fields(inert_pickle.load(file).root)
    neighbour = cache(file.neighbour)
    stored = {}
    objects: list[Entry] = []
    for key, value in _pairs(metadata["storage_data"]):
        index, location = _fields(key), _fields(value)
        data = neighbour(str(location["relative_path"]))
        with reading_file(data.path.name):
            data = data.part(*whole_numbers([location["offset"], location["length"]], "a piece's position"))
            if index.get("offset") is not None:
                stored[str(index["fqn"]), _size(index["offset"])] = data
            else:  # any other object, which may hold arrays
                objects += prefixed(str(index["fqn"]), torch_save.read_nested(data, ReadOptions()))
    described = ((name, info) for name, info in _pairs(metadata["state_dict_metadata"]) if "Tensor" in info.name)
    entries = (_tensor(str(name), _fields(info), stored) for name, info in described)
    return within_view_limit(chain(entries, objects), sum(region.size for region in stored.values()), file.path.name)


def _tensor(name: str, info: dict[str, Any], stored: dict[tuple[str, tuple[int, ...]], FileRegion]) -> Entry:
    shape = _size(info["size"])
    spans = [(_size(chunk["offsets"]), _size(chunk["sizes"])) for chunk in map(_fields, info["chunks"].items)]
    if 0 in shape:
        return Skipped(name, f"empty: its shape is {list(shape)}")
    pieces = tuple(
        _Piece(corner, size, stored[name, corner])
        for corner, size in dict(span for span in spans if 0 not in span[1]).items()
    )
    inside = all(
        start + length <= end
        for piece in pieces
        for start, length, end in zip(piece.corner, piece.shape, shape, strict=True)
    )
    if not inside or sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        raise DamagedError(f"the pieces of {name} do not make up its shape, {list(shape)}")
    first = pieces[0].read_entry()
    if not isinstance(first, Tensor | VerbatimTensor):
        is_known = isinstance(first, Skipped) and not first.unread
        return Skipped(name, getattr(first, "reason", "not a tensor"), unread=0 if is_known else math.prod(shape))
    dtype = first.format.dtype if isinstance(first, Tensor) else first.dtype
    return lazy_entry(name, shape, dtype, partial(read_in_slices, shape, partial(_read, pieces, dtype)), pieces)


def _read(pieces: tuple[_Piece, ...], dtype: np.dtype[Any], slices: Slices) -> NDArray[Any]:
    """Assemble a block from the pieces that overlap it.

    The block is one run of the tensor's elements, so what a piece has of it is one run of the piece's.
    """
    low, high = (np.array([getattr(axis, end) for axis in slices], np.int64) for end in ("start", "stop"))
    values = np.zeros(high - low, dtype)
    for piece in pieces:
        start = np.maximum(low, piece.corner).astype(int)
        stop = np.minimum(high, np.add(piece.corner, piece.shape)).astype(int)
        if (start < stop).all():
            entry: Any = piece.read_entry()
            first = int(np.ravel_multi_index(tuple(start - piece.corner), piece.shape)) if slices else 0
            with reading_file(piece.data.path.name):
                overlap = entry.read(first, first + int(np.prod(stop - start)))
                values[tuple(map(slice, start - low, stop - low))] = overlap.reshape(stop - start)
    return values
