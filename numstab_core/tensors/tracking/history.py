"""What a TensorTracker knows of one tensor, as a report and as a Run."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.files.tensor import Tensor, flat_range
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import difference
from numstab_core.numerics.formats import FP64, format_of
from numstab_core.numerics.measures import cast_measures, difference_measures, value_measures
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.numerics.summarise import summarise
from numstab_core.results.details import HistoryDetails, TensorHistory
from numstab_core.results.run import Run
from numstab_core.results.skipped import Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import CLEARED_DB, Finding, Thresholds
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules.rule import Location
from numstab_core.rules.stored.stored_slices import SLICES, Slice, SliceCase, rounding_may_ruin_a_slice, worst_slice
from numstab_core.rules.stored.stored_table import judge_tensors
from numstab_core.tensors.scanning.ruined_slices import RoundedTensor, sum_slices

_FORMATS = parse_formats("fp16 bf16")
_NOT_LOGGED = "some of its operations were filtered out, or done while the tracker was off"
_STATISTICS = ("count", "nan", "inf", "zeros", "min", "max", "mean", "std")
_DIFFERENCES = ("sqnr_db", "max_abs_error", "max_rel_error", "cosine", "mismatched")


@dataclass(frozen=True)
class Operation:
    """One thing that was done to a tracked tensor, with statistics of its result."""

    number: int  # from 1; 0 stands for the start of tracking
    name: str
    parameters: dict[str, Any]  # as plain values; a tensor is described, not kept
    time: float  # seconds since the epoch
    duration: float  # seconds; NaN if it was not timed
    shape_before: tuple[int, ...]
    shape_after: tuple[int, ...]
    statistics: dict[str, float]  # of its result
    _rows: list[dict[str, Any]] = field(repr=False, compare=False)
    _worst_slices: dict[str, Slice] = field(repr=False, compare=False)  # in the formats that could ruin one


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A copy of a tracked tensor's value at one moment."""

    label: str
    after: int  # the number of the last operation before it
    automatic: bool
    time: float
    values: NDArray[Any] = field(repr=False)  # a read-only copy
    statistics: dict[str, float]


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", None) or np.shape(value))


def _measure(value: Any) -> tuple[NDArray[Any], list[dict[str, Any]]]:
    """The value as an array, and its rows of a scan's table: one for each 16-bit format."""
    array = as_array(value)
    stored = format_of(array.dtype)
    if stored is None and array.dtype.kind not in "biu":
        raise NumstabError(f"Only real numbers can be tracked, and this {type(value).__name__} holds {array.dtype}.")
    stored = stored or FP64
    summary = summarise(array if array.size else np.zeros(0, np.float32), _FORMATS)
    shared = value_measures(summary.values) | {"dtype": stored.name, "reference": stored.name, "shape": array.shape}
    rows = [
        shared | cast_measures(summary.values, damage, stored, format) | {"format": format.name}
        for format, damage in zip(_FORMATS, summary.damage, strict=True)
    ]
    return array, rows


def _worst_slices(array: NDArray[Any], rows: list[dict[str, Any]]) -> dict[str, Slice]:
    """The worst row or column of an array in each format that could ruin one. `rows` are those of `_measure`."""
    worst = {}
    for format, row in zip(_FORMATS, rows, strict=True):
        if row["sqnr_db"] >= CLEARED_DB and rounding_may_ruin_a_slice(row["shape"], row["underflow"], row["zeros"]):
            tensor = Tensor("", array.shape, format_of(array.dtype) or FP64, partial(flat_range, array), identity=None)
            sums = sum_slices(RoundedTensor(tensor, format), 0, array.size)
            worst[format.name] = worst_slice(sums.rows, sums.columns, row)
    return worst


def _statistics(rows: list[dict[str, Any]]) -> dict[str, float]:
    return {key: rows[0][key] for key in _STATISTICS}


def _plain(value: Any) -> Any:
    """A parameter as JSON can hold it. A tensor is described, not kept."""
    if isinstance(value, bool | int | float | None):
        return value
    if getattr(value, "ndim", 0) and not isinstance(value, type):
        return f"tensor {list(value.shape)}"
    return str(value)[:200]


def operation(
    number: int, name: str, parameters: dict[Any, Any], duration: float, before: tuple[int, ...], result: Any
) -> Operation:
    """Measure an operation's result, and make its record. `before` is the shape of its input."""
    array, rows = _measure(result)
    return Operation(
        number=number,
        name=name,
        parameters={str(key): _plain(value) for key, value in parameters.items()},
        time=time.time(),
        duration=duration,
        shape_before=before if number else array.shape,
        shape_after=array.shape,
        statistics=_statistics(rows),
        _rows=rows,
        _worst_slices=_worst_slices(array, rows),
    )


def snapshot(label: str, after: int, automatic: bool, value: Any) -> Snapshot:
    """Copy a value, and measure it."""
    array, rows = _measure(value)
    copy = array.copy()
    copy.flags.writeable = False
    return Snapshot(
        label=label, after=after, automatic=automatic, time=time.time(), values=copy, statistics=_statistics(rows)
    )


@dataclass(frozen=True, eq=False)
class History:
    """All that is known of one tracked tensor, as `TensorTracker.get` returns it. It prints as a report."""

    id: int
    label: str
    value: Any = field(repr=False)  # the current one, not a copy
    _start: Operation | None = field(repr=False)
    operations: tuple[Operation, ...]
    snapshots: tuple[Snapshot, ...]
    recorded: int  # operations, with those that were dropped
    _dropped: tuple[Operation, ...] = field(default=(), repr=False)  # at least the `telling_operations` among those
    _unmeasured: int = field(default=0, repr=False)  # values in the results that were not logged

    @property
    def statistics(self) -> dict[str, float]:
        """The statistics of the current value, as in a scan."""
        _, rows = _measure(self.value)
        return _statistics(rows)

    def difference(self, first: str | int, second: str | int) -> dict[str, float]:
        """How the second snapshot differs from the first. Each is a label (the latest that has it) or an index."""
        earlier, later = self._snapshot(first), self._snapshot(second)
        if earlier.values.shape != later.values.shape:
            shape, later_shape = list(earlier.values.shape), list(later.values.shape)
            raise NumstabError(f"{earlier.label!r} has shape {shape}, but {later.label!r} has {later_shape}.")
        reference, format = (format_of(side.values.dtype) or FP64 for side in (earlier, later))
        measures = difference_measures(difference(earlier.values, later.values, format), reference, format)
        return {key: measures[key] for key in _DIFFERENCES}

    def _snapshot(self, key: str | int) -> Snapshot:
        if isinstance(key, int) and -len(self.snapshots) <= key < len(self.snapshots):
            return self.snapshots[key]
        for kept in reversed(self.snapshots):
            if kept.label == key:
                return kept
        labels = [kept.label for kept in self.snapshots]
        raise NumstabError(f"{self.label} has no snapshot {key!r}. It has {labels[-8:]}.")

    def _differences(self) -> Iterator[dict[str, Any]]:
        """Compare each snapshot with the first and the latest before it that have its shape."""
        earlier: dict[tuple[int, ...], list[int]] = {}
        for index, later in enumerate(self.snapshots):
            alike = earlier.setdefault(later.values.shape, [])
            for other in dict.fromkeys(alike[:1] + alike[-1:]):
                yield {"from": self.snapshots[other].label, "to": later.label} | self.difference(other, index)
            alike.append(index)

    def __str__(self) -> str:
        lines = [f"{self.label} (id {self.id}): {list(shape_of(self.value))}, {_range_text(self.statistics)}"]
        heading = counted(self.recorded, "operation")
        dropped = self.recorded - len(self.operations)
        if dropped:
            heading += f", of which the first {dropped:,} were dropped"
        lines.append(heading)
        for op in self.operations:
            given = ", ".join(str(value) if key.isdigit() else f"{key}={value}" for key, value in op.parameters.items())
            took = "" if math.isnan(op.duration) else f" in {op.duration * 1e3:.3g} ms"
            shapes = f"{list(op.shape_before)} -> {list(op.shape_after)}"
            lines.append(f"  {op.number}. {op.name}({given}){took}: {shapes}, {_range_text(op.statistics)}")
        lines.append(counted(len(self.snapshots), "snapshot"))
        lines += [f"  {kept.label}: {_range_text(kept.statistics)}" for kept in self.snapshots]
        for change in self._differences():
            figures = f"SQNR {change['sqnr_db']:.1f} dB, largest change {change['max_abs_error']:.4g}"
            lines.append(f"  {change['from']} -> {change['to']}: {figures}")
        return "\n".join(lines)


def _range_text(statistics: dict[str, float]) -> str:
    special = "".join(
        f", {statistics[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "infinite")) if statistics[key]
    )
    return "from {min:.4g} to {max:.4g}, mean {mean:.4g}, std {std:.4g}".format(**statistics) + special


def _operation_details(op: Operation) -> dict[str, Any]:
    return {
        "number": op.number,
        "operation": op.name,
        "parameters": json.dumps(op.parameters),
        "duration": op.duration,
        "shape_before": str(list(op.shape_before)),
        "shape_after": str(list(op.shape_after)),
        **op.statistics,
    }


def _table_rows(name: str, position: int, operations: Sequence[Operation]) -> Iterator[dict[str, Any]]:
    tensor_columns = {"name": name, "module": name, "position": position, "op_type": "other", "role": "activation"}
    for op in operations:
        op_columns = {
            "step": op.number,
            "op": op.name,
            "seconds": op.time - operations[0].time,
            "metadata": json.dumps(op.parameters),
        }
        yield from (row | op_columns | tensor_columns for row in op._rows if row["count"])


def _judged(
    rows: list[dict[str, Any]], findings: Iterable[Finding], evidence: str = "", skipped: Iterable[Skipped] = ()
) -> Run:
    run = Run(
        kind=RunKind.HISTORY,
        source="TensorTracker",
        table=from_rows(rows),
        verdicts={},
        findings=tuple(findings),
        evidence=evidence,
        skipped=tuple(skipped),
    )
    return judge_tensors(run, Thresholds())


def _slice_findings(name: str, operations: Sequence[Operation]) -> list[Finding]:
    """The first operation's finding, in each format, for a row or column that the format ruins."""
    first: dict[str, Finding] = {}
    for op in operations:
        for format, worst in op._worst_slices.items():
            for finding in SLICES.findings(SliceCase(Location(name, name, op.name, format, op.number), worst)):
                first.setdefault(format, finding)
    return list(first.values())


def telling_operations(operations: Sequence[Operation]) -> list[Operation]:
    """Choose the operations that decide a tensor's verdict: the first with each finding, and those with its extremes.

    The extremes keep the verdict right under other thresholds too.
    """
    rows = list(_table_rows("", 0, operations))
    if not rows:
        return []
    run = _judged(rows, _slice_findings("", operations))
    numbers = {finding.step for finding in run.findings}
    for _, table in run.table.groupby("format"):
        for values in (table["max"], -table["min"], table["excess_bits"], -table["sqnr_db"]):
            numbers.add(int(table["step"].iloc[values.fillna(-math.inf).argmax()]))
    return [op for op in operations if op.number in numbers]


def to_run(histories: Sequence[History]) -> Run:
    """Make one judged Run of several histories. A row's `step` is its operation's number."""
    labels = [history.label for history in histories]
    rows: list[dict[str, Any]] = []
    findings, described, skipped = [], [], []
    for position, history in enumerate(histories):
        name = history.label if labels.count(history.label) == 1 else f"{history.label} (id {history.id})"
        operations = [*telling_operations(history._dropped), *history.operations]
        if history._start:
            operations.insert(0, history._start)
        rows += _table_rows(name, position, operations)
        findings += _slice_findings(name, operations)
        if history._unmeasured:
            skipped.append(Skipped(name, _NOT_LOGGED, unread=history._unmeasured))
        listed = [_operation_details(op) for op in operations]
        snapshots = [{"label": kept.label, "after": kept.after} | kept.statistics for kept in history.snapshots]
        if operations:
            described.append(TensorHistory(name, listed, snapshots, list(history._differences())))
    if not rows:
        raise NumstabError("Nothing has been tracked yet.")
    count = counted(sum(history.recorded for history in histories), "operation")
    evidence = f"{count} on {counted(len(described), 'tensor')}, from a TensorTracker. A step is an operation's number."
    if any(history.recorded > len(history.operations) for history in histories):
        evidence += " Of those past max_operations, only each tensor's first faults and its extremes were kept."
    return replace(_judged(rows, findings, evidence, skipped), details=HistoryDetails(described).as_dict())
