"""The bytes of a .numstab file: an Arrow IPC stream. See docs/files.md.

The schema's metadata holds the format version. A batch's own metadata may hold a JSON object, and later
keys replace earlier ones, so a writer can append rows and revise its conclusions without seeking.
"""

import json
import uuid
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from numstab_core.numerics.errors import NumstabError
from numstab_core.results.table import SCHEMA, from_arrow, to_arrow

VERSION = 1
SUFFIX = ".numstab"
MAGIC = b"\xff\xff\xff\xff"  # Arrow's continuation marker

_VERSION_KEY, _HEADER_KEY = b"numstab.version", b"numstab.run"
_BATCH_ROWS = 4096


def encode(table: pd.DataFrame, header: dict[str, Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, SCHEMA.with_metadata({_VERSION_KEY: str(VERSION)})) as writer:
        # The verdict goes first, so that a cut-off file can never look healthier than the whole.
        writer.write_batch(pa.RecordBatch.from_pylist([], SCHEMA), custom_metadata={_HEADER_KEY: json.dumps(header)})
        writer.write_table(to_arrow(table), max_chunksize=_BATCH_ROWS)
    return bytes(sink.getvalue())


def write_file(path: Path, content: bytes) -> None:
    """Write all or nothing, and replace only another .numstab file: a slip must not cost a checkpoint."""
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    try:
        if path.exists() and path.stat().st_size and not is_numstab_file(path):
            raise NumstabError(f"{path} exists and is not a {SUFFIX} file, so it was left alone. Choose another name.")
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        if draft.exists():
            draft.unlink()
        raise NumstabError(f"{path} cannot be written: {error.strerror}.") from error


def is_numstab_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(MAGIC) and _VERSION_KEY in head


def read_file(path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    try:
        if path.exists() and not is_numstab_file(path):
            raise NumstabError(f"{path.name} is not a {SUFFIX} file. To analyse a checkpoint, scan it.")
        content = path.read_bytes()
    except OSError as error:
        raise NumstabError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        return _decode(content, path.name)
    except NumstabError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise NumstabError(f"{path.name} is cut off or damaged: {error}") from error


def _decode(content: bytes, name: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    reader = pa.ipc.open_stream(content)
    version = int(reader.schema.metadata[_VERSION_KEY])
    if version > VERSION:
        raise NumstabError(f"{name} has format version {version}; this numstab reads up to {VERSION}. Upgrade numstab.")
    batches: list[pa.RecordBatch] = []
    header: dict[str, Any] = {}
    while True:
        try:
            batch, metadata = reader.read_next_batch_with_custom_metadata()
        except (StopIteration, pa.ArrowInvalid, OSError):  # the end, or a tail that is cut off or still being written
            break
        batch.validate(full=True)
        batches.append(batch)
        if metadata and _HEADER_KEY in metadata:
            header |= json.loads(metadata[_HEADER_KEY])
    if not header:
        raise ValueError("it ends before its summary does")
    return from_arrow(pa.Table.from_batches(batches, reader.schema)), header
