"""A recording's file as it is written: a batch for each step, appended whole or not at all."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa

from numstab_core.base.damaged import blaming
from numstab_core.base.errors import NumstabError
from numstab_core.base.locking import claim, release
from numstab_core.base.phrases import counted
from numstab_core.base.saving import check_regular, writing
from numstab_core.results import container
from numstab_core.results.table import SCHEMA, pack

_COLUMNS = """step position rank name module op op_type role format dtype reference shape count nan inf zeros min max
mean std peak overflow underflow sqnr_db max_abs_error max_rel_error bits bits_lost excess_bits headroom_bits
lost_updates lost_moments expected_db is_mask first_exponent exponents layer_class"""


def rank_path(path: Path, rank: int) -> Path:
    """Rank 0 writes train.numstab, and rank 1 train.rank1.numstab."""
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path


def first_rank_path(path: Path) -> Path:
    return path.with_name(re.sub(r"\.rank\d+(?=(\.[^.]*)?$)", "", path.name))


class Journal:
    """Continues the recording at `path`, if there is one of the same model. It cuts nothing but a torn last batch."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path = path
        self.latest: list[dict[str, Any]] = []  # the notes of the run that the file ended with
        self._end, self._next_number, self._unwritten = 0, 1, 0
        self._torn = self._is_gone = False
        self._encoder = container.Encoder(pa.schema([SCHEMA.field(name) for name in _COLUMNS.split()]))
        first = self._encoder.batch(0, None, {container.HEADER_KEY: header | {"kind": container.RECORDING}})
        self._opening = self._encoder.opening + first
        with writing(path):
            check_regular(path)
            self._file = path.open("ab", buffering=0)
        try:
            if not claim(self._file):
                raise NumstabError(f"Another recorder is writing {path}. Close that one first, or choose another name.")
            if os.fstat(self._file.fileno()).st_size:
                self._resume(header)
        except BaseException:
            self._file.close()
            raise
        self._write(b"")

    def _resume(self, header: dict[str, Any]) -> None:
        found = container.read(self.path) if container.is_numstab_file(self.path) else None
        if found is None or found.header["kind"] != container.RECORDING:
            raise NumstabError(f"{self.path} exists and is not a recording, so it was left alone. Choose another name.")
        if found.header["model"] != header["model"]:
            raise NumstabError(f"{self.path} is the recording of another model. Choose another name.")
        if found.gaps:
            lost = counted(sum(gap.batches for gap in found.gaps), "step")
            warnings.warn(
                f"{self.path} is damaged, which costs at least {lost}. The rest is kept, and continued.", stacklevel=4
            )
        self._encoder = container.Encoder(found.schema, found.seed)
        self._end, self._next_number, self._torn = found.end, found.next_number, found.torn
        with blaming(self.path.name):
            self.latest = [batch.note for batch in container.runs_in(found.batches)[-1] if batch.note]

    def append(self, rows: list[dict[str, Any]], note: dict[str, Any]) -> None:
        batch = pack(rows, self._encoder.schema) if rows else None
        gap = {"unwritten": self._unwritten} if self._unwritten else {}
        if self._write(self._encoder.batch(self._next_number, batch, {container.STEP_KEY: note | gap})):
            self._next_number, self._unwritten = self._next_number + 1, 0
        else:
            self._unwritten += 1

    def _write(self, content: bytes) -> bool:
        """Once this returns, the bytes are with the operating system, and outlive the process."""
        rest = memoryview(content := content if self._end else self._opening + content)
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
        self._end, self._torn = self._end + len(content), False
        return True

    def _warn_if_gone(self) -> None:
        status = os.fstat(self._file.fileno())
        if not self._is_gone and (status.st_nlink == 0 or status.st_size < self._end):
            self._is_gone = True
            problem = f"{self.path} was deleted, replaced or cut while numstab was recording to it."
            warnings.warn(f"{problem} Training goes on, but its later steps cannot be opened.", stacklevel=5)

    def close(self) -> None:
        release(self._file)
