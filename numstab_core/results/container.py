"""The bytes of a .numstab file: an Arrow IPC stream. See docs/results.md.

The schema's metadata holds the format version, and the first batch's a JSON header. In a recording, each
later batch is one training step: its rows, if any, and a JSON note with its loss and the like. Each has a stamp.
"""

import io
import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from numstab_core.base.damaged import DamagedError, blaming
from numstab_core.base.errors import NumstabError
from numstab_core.results import batch_stamps
from numstab_core.results.table import SCHEMA, to_arrow

VERSION = 2
SUFFIX = ".numstab"
RECORDING = "recording"  # the kind in the header of a file that the recorder writes
MAGIC = b"\xff\xff\xff\xff"  # Arrow's continuation marker, with which each message starts
HEADER_KEY, STEP_KEY = b"numstab.run", b"numstab.step"
_VERSION_KEY = b"numstab.version"
_HEADER_CHECKSUM_KEY = b"numstab.crc32"  # format 1 has this, and no stamps
_END = MAGIC + bytes(4)
_BATCH_START = re.compile(MAGIC + rb"[^\xff].\x00\x00", re.DOTALL)  # its metadata's length follows: under 64 kB
_BATCH_ROWS = 4096
_MOST_FALSE_STARTS = 100_000


@dataclass(frozen=True)
class StoredBatch:
    rows: pa.RecordBatch
    note: dict[str, Any] | None  # of a recording's step


@dataclass(frozen=True)
class Gap:
    """Where damage cost batches."""

    after: int  # how many of the sound batches precede it
    batches: int  # at least


@dataclass
class Content:
    """All of a file that can be trusted, and where the rest was."""

    schema: pa.Schema
    seed: int  # the schema's checksum, from which each batch's starts
    header: dict[str, Any] = field(default_factory=dict)
    batches: list[StoredBatch] = field(default_factory=list)  # after the header's
    gaps: list[Gap] = field(default_factory=list)
    torn: bool = False  # its last batch is only begun: the writer was killed, or is still at it
    end: int = 0  # where the next batch would go
    next_number: int = 0


class Encoder:
    """Makes the bytes of one file, a batch at a time."""

    def __init__(self, schema: pa.Schema, seed: int | None = None) -> None:
        self.schema = schema.with_metadata({_VERSION_KEY: str(VERSION)})
        self.opening = bytes(self.schema.serialize())
        self._seed = zlib.crc32(self.opening) if seed is None else seed
        self._sink = io.BytesIO()
        self._writer = pa.ipc.new_stream(self._sink, self.schema)
        self._no_rows = pa.RecordBatch.from_pylist([], self.schema)
        self._writer.write_batch(self._no_rows)  # with which the writer's own copy of the schema is out of the way

    def batch(self, number: int, rows: pa.RecordBatch | None, notes: dict[bytes, Any]) -> bytes:
        self._sink.seek(0)
        self._sink.truncate()
        metadata = {key: json.dumps(note).encode() for key, note in notes.items()} | {
            batch_stamps.KEY: batch_stamps.BLANK
        }
        self._writer.write_batch(self._no_rows if rows is None else rows, custom_metadata=metadata)
        return batch_stamps.stamped(self._sink.getvalue(), number, self._seed)


def encode(table: pd.DataFrame, header: dict[str, Any]) -> bytes:
    """The verdict goes first, so that a cut-off file can never look healthier than the whole."""
    encoder = Encoder(SCHEMA)
    rows = (encoder.batch(n, batch, {}) for n, batch in enumerate(to_arrow(table).to_batches(_BATCH_ROWS), 1))
    return b"".join((encoder.opening, encoder.batch(0, None, {HEADER_KEY: header}), *rows, _END))


def objection_to_replacing(path: Path) -> str | None:
    if not is_numstab_file(path):
        return f"exists and is not a {SUFFIX} file"
    try:
        return "is the recording of a training run" if header_of(path).get("kind") == RECORDING else None
    except NumstabError:
        return "is damaged or of a later format, and may be the recording of a training run"


def is_numstab_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return head.startswith(MAGIC) and _VERSION_KEY in head


def header_of(path: Path) -> dict[str, Any]:
    """Without reading the rows."""
    _check_openable(path)
    with blaming(path.name), pa.OSFile(str(path)) as file:
        return _opening(file, path.name).header


def read(path: Path) -> Content:
    """Reads on past damage. Only a damaged schema or header is an error."""
    _check_openable(path)
    with blaming(path.name):
        data = path.read_bytes()
        content = _opening(pa.BufferReader(data), path.name)
        _Batches(data, content).read_all()
        return content


def _check_openable(path: Path) -> None:
    try:
        if path.exists() and not is_numstab_file(path):
            raise NumstabError(
                f"{path.name} is not a {SUFFIX} file, or its start is damaged. To analyse a checkpoint, scan it."
            )
        path.open("rb").close()
    except OSError as error:
        raise NumstabError(f"{path} cannot be read: {error.strerror}.") from error


def _opening(file: pa.NativeFile, name: str) -> Content:
    """The schema and the header's batch."""
    reader = pa.ipc.open_stream(file)
    if (version := int(reader.schema.metadata[_VERSION_KEY])) > VERSION:
        raise NumstabError(
            f"{name} is damaged, or has format version {version}; this numstab reads up to {VERSION}. Upgrade numstab."
        )
    start = file.tell()
    try:
        notes = reader.read_next_batch_with_custom_metadata()[1].to_dict()
    except (StopIteration, pa.ArrowException, OSError):
        raise DamagedError("it ends before its summary does") from None
    end = file.tell()
    seed = zlib.crc32(file.read_at(start, 0))
    stamp = batch_stamps.stamp_on(memoryview(file.read_at(end - start, start)), seed)
    checksum = zlib.crc32(notes[HEADER_KEY])
    if not (stamp.is_right if stamp else version == 1 and int(notes.get(_HEADER_CHECKSUM_KEY, checksum)) == checksum):
        raise DamagedError("its summary does not match its checksum")
    return Content(reader.schema, seed, dict(json.loads(notes[HEADER_KEY])), end=end, next_number=1)


class _Batches:
    """Adds each sound batch to a Content. After one that is not, it looks for the next that is."""

    def __init__(self, data: bytes, content: Content) -> None:
        self._data, self._content, self._file = memoryview(data), content, pa.BufferReader(data)
        self._needs_stamps = int(content.schema.metadata[_VERSION_KEY]) > 1
        self._reader: Any = None

    def read_all(self) -> None:
        content, start, false_starts = self._content, self._content.end, 0
        while start < len(self._data):
            if self._take(start):
                start = content.end
            elif (found := _BATCH_START.search(self._data, start + 1)) and false_starts < _MOST_FALSE_STARTS:
                start, false_starts = found.start(), false_starts + 1
            else:
                break
        if (rest := self._data[content.end :]) and rest != _END:
            content.torn = self._is_begun(rest)
            if not content.torn:
                content.gaps.append(Gap(len(content.batches), max(bytes(rest).count(STEP_KEY), 1)))
                content.end = len(self._data)

    def _take(self, start: int) -> bool:
        content = self._content
        reader, self._reader = self._reader, None  # one that has failed cannot go on
        with suppress(StopIteration, OSError, ValueError, TypeError, pa.ArrowException):
            if reader is None:
                self._file.seek(0)
                reader = pa.ipc.open_stream(self._file)
            self._file.seek(start)
            rows, metadata = reader.read_next_batch_with_custom_metadata()
            notes, end = metadata.to_dict() if metadata else {}, self._file.tell()
            if self._needs_stamps or batch_stamps.KEY in notes:
                stamp = batch_stamps.stamp_on(self._data[start:end], content.seed)
                if not (stamp and stamp.is_right and stamp.number >= content.next_number):
                    return False
                number = stamp.number
            else:
                rows.validate(full=True)
                number = content.next_number
            note = dict(json.loads(notes[STEP_KEY])) if STEP_KEY in notes else None
            if note is None and content.header["kind"] == RECORDING:
                return False
            if lost := max(number - content.next_number, start > content.end):
                content.gaps.append(Gap(len(content.batches), int(lost)))
            content.batches.append(StoredBatch(rows, note))
            content.end, content.next_number, self._reader = end, number + 1, reader
            return True
        return False

    def _is_begun(self, rest: memoryview) -> bool:
        """Whether these last bytes are the start of one batch, and no more."""
        if len(rest) < len(_END):
            return MAGIC.startswith(rest[: len(MAGIC)])
        if not _BATCH_START.match(rest) or bytes(rest).count(STEP_KEY) > 1:
            return False
        if stamp := batch_stamps.stamp_on(rest, self._content.seed):
            return len(rest) < stamp.length
        return len(rest) < len(_END) + int.from_bytes(rest[4:8], "little") or not self._needs_stamps


def joined(found: list[StoredBatch], schema: pa.Schema) -> pa.Table:
    """Their rows in one piece, checked, since Arrow trusts a file's offsets."""
    table = pa.Table.from_batches([batch.rows for batch in found if batch.rows.num_rows], schema)
    table.validate(full=True)
    return table.combine_chunks()


def runs_in(batches: list[StoredBatch]) -> list[list[StoredBatch]]:
    """Of a recording, where each step 0 begins a run. One that was resumed from an earlier step overrules the later."""
    runs: list[list[StoredBatch]] = [[]]
    for batch in batches:
        if (step := batch.note["step"] if batch.note else 0) == 0 and runs[-1]:
            runs.append([])
        while runs[-1] and (last := runs[-1][-1].note) and last["step"] >= step:
            runs[-1].pop()
        runs[-1].append(batch)
    return runs
