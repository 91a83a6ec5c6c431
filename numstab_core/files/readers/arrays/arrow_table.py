"""Reads Parquet and Feather through pyarrow. Each column of floats, or of lists of floats, is a tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from numstab_core.base.damaged import DamagedError
from numstab_core.files import limits
from numstab_core.files.storage.mapped import FileRegion, scratch_regions
from numstab_core.files.storage.slices import read_in_parts
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.unpacking import UnpackBudget
from numstab_core.files.tensor import Entry, ReadOptions, lazy_entry, unread_type

PARQUET_MAGIC, FEATHER_MAGIC = b"PAR1", b"ARROW1"
SUFFIXES = (".parquet", ".feather")
_BATCH_VALUES = 1 << 22
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


@dataclass
class _Column:
    """What the batches have shown of a column, or of one field of a column of records."""

    type: Any
    count: int = 0
    lengths: list[set[int]] = field(default_factory=list)  # of its lists, at each depth
    pieces: list[int] = field(default_factory=list)  # which regions of the scratch file hold it


def read(file: FileRegion, options: ReadOptions) -> Iterator[Entry]:
    """Read a table's columns.

    They are encoded or compressed, so they are unpacked into a scratch file a batch at a time.
    """
    columns: dict[tuple[int, str], _Column] = {}
    room = UnpackBudget(file.path.name)
    rows = 0

    def pieces(batches: Iterable[tuple[Any, float]]) -> Iterator[list[Any]]:
        nonlocal rows
        written = 0
        for batch, done in batches:
            options.progress(done, f"Unpacking {file.path.name}")
            batch.validate(full=True)
            room.take(batch.nbytes)
            rows += batch.num_rows
            for position, (name, array) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
                for path, values, lengths in _innermost(name, array, []):
                    column = columns.setdefault((position, path), _Column(values.type, 0, [set() for _ in lengths]))
                    column.count += len(values)
                    column.lengths = [old | new for old, new in zip(column.lengths, lengths, strict=True)]
                    if pa.types.is_floating(values.type) and len(values):
                        column.pieces.append(written)
                        written += 1
                        yield [values.to_numpy(zero_copy_only=False)]  # null becomes NaN, which pandas writes as null

    if not file.read(max(file.size - 8, 0)).endswith((PARQUET_MAGIC, FEATHER_MAGIC)):
        raise DamagedError("the footer at its end is missing")
    is_parquet = file.read(0, len(PARQUET_MAGIC)) == PARQUET_MAGIC
    regions = scratch_regions(file.path.name, pieces(_parquet_batches(file) if is_parquet else _feather_batches(file)))
    for (_, name), column in columns.items():
        yield _entry(name, column, rows, [regions[index] for index in column.pieces])


def _parquet_batches(file: FileRegion) -> Iterator[tuple[Any, float]]:
    """Yield each batch of rows, with the share of the file that is done."""
    from pyarrow import parquet  # imported here, as it takes longer than a small scan

    table = parquet.ParquetFile(file.stream(), pre_buffer=False, page_checksum_verification=True)
    metadata = table.metadata
    limits.check_count(metadata.num_columns, file.path.name)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    UnpackBudget(file.path.name).take(2 * values)  # which they would fill even in fp16
    rows = 0
    for batch in table.iter_batches(max(_BATCH_VALUES * metadata.num_rows // max(values, 1), 1), use_threads=False):
        rows += batch.num_rows
        yield batch, min(rows / max(metadata.num_rows, 1), 1)


def _feather_batches(file: FileRegion) -> Iterator[tuple[Any, float]]:
    table = pa.ipc.open_file(file.stream(), options=pa.ipc.IpcReadOptions(use_threads=False))
    for index in range(table.num_record_batches):
        yield table.get_batch(index), (index + 1) / table.num_record_batches


def _innermost(name: str, array: Any, lengths: list[set[int]]) -> Iterator[tuple[str, Any, list[set[int]]]]:
    """The flat values inside lists and records, each with the lengths of the lists around them."""
    if isinstance(array, pa.ExtensionArray):
        yield from _innermost(name, array.storage, lengths)
    elif isinstance(array, pa.DictionaryArray):
        yield from _innermost(name, array.dictionary_decode(), lengths)
    elif isinstance(array, pa.StructArray):
        for part, values in zip(array.type, array.flatten(), strict=True):
            yield from _innermost(f"{name}.{part.name}", values, lengths)
    elif isinstance(array, _LISTS) and not pa.types.is_map(array.type):
        list_lengths = set(array.value_lengths().fill_null(0).unique().to_pylist())
        yield from _innermost(name, array.flatten(), [*lengths, list_lengths])
    else:
        yield name, array, lengths


def _entry(name: str, column: _Column, rows: int, regions: list[FileRegion]) -> Entry:
    if not regions:
        return unread_type(name, str(column.type), column.count)
    dtype = np.dtype(f"f{column.type.bit_width // 8}")
    shape = (rows, *(max(lengths) for lengths in column.lengths))
    shape = shape if math.prod(shape) == column.count else (column.count,)  # lists of several lengths are joined
    parts = [stored_tensor(name, region, dtype, (region.size // dtype.itemsize,)) for region in regions]
    return lazy_entry(name, shape, dtype, partial(read_in_parts, parts), regions[0])
