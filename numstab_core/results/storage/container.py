"""The bytes of a .numstab file: an Arrow IPC stream. See docs/results.md.

The schema's metadata holds the format version, and the first batch's a JSON header. In a recording, each
later batch is one training step: its rows, if any, and a JSON note with its loss and the like. Each has a stamp.
"""

import io
import json
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.results.schema import SCHEMA
from numstab_core.results.storage import batch_stamps

VERSION = 2
SUFFIX = ".numstab"
RECORDING = "recording"  # the kind in the header of a file that the recorder writes
MAGIC = b"\xff\xff\xff\xff"  # Arrow's continuation marker, with which each message starts
HEADER_KEY = b"numstab.run"
STEP_KEY = b"numstab.step"
_VERSION_KEY = b"numstab.version"
_HEADER_CHECKSUM_KEY = b"numstab.crc32"  # format 1 has this, and no stamps
_END = MAGIC + bytes(4)
_BATCH_START = re.compile(MAGIC + rb"[^\xff].\x00\x00", re.DOTALL)  # its metadata's length follows: under 64 kB
_BATCH_ROWS = 4096
_MOST_FALSE_STARTS = 100_000  # bounds the time spent searching a damaged file for its next batch


@dataclass(frozen=True)
class StoredBatch:
    """One sound batch of a file."""

    rows: pa.RecordBatch
    note: dict[str, Any] | None  # of a recording's step


@dataclass(frozen=True)
class Gap:
    """A stretch of a file in which batches were lost to damage."""

    after: int  # how many of the sound batches precede it
    batches: int  # at least


@dataclass
class Content:
    """All of a file that can be trusted, and where the rest was. `read` returns it."""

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
        self._no_rows = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=self.schema)
        self._writer.write_batch(self._no_rows)  # with which the writer's own copy of the schema is out of the way

    def batch(self, number: int, rows: pa.RecordBatch | None, notes: dict[bytes, Any]) -> bytes:
        """Encode one stamped batch. Each of `notes` is stored as JSON in its metadata."""
        self._sink.seek(0)
        self._sink.truncate()
        metadata = {key: json.dumps(note).encode() for key, note in notes.items()}
        metadata[batch_stamps.KEY] = batch_stamps.BLANK
        self._writer.write_batch(self._no_rows if rows is None else rows, custom_metadata=metadata)
        return batch_stamps.stamped(self._sink.getvalue(), number, self._seed)


def encode(table: pa.Table, header: dict[str, Any]) -> bytes:
    """Encode a whole file. The header goes first, so that a cut-off file can never look healthier than the whole."""
    encoder = Encoder(SCHEMA)
    rows = (encoder.batch(number, batch, {}) for number, batch in enumerate(table.to_batches(_BATCH_ROWS), 1))
    return b"".join((encoder.opening, encoder.batch(0, None, {HEADER_KEY: header}), *rows, _END))


def objection_to_replacing(path: Path) -> str | None:
    """Say why an existing file must not be overwritten, or return None if it holds only saved results."""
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
    """Read a file's header, without its rows."""
    _check_openable(path)
    with reading_file(path.name), pa.OSFile(str(path)) as file:
        return _read_opening(file, path.name).header


def read(path: Path) -> Content:
    """Read a whole file, going on past any damage. Only a damaged schema or header is an error."""
    _check_openable(path)
    with reading_file(path.name):
        data = path.read_bytes()
        content = _read_opening(pa.BufferReader(data), path.name)
        _BatchReader(data, content).read_all()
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


def _read_opening(file: pa.NativeFile, name: str) -> Content:
    """Read and check the schema and the header's batch. Returns a Content that has no other batch yet."""
    reader = pa.ipc.open_stream(file)
    version = int(reader.schema.metadata[_VERSION_KEY])
    if version > VERSION:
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
    is_sound_format_1 = not stamp and version == 1 and int(notes.get(_HEADER_CHECKSUM_KEY, checksum)) == checksum
    if not (is_sound_format_1 or (stamp and stamp.is_right)):
        raise DamagedError("its summary does not match its checksum")
    return Content(reader.schema, seed, dict(json.loads(notes[HEADER_KEY])), end=end, next_number=1)


class _BatchReader:
    """Adds each sound batch to a Content. After one that is not, it looks for the next that is."""

    def __init__(self, data: bytes, content: Content) -> None:
        self._data = memoryview(data)
        self._content = content
        self._file = pa.BufferReader(data)
        self._needs_stamps = int(content.schema.metadata[_VERSION_KEY]) > 1
        self._reader: Any = None

    def read_all(self) -> None:
        content = self._content
        start = content.end
        false_starts = 0
        while start < len(self._data):
            if self._take(start):
                start = content.end
                continue
            next_start = _BATCH_START.search(self._data, start + 1)
            if not next_start or false_starts >= _MOST_FALSE_STARTS:
                break
            start = next_start.start()
            false_starts += 1

        rest = self._data[content.end :]
        if rest and rest != _END:
            content.torn = self._is_partial_batch(rest)
            if not content.torn:
                content.gaps.append(Gap(after=len(content.batches), batches=max(bytes(rest).count(STEP_KEY), 1)))
                content.end = len(self._data)

    def _take(self, start: int) -> bool:
        """Add the batch that begins at `start`, if a sound one does. Returns whether it did."""
        content = self._content
        reader = self._reader
        self._reader = None  # one that has failed cannot go on
        try:
            if reader is None:
                self._file.seek(0)
                reader = pa.ipc.open_stream(self._file)
            self._file.seek(start)
            rows, metadata = reader.read_next_batch_with_custom_metadata()
            notes = metadata.to_dict() if metadata else {}
            end = self._file.tell()
            if self._needs_stamps or batch_stamps.KEY in notes:
                stamp = batch_stamps.stamp_on(self._data[start:end], content.seed)
                if not (stamp and stamp.is_right and stamp.number >= content.next_number):
                    return False
                number = stamp.number
            else:
                rows.validate(full=True)
                number = content.next_number
            note = dict(json.loads(notes[STEP_KEY])) if STEP_KEY in notes else None
        except (StopIteration, OSError, ValueError, TypeError, pa.ArrowException):  # the bytes are damaged
            return False
        if note is None and content.header["kind"] == RECORDING:
            return False

        if number > content.next_number or start > content.end:
            content.gaps.append(Gap(after=len(content.batches), batches=max(number - content.next_number, 1)))
        content.batches.append(StoredBatch(rows, note))
        content.end = end
        content.next_number = number + 1
        self._reader = reader
        return True

    def _is_partial_batch(self, rest: memoryview) -> bool:
        """Whether these last bytes are the start of one batch, and no more."""
        if len(rest) < len(_END):
            return MAGIC.startswith(rest[: len(MAGIC)])
        if not _BATCH_START.match(rest) or bytes(rest).count(STEP_KEY) > 1:
            return False
        stamp = batch_stamps.stamp_on(rest, self._content.seed)
        if stamp:
            return len(rest) < stamp.length
        metadata_length = int.from_bytes(rest[4:8], "little")
        return len(rest) < len(_END) + metadata_length or not self._needs_stamps


def joined(batches: list[StoredBatch], schema: pa.Schema) -> pa.Table:
    """Join the batches' rows into one table, and validate it, since Arrow trusts a file's offsets."""
    table = pa.Table.from_batches([batch.rows for batch in batches if batch.rows.num_rows], schema)
    table.validate(full=True)
    return table.combine_chunks()


def runs_in(batches: list[StoredBatch]) -> list[list[StoredBatch]]:
    """Split a recording's batches into its runs, each of which begins at a step 0 or at one that is marked `new_run`.

    Where a run was resumed from an earlier step, the new steps replace those that it had from there on.
    """
    runs: list[list[StoredBatch]] = [[]]
    for batch in batches:
        step = batch.note["step"] if batch.note else 0
        if runs[-1] and (step == 0 or (batch.note and batch.note.get("new_run"))):
            runs.append([])
        run = runs[-1]
        while run and run[-1].note and run[-1].note["step"] >= step:
            run.pop()
        run.append(batch)
    return runs
