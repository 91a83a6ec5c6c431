"""A recording's file as it is written: a batch for each step, appended whole or not at all."""

import io
import json
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from numstab_core.base.damaged import blaming
from numstab_core.base.errors import NumstabError
from numstab_core.results import container
from numstab_core.results.table import SCHEMA, pack

_COLUMNS = """step position rank name module op op_type role format dtype reference shape count nan inf zeros min max
mean std peak overflow underflow sqnr_db max_abs_error max_rel_error bits bits_lost excess_bits headroom_bits
lost_updates lost_moments expected_db is_mask first_exponent exponents"""


def rank_path(path: Path, rank: int) -> Path:
    """Rank 0 writes train.numstab, and rank 1 train.rank1.numstab."""
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path


def first_rank_path(path: Path) -> Path:
    return path.with_name(re.sub(r"\.rank\d+(?=(\.[^.]*)?$)", "", path.name))


class Journal:
    """Continues the recording at `path`, if there is one of the same model. It replaces nothing."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self.next_step, self._end, self._unwritten = path, 0, 0, 0
        self._schema = container.versioned(pa.schema([SCHEMA.field(name) for name in _COLUMNS.split()]))
        try:
            if path.is_file() and path.stat().st_size:
                self._find_end(header)
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise NumstabError(f"{path} cannot be written: {error.strerror}.") from error
        self._sink = io.BytesIO()
        self._writer = pa.ipc.new_stream(self._sink, self._schema)
        self._no_rows = pa.RecordBatch.from_pylist([], self._schema)
        self._opening = self._encode(self._no_rows, container.HEADER_KEY, header | {"kind": container.RECORDING})
        self._torn = self._end > 0  # a kill may have left half a batch
        self._write(b"")

    def _find_end(self, header: dict[str, Any]) -> None:
        with blaming(self.path.name):
            found = container.batches(self.path) if container.is_numstab_file(self.path) else iter(())
            first = next(found, None)
            if first is None or first.header["kind"] != container.RECORDING:
                raise NumstabError(
                    f"{self.path} exists and is not a recording, so it was left alone. Choose another name."
                )
            if first.header["model"] != header["model"]:
                raise NumstabError(f"{self.path} is the recording of another model. Choose another name.")
            self._schema, self._end = first.rows.schema, first.end
            for batch in found:
                self._end, self.next_step = batch.end, int(batch.note["step"]) + 1 if batch.note else self.next_step

    def _encode(self, rows: pa.RecordBatch, key: bytes, note: dict[str, Any]) -> bytes:
        self._sink.seek(0)
        self._sink.truncate()
        self._writer.write_batch(rows, custom_metadata={key: json.dumps(note)})
        return self._sink.getvalue()

    def append(self, rows: list[dict[str, Any]], note: dict[str, Any]) -> None:
        batch = pack(rows, self._schema) if rows else self._no_rows
        gap = {"unwritten": self._unwritten} if self._unwritten else {}
        self._unwritten = 0 if self._write(self._encode(batch, container.STEP_KEY, note | gap)) else self._unwritten + 1

    def _write(self, content: bytes) -> bool:
        """Once this returns, the bytes are with the operating system, and outlive the process."""
        rest = memoryview(content := content if self._end else self._opening + content)
        try:
            if self._torn:
                self._file.truncate(self._end)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            if not self._unwritten:
                problem = f"numstab cannot write {self.path}: {error.strerror}."
                warnings.warn(f"{problem} Training goes on, and so will the recording once it can.", stacklevel=4)
            self._torn = True
            return False
        self._end, self._torn = self._end + len(content), False
        return True

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
