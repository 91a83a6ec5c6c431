"""Measures precision loss inside people's own NumPy or torch code."""

import json
import logging
import math
import operator
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from typing import Any

import pandas as pd

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.settings import check_types, with_changes
from numstab_core.files.readers.in_memory import entry_for
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import as_array, is_torch_tensor
from numstab_core.numerics.formats import parse_format
from numstab_core.results.run import Run
from numstab_core.results.showing.export import strict_json
from numstab_core.results.showing.groups import loss_statistics
from numstab_core.results.skipped import Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, Thresholds, worst_first, worst_verdict
from numstab_core.results.vocabulary import OpType, Role, RunKind, Severity, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.pairs import PAIR, MeasuredPair, PairCase
from numstab_core.tensors.comparing.matching import TensorPair
from numstab_core.tensors.comparing.pair_rows import compare_chunk, measured_pair, with_worst_slices
from numstab_core.tensors.naming import TensorLabel
from numstab_core.tensors.parallel.chunks import ComputeOptions

_LOG = logging.getLogger("numstab")
_CHUNK = 1 << 20
_UNSAMPLED = "sample_rate left some of its calls out"
# The rules for pairs, under the names that a tracker's findings have, and that programs rely on.
_KINDS = {"mismatch": "nan"} | dict.fromkeys(
    ("divergence", "underflow", "coarse", "slice", "flattened"), "precision_loss"
)


@dataclass(frozen=True)
class PrecisionTrackerSettings:
    """The keywords that `PrecisionTracker` and its `configure` take."""

    track_gradients: bool = True
    track_activations: bool = True
    track_weights: bool = True
    max_excess_bits: float = Thresholds.max_excess_bits
    max_records: int = 10_000  # the oldest are dropped, but their problems still count
    sample_rate: float = 1.0
    seed: int = 0
    alerts: bool = True  # a warning on the "numstab" logger for each problem

    def __post_init__(self) -> None:
        check_types(self)
        if self.max_records < 1:
            raise NumstabError(f"max_records must be 1 or more, not {self.max_records}.")
        if self.sample_rate > 1:
            raise NumstabError(f"sample_rate must be from 0 to 1, not {self.sample_rate!r}.")


@dataclass(frozen=True)
class TrackedComparison:
    """The record of one call of `PrecisionTracker.track`."""

    name: str
    op_type: str
    role: str
    step: int
    time: float  # seconds since the epoch
    input_bits: float  # the reference's precision
    output_bits: float  # correct bits in the value
    bits_lost: float
    relative_loss: float  # bits_lost / input_bits
    excess_bits: float
    sqnr_db: float
    metadata: dict[str, Any]
    _measured: MeasuredPair = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_measured"}


class PrecisionTracker:
    """Records how far values are from their references. It keeps figures, never the values."""

    def __init__(self, **settings: Any) -> None:
        self._lock = threading.Lock()
        self._settings = PrecisionTrackerSettings()
        self.reset()
        self.configure(**settings)

    @property
    def settings(self) -> PrecisionTrackerSettings:
        return self._settings

    def configure(self, **changes: Any) -> None:
        """Change some settings. If one is invalid, none is changed."""
        with self._lock:
            self._settings = with_changes(self._settings, changes)
            self._trim()
            if "seed" in changes:
                self._random.seed(self._settings.seed)

    def reset(self) -> None:
        """Forget the records, and start the steps and the sampling again."""
        with self._lock:
            self._records: deque[TrackedComparison] = deque()
            self._dropped = 0
            # Of the dropped records of each name and format: the first with each finding, and the worst.
            self._telling: dict[tuple[str, ...], TrackedComparison] = {}
            self._unsampled = Counter[str]()  # values, by name
            self._random = random.Random(self._settings.seed)
            self._next_steps: dict[str, int] = {}

    def track(
        self,
        name: str,
        reference: Any,
        value: Any,
        op_type: str = "other",
        role: str = "activation",
        metadata: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        format: str | None = None,
    ) -> TrackedComparison | None:
        """Measure `value` against `reference`. Returns None if the role is off or the call is not sampled.

        `step` defaults to the name's last step plus one. `format` is what the value was computed in, if it
        is stored wider.
        """
        for what, given, choices in (("op_type", op_type, list(OpType)), ("role", role, list(Role))):
            if given not in choices:
                raise NumstabError(f"{what} must be one of {', '.join(choices)}, not {given!r}.")
        pair = _pair(str(name), reference, value)
        computed_in = parse_format(format) if format else None
        with self._lock:
            step = self._next_steps.get(pair.name, 0) if step is None else operator.index(step)
            self._next_steps[pair.name] = step + 1
            if not getattr(self._settings, f"track_{role}s", True):
                return None
            if self._random.random() >= self._settings.sample_rate:
                self._unsampled[pair.name] += pair.size
                return None
        chunks = (
            compare_chunk(computed_in, pair, start, min(start + _CHUNK, pair.size))
            for start in range(0, pair.size, _CHUNK)
        )
        comparison = reduce(operator.add, chunks)
        measured = measured_pair(pair, comparison, computed_in, TensorLabel(pair.name, OpType(op_type), Role(role)))
        (measured,) = with_worst_slices([measured], {pair.name: pair}, ComputeOptions(workers=1))
        precision = pair.reference.format.precision
        metadata_json = json.dumps({str(key): item for key, item in (metadata or {}).items()}, default=str)
        record = TrackedComparison(
            name=pair.name,
            op_type=op_type,
            role=role,
            step=step,
            time=time.time(),
            input_bits=precision,
            output_bits=measured.row["bits"],
            bits_lost=measured.row["bits_lost"],
            relative_loss=measured.row["bits_lost"] / precision,
            excess_bits=measured.row["excess_bits"],
            sqnr_db=measured.row["sqnr_db"],
            metadata=json.loads(metadata_json),
            _measured=measured,
        )
        with self._lock:
            self._records.append(record)
            self._trim()
        finding = self._finding(record) if self._settings.alerts else None
        if finding:
            _LOG.warning("%s", finding.message)
        return record

    def try_track(self, name: str, *args: Any, **kwargs: Any) -> TrackedComparison | None:
        """`track` for a training loop: whatever goes wrong is logged, not raised."""
        try:
            return self.track(name, *args, **kwargs)
        except Exception as error:
            _LOG.error("%s was not tracked: %s", name, error)
            return None

    def __len__(self) -> int:
        return len(self._records)

    def records(self, name: str | None = None) -> list[TrackedComparison]:
        with self._lock:
            return [record for record in self._records if name in (None, record.name)]

    def problems(self) -> list[TrackedComparison]:
        """Records that `compare` would not call safe, under the threshold as it is now.

        Of those that were dropped, each name's first of each kind and its worst are included.
        """
        return [record for record in self._judged_records() if self._finding(record)]

    def has_problems(self) -> bool:
        return any(map(self._finding, self._judged_records()))

    def timeline(self) -> pd.DataFrame:
        """One row for each record, oldest first."""
        columns = [column.name for column in fields(TrackedComparison) if column.name != "_measured"]
        return pd.DataFrame([record.as_dict() for record in self.records()], columns=columns)

    def statistics(self, by: str = "op_type") -> pd.DataFrame:
        """Bits lost over all records, then for each `op_type`, `role` or `name`."""
        if by not in ("op_type", "role", "name"):
            raise NumstabError(f"by must be op_type, role or name, not {by!r}.")
        thresholds = Thresholds(self._settings.max_excess_bits)
        return loss_statistics(self.timeline(), by, thresholds).set_index(by)

    def to_json(self) -> str:
        records = [record.as_dict() for record in self.records()]
        statistics = self.statistics().to_dict("index")
        return strict_json({"settings": vars(self._settings), "statistics": statistics, "records": records})

    def to_run(self) -> Run:
        """The records as a Run, to save and open in the dashboard."""
        records = self._judged_records()
        if not records:
            raise NumstabError("Nothing has been tracked yet.")
        positions = {name: position for position, name in enumerate(dict.fromkeys(record.name for record in records))}
        record_findings = [self._finding(record) for record in records]
        table = from_rows(
            record._measured.row
            | {"step": record.step, "position": positions[record.name], "seconds": record.time - records[0].time}
            | {"metadata": json.dumps(record.metadata)}
            | {"verdict": Severity(finding.severity).verdict if finding else Verdict.SAFE}
            for record, finding in zip(records, record_findings, strict=True)
        )
        verdicts = {str(name): worst_verdict(rows) for name, rows in table.groupby("format", sort=False)["verdict"]}
        first_of_each_kind = {
            (finding.name, finding.kind, finding.severity, finding.format): finding
            for finding in reversed(record_findings)
            if finding
        }
        evidence = f"{counted(len(records), 'record')} from a PrecisionTracker. What was not tracked was not checked."
        if self._dropped:
            evidence += f" Of the first {self._dropped:,}, only each name's first problems and worst record were kept."
        with self._lock:
            skipped = tuple(Skipped(name, _UNSAMPLED, unread=count) for name, count in self._unsampled.items())
        findings = worst_first(
            sorted(first_of_each_kind.values(), key=lambda finding: (finding.step, positions[finding.name]))
        )
        run = Run(
            kind=RunKind.TRACKER,
            source="PrecisionTracker",
            table=table,
            verdicts=verdicts,
            findings=findings,
            evidence=evidence,
            skipped=skipped,
            thresholds=Thresholds(self._settings.max_excess_bits),
        )
        return with_coverage(run)

    def _trim(self) -> None:
        """Drop the oldest records that are past the limit, and keep those of them that decide a verdict."""
        while len(self._records) > self._settings.max_records:
            record = self._records.popleft()
            self._dropped += 1
            subject = (record.name, record._measured.format.name)
            finding = self._finding(record)
            if finding:
                self._telling.setdefault((*subject, finding.kind, finding.severity), record)
            worst = self._telling.setdefault(subject, record)
            if record.excess_bits > worst.excess_bits or math.isnan(worst.excess_bits):
                self._telling[subject] = record  # a lower max_excess_bits may yet make it a problem

    def _judged_records(self) -> list[TrackedComparison]:
        """The records that a verdict rests on, oldest first."""
        with self._lock:
            dropped = {id(record): record for record in self._telling.values()}
            return [*sorted(dropped.values(), key=lambda record: (record.time, record.step)), *self._records]

    def _finding(self, record: TrackedComparison) -> Finding | None:
        """Judge a record, and return its worst finding, if it has any."""
        case = PairCase(
            **vars(record._measured), thresholds=Thresholds(self._settings.max_excess_bits), step=record.step
        )
        worst = next(iter(worst_first(PAIR.findings(case))), None)
        return worst and replace(worst, kind=_KINDS.get(worst.kind, worst.kind))


def _pair(name: str, reference: Any, value: Any) -> TensorPair:
    """Wrap two arrays as a TensorPair. Raises NumstabError unless both are floating-point and of one shape."""
    tensors = []
    for side, given in (("reference", reference), ("value", value)):
        entry = entry_for(name, given if is_torch_tensor(given) else as_array(given))
        if not isinstance(entry, Tensor):
            raise NumstabError(f"The {side} of {name} cannot be measured: {entry.reason}.")
        tensors.append(entry)
    if tensors[0].shape != tensors[1].shape:
        raise NumstabError(
            f"{name} has shape {list(tensors[1].shape)}, but its reference has {list(tensors[0].shape)}."
        )
    return TensorPair(*tensors)
