"""A recording's file as it is written: a batch for each step, appended whole or not at all."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa

from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.base.locking import try_lock, unlock_and_close
from numstab_core.base.phrases import counted
from numstab_core.base.saving import check_regular, writing
from numstab_core.results.schema import SCHEMA
from numstab_core.results.storage import container
from numstab_core.training.recording.writing.packing import pack

_COLUMNS = """step position rank name module op op_type role format dtype reference shape count nan inf zeros min max
mean std peak overflow underflow sqnr_db max_abs_error max_rel_error bits bits_lost excess_bits headroom_bits
lost_updates lost_moments expected_db is_mask first_exponent exponents layer_class"""


def rank_path(path: Path, rank: int) -> Path:
    """Return the file of one rank: rank 0 writes train.numstab, and rank 1 train.rank1.numstab."""
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path


def first_rank_path(path: Path) -> Path:
    """Return rank 0's file, given that of any rank."""
    return path.with_name(re.sub(r"\.rank\d+(?=(\.[^.]*)?$)", "", path.name))


class Journal:
    """The open file of a recording, to which the recorder appends each step.

    It continues the recording at `path` if there is one of the same model, and cuts nothing but a torn last batch. A
    write that fails gives a warning, and never stops the training.
    """

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path = path
        self.latest: list[dict[str, Any]] = []  # the notes of the run that the file ended with
        self._end = 0  # of the last whole batch, in bytes
        self._next_number = 1
        self._unwritten = 0  # steps since the last that could be written
        self._torn = False  # whether a part of a batch lies beyond `_end`
        self._is_gone = False
        self._encoder = container.Encoder(pa.schema([SCHEMA.field(name) for name in _COLUMNS.split()]))
        header_batch = self._encoder.batch(0, None, {container.HEADER_KEY: header | {"kind": container.RECORDING}})
        self._opening = self._encoder.opening + header_batch
        with writing(path):
            check_regular(path)
            self._file = path.open("ab", buffering=0)
        try:
            if not try_lock(self._file):
                raise NumstabError(f"Another recorder is writing {path}. Close that one first, or choose another name.")
            if os.fstat(self._file.fileno()).st_size:
                self._resume(header)
        except BaseException:
            self._file.close()
            raise
        self._write(b"")

    def _resume(self, header: dict[str, Any]) -> None:
        existing = container.read(self.path) if container.is_numstab_file(self.path) else None
        if existing is None or existing.header["kind"] != container.RECORDING:
            raise NumstabError(f"{self.path} exists and is not a recording, so it was left alone. Choose another name.")
        if existing.header["model"] != header["model"]:
            raise NumstabError(f"{self.path} is the recording of another model. Choose another name.")
        if existing.gaps:
            lost = counted(sum(gap.batches for gap in existing.gaps), "step")
            warnings.warn(
                f"{self.path} is damaged, which costs at least {lost}. The rest is kept, and continued.", stacklevel=4
            )
        self._encoder = container.Encoder(existing.schema, existing.seed)
        self._end = existing.end
        self._next_number = existing.next_number
        self._torn = existing.torn
        with reading_file(self.path.name):
            self.latest = [batch.note for batch in container.runs_in(existing.batches)[-1] if batch.note]

    def append(self, rows: list[dict[str, Any]], note: dict[str, Any]) -> None:
        """Write one step. If earlier ones could not be written, its note says how many."""
        batch = pack(rows, self._encoder.schema) if rows else None
        if self._unwritten:
            note = note | {"unwritten": self._unwritten}
        if self._write(self._encoder.batch(self._next_number, batch, {container.STEP_KEY: note})):
            self._next_number += 1
            self._unwritten = 0
        else:
            self._unwritten += 1

    def _write(self, content: bytes) -> bool:
        """Append bytes, and return whether that worked. If so, they are with the system, and outlive the process."""
        if not self._end:
            content = self._opening + content
        rest = memoryview(content)
        try:
            self._warn_if_gone()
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
        self._end += len(content)
        self._torn = False
        return True

    def _warn_if_gone(self) -> None:
        status = os.fstat(self._file.fileno())
        if not self._is_gone and (status.st_nlink == 0 or status.st_size < self._end):
            self._is_gone = True
            problem = f"{self.path} was deleted, replaced or cut while numstab was recording to it."
            warnings.warn(f"{problem} Training goes on, but its later steps cannot be opened.", stacklevel=5)

    def close(self) -> None:
        unlock_and_close(self._file)
