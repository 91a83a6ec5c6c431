"""Packs a step's rows into an Arrow batch.

Arrow's own conversion from Python objects imports pandas, which would be a third of a first recorder's start-up.
"""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from numstab_core.results.schema import INTEGER, INTEGERS, REAL, TEXT


def pack(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    """A column that a row lacks is NaN, 0 or empty there, which is how a null would be read."""
    return pa.record_batch([_column([row.get(field.name) for row in rows], field.type) for field in schema], schema)


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    children = None
    buffers: list[Any]
    if kind == REAL:
        buffers = [np.array(values, np.float64)]
    elif kind == INTEGER:
        buffers = [np.array([value or 0 for value in values], np.int64)]
    elif kind == TEXT:
        texts = [(value or "").encode() for value in values]
        buffers = [_offsets(texts), b"".join(texts)]
    elif kind == INTEGERS:
        lists = [() if value is None else value for value in values]
        buffers, children = [_offsets(lists)], [_column(list(chain.from_iterable(lists)), INTEGER)]
    else:
        buffers = [np.packbits(np.array(values, bool), bitorder="little")]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)], children=children)


def _offsets(items: list[Any]) -> Any:
    return np.cumsum([0, *map(len, items)], dtype=np.int32)
