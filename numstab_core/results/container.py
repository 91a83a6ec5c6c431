"""The bytes of a .numstab file: an Arrow IPC stream. See docs/results.md.

The schema's metadata holds the format version, and the first batch's a JSON header. In a recording, each
later batch is one training step: its rows, if any, and a JSON note with its loss and the like.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from numstab_core.base.damaged import DamagedError, blaming
from numstab_core.base.errors import NumstabError
from numstab_core.results.table import SCHEMA, to_arrow

VERSION = 1
SUFFIX = ".numstab"
RECORDING = "recording"  # the kind in the header of a file that the recorder writes
MAGIC = b"\xff\xff\xff\xff"  # Arrow's continuation marker
HEADER_KEY, STEP_KEY = b"numstab.run", b"numstab.step"
_VERSION_KEY, _CHECKSUM_KEY = b"numstab.version", b"numstab.crc32"
_BATCH_ROWS = 4096


@dataclass(frozen=True)
class StoredBatch:
    rows: pa.RecordBatch
    header: dict[str, Any]  # empty in all but the first
    note: dict[str, Any] | None  # of a recording's step
    end: int  # the byte after it


def versioned(schema: pa.Schema) -> pa.Schema:
    return schema.with_metadata({_VERSION_KEY: str(VERSION)})


def encode(table: pd.DataFrame, header: dict[str, Any]) -> bytes:
    sink, text = pa.BufferOutputStream(), json.dumps(header).encode()
    notes = {HEADER_KEY: text, _CHECKSUM_KEY: b"%d" % zlib.crc32(text)}
    with pa.ipc.new_stream(sink, versioned(SCHEMA)) as writer:
        # The verdict goes first, so that a cut-off file can never look healthier than the whole.
        writer.write_batch(pa.RecordBatch.from_pylist([], SCHEMA), custom_metadata=notes)
        writer.write_table(to_arrow(table), max_chunksize=_BATCH_ROWS)
    return bytes(sink.getvalue())


def objection_to_replacing(path: Path) -> str | None:
    if not is_numstab_file(path):
        return f"exists and is not a {SUFFIX} file"
    with suppress(NumstabError):
        if next(batches(path)).header.get("kind") == RECORDING:
            return "is the recording of a training run"
    return None


def is_numstab_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(MAGIC) and _VERSION_KEY in head


def batches(path: Path) -> Iterator[StoredBatch]:
    """Each complete batch, of which the first has the header. A tail that is cut off or being written is left."""
    try:
        if path.exists() and not is_numstab_file(path):
            raise NumstabError(f"{path.name} is not a {SUFFIX} file. To analyse a checkpoint, scan it.")
        path.open("rb").close()
    except OSError as error:
        raise NumstabError(f"{path} cannot be read: {error.strerror}.") from error
    with blaming(path.name), pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_stream(file)
        if (version := int(reader.schema.metadata[_VERSION_KEY])) > VERSION:
            raise NumstabError(
                f"{path.name} has format version {version}; this numstab reads up to {VERSION}. Upgrade numstab."
            )
        started = False
        while True:
            try:
                rows, metadata = reader.read_next_batch_with_custom_metadata()
            except (StopIteration, pa.ArrowInvalid, OSError):
                break
            notes = metadata.to_dict() if metadata else {}
            if _CHECKSUM_KEY in notes and int(notes[_CHECKSUM_KEY]) != zlib.crc32(notes[HEADER_KEY]):
                raise DamagedError("its summary does not match its checksum")
            header = dict(json.loads(notes.get(HEADER_KEY, "{}")))
            if not (started := started or bool(header)):
                break
            yield StoredBatch(
                rows, header, dict(json.loads(notes[STEP_KEY])) if STEP_KEY in notes else None, file.tell()
            )
        if not started:
            raise DamagedError("it ends before its summary does")


def joined(found: list[StoredBatch], schema: pa.Schema) -> pa.Table:
    """Their rows in one piece, checked, since Arrow trusts a file's offsets."""
    table = pa.Table.from_batches([batch.rows for batch in found if batch.rows.num_rows], schema)
    table.validate(full=True)
    return table.combine_chunks()
