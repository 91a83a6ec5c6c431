"""What a TensorTracker knows of one tensor, as a report and as a Run."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import difference
from numstab_core.numerics.formats import FP64, Format, format_of
from numstab_core.numerics.measures import cast_measures, difference_measures, value_measures
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.numerics.summarise import summarise
from numstab_core.results.details import HistoryDetails, TensorHistory
from numstab_core.results.run import Run
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules.stored_table import judge_tensors

_FORMATS = parse_formats("fp16 bf16")
_STATISTICS = ("count", "nan", "inf", "zeros", "min", "max", "mean", "std")
_DIFFERENCES = ("sqnr_db", "max_abs_error", "max_rel_error", "cosine", "mismatched")


@dataclass(frozen=True)
class Operation:
    number: int  # from 1; 0 stands for the start of tracking
    name: str
    parameters: dict[str, Any]  # as plain values; a tensor is described, not kept
    time: float  # seconds since the epoch
    duration: float  # seconds; NaN if it was not timed
    shape_before: tuple[int, ...]
    shape_after: tuple[int, ...]
    statistics: dict[str, float]  # of its result
    _rows: list[dict[str, Any]] = field(repr=False, compare=False)


@dataclass(frozen=True, eq=False)
class Snapshot:
    label: str
    after: int  # the number of the last operation before it
    automatic: bool
    time: float
    values: NDArray[Any] = field(repr=False)  # a read-only copy
    statistics: dict[str, float]


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", None) or np.shape(value))


def _measured(value: Any) -> tuple[NDArray[Any], Format, list[dict[str, Any]]]:
    array = as_array(value)
    if (format := format_of(array.dtype)) is None and array.dtype.kind not in "biu":
        raise NumstabError(f"Only real numbers can be tracked, and this {type(value).__name__} holds {array.dtype}.")
    format, summary = format or FP64, summarise(array if array.size else np.zeros(0, np.float32), _FORMATS)
    shared = value_measures(summary.values) | {"dtype": format.name, "reference": format.name, "shape": array.shape}
    casts = zip(_FORMATS, summary.damage, strict=True)
    return array, format, [shared | cast_measures(summary.values, d, format, f) | {"format": f.name} for f, d in casts]


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | None):
        return value
    return (
        f"tensor {list(value.shape)}" if getattr(value, "ndim", 0) and not isinstance(value, type) else str(value)[:200]
    )


def operation(
    number: int, name: str, parameters: dict[Any, Any], duration: float, before: tuple[int, ...], result: Any
) -> Operation:
    array, _, rows = _measured(result)
    plain, statistics = (
        {str(key): _plain(v) for key, v in parameters.items()},
        {key: rows[0][key] for key in _STATISTICS},
    )
    return Operation(
        number, name, plain, time.time(), duration, before if number else array.shape, array.shape, statistics, rows
    )


def snapshot(label: str, after: int, automatic: bool, value: Any) -> Snapshot:
    array, _, rows = _measured(value)
    copy = array.copy()
    copy.flags.writeable = False
    return Snapshot(label, after, automatic, time.time(), copy, {key: rows[0][key] for key in _STATISTICS})


@dataclass(frozen=True, eq=False)
class History:
    id: int
    label: str
    value: Any = field(repr=False)  # the current one, not a copy
    _start: Operation | None = field(repr=False)
    operations: tuple[Operation, ...]
    snapshots: tuple[Snapshot, ...]
    recorded: int  # operations, with those that were dropped

    @property
    def statistics(self) -> dict[str, float]:
        """Of the current value, as in a scan."""
        row = _measured(self.value)[2][0]
        return {key: row[key] for key in _STATISTICS}

    def difference(self, first: str | int, second: str | int) -> dict[str, float]:
        """How the second snapshot differs from the first. Each is a label (the latest that has it) or an index."""
        a, b = self._snapshot(first), self._snapshot(second)
        if a.values.shape != b.values.shape:
            raise NumstabError(
                f"{a.label!r} has shape {list(a.values.shape)}, but {b.label!r} has {list(b.values.shape)}."
            )
        reference, format = (format_of(each.values.dtype) or FP64 for each in (a, b))
        measures = difference_measures(difference(a.values, b.values, format), reference, format)
        return {key: measures[key] for key in _DIFFERENCES}

    def _snapshot(self, key: str | int) -> Snapshot:
        if isinstance(key, int) and -len(self.snapshots) <= key < len(self.snapshots):
            return self.snapshots[key]
        if found := next((each for each in reversed(self.snapshots) if each.label == key), None):
            return found
        raise NumstabError(
            f"{self.label} has no snapshot {key!r}. It has {[each.label for each in self.snapshots][-8:]}."
        )

    def _differences(self) -> Iterator[dict[str, Any]]:
        """Of each snapshot from the first and the latest before it that have its shape."""
        earlier: dict[tuple[int, ...], list[int]] = {}
        for index, later in enumerate(self.snapshots):
            alike = earlier.setdefault(later.values.shape, [])
            for other in dict.fromkeys(alike[:1] + alike[-1:]):
                yield {"from": self.snapshots[other].label, "to": later.label} | self.difference(other, index)
            alike.append(index)

    def __str__(self) -> str:
        dropped = (
            f", of which the first {lost:,} were dropped" if (lost := self.recorded - len(self.operations)) else ""
        )
        lines = [f"{self.label} (id {self.id}): {list(shape_of(self.value))}, {_range_text(self.statistics)}"]
        lines.append(f"{counted(self.recorded, 'operation')}{dropped}")
        for each in self.operations:
            given = ", ".join(str(v) if key.isdigit() else f"{key}={v}" for key, v in each.parameters.items())
            took = "" if math.isnan(each.duration) else f" in {each.duration * 1e3:.3g} ms"
            shapes = f"{list(each.shape_before)} -> {list(each.shape_after)}"
            lines.append(f"  {each.number}. {each.name}({given}){took}: {shapes}, {_range_text(each.statistics)}")
        lines.append(counted(len(self.snapshots), "snapshot"))
        lines += [f"  {each.label}: {_range_text(each.statistics)}" for each in self.snapshots]
        lines += [
            f"  {d['from']} -> {d['to']}: SQNR {d['sqnr_db']:.1f} dB, largest change {d['max_abs_error']:.4g}"
            for d in self._differences()
        ]
        return "\n".join(lines)


def _range_text(statistics: dict[str, float]) -> str:
    special = "".join(
        f", {statistics[key]:,} {word}" for key, word in (("nan", "NaN"), ("inf", "infinite")) if statistics[key]
    )
    return "from {min:.4g} to {max:.4g}, mean {mean:.4g}, std {std:.4g}".format(**statistics) + special


def to_run(histories: Sequence[History]) -> Run:
    """A row's `step` is its operation's number."""
    labels = [history.label for history in histories]
    rows, described = [], []
    for position, history in enumerate(histories):
        name = history.label if labels.count(history.label) == 1 else f"{history.label} (id {history.id})"
        operations = [*filter(None, [history._start]), *history.operations]
        for each in operations:
            own = {"step": each.number, "op": each.name, "seconds": each.time - operations[0].time}
            shared = {"name": name, "module": name, "position": position, "op_type": "other", "role": "activation"}
            rows += [
                row | own | shared | {"metadata": json.dumps(each.parameters)} for row in each._rows if row["count"]
            ]
        listed = [
            {
                "number": each.number,
                "operation": each.name,
                "parameters": json.dumps(each.parameters),
                "duration": each.duration,
            }
            | {"shape_before": str(list(each.shape_before)), "shape_after": str(list(each.shape_after))}
            | each.statistics
            for each in operations
        ]
        snapshots = [{"label": each.label, "after": each.after} | each.statistics for each in history.snapshots]
        if operations:
            described.append(TensorHistory(name, listed, snapshots, list(history._differences())))
    if not rows:
        raise NumstabError("Nothing has been tracked yet.")
    count = counted(sum(len(history.operations) for history in histories), "operation")
    evidence = f"{count} on {counted(len(described), 'tensor')}, from a TensorTracker. A step is an operation's number."
    run = Run(RunKind.HISTORY, "TensorTracker", from_rows(rows), {}, (), evidence)
    return replace(judge_tensors(run, Thresholds()), details=HistoryDetails(described).as_dict())
