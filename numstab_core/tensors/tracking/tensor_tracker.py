"""Follows single tensors through people's own NumPy or torch code."""

import itertools
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from numstab_core.base.errors import NumstabError
from numstab_core.base.settings import check_types, with_changes
from numstab_core.numerics.arrays import is_torch_tensor
from numstab_core.results.run import Run
from numstab_core.tensors.tracking import history as histories
from numstab_core.tensors.tracking.history import History, Operation, Snapshot

_PRESETS: dict[str, dict[str, Any]] = {
    "minimal": {"max_operations": 100, "max_snapshots": 10},
    "comprehensive": {"max_operations": 10_000, "max_snapshots": 1000, "auto_snapshots": True},
    "filtered": {},
}
_MOST_DROPPED = 256  # operations that wait to be thinned out, since judging one costs as much as judging many


@dataclass(frozen=True)
class TensorTrackerSettings:
    """The keywords that `TensorTracker` and its `configure` take."""

    enabled: bool = True
    max_operations: int = 1000  # of each tensor; the oldest are dropped, but their faults still count
    max_snapshots: int = 100  # likewise, but automatic ones go before labelled ones
    auto_snapshots: bool = False
    operations: Iterable[str] | None = None  # the names to record; None for all

    def __post_init__(self) -> None:
        check_types(self)
        if self.operations is not None:
            names = [self.operations] if isinstance(self.operations, str) else self.operations
            names = list(names) if isinstance(names, Iterable) else [names]
            if not all(isinstance(name, str) for name in names):
                raise NumstabError(f"operations must be names, or None for all, not {self.operations!r}.")
            object.__setattr__(self, "operations", frozenset(names))


@dataclass
class _Tracked:
    """The changing state of one tracked tensor. A History is a frozen view of it."""

    label: str
    value: Any
    start: Operation | None
    operations: deque[Operation] = field(default_factory=deque)
    snapshots: list[Snapshot] = field(default_factory=list)
    recorded: int = 0
    dropped: list[Operation] = field(default_factory=list)  # thinned out, now and then, to those that tell
    unmeasured: int = 0  # values in the results that were not logged


class TensorTracker:
    """Records what is done to tensors, and keeps copies of them on request."""

    def __init__(self, **settings: Any) -> None:
        self._lock = threading.RLock()
        self._settings = with_changes(TensorTrackerSettings(), settings)
        self._tracked: dict[int, _Tracked] = {}
        self._ids = itertools.count()

    @classmethod
    def preset(cls, name: str, **settings: Any) -> Self:
        """Make a tracker with the settings `minimal`, `comprehensive`, or `filtered`, which needs `operations`.

        The first keeps 100 operations and 10 snapshots. The second keeps 10,000 and 1,000, and takes them by itself.
        """
        if name not in _PRESETS:
            raise NumstabError(f"{name!r} is not a preset. Choose from {', '.join(_PRESETS)}.")
        if name == "filtered" and settings.get("operations") is None:
            raise NumstabError("The filtered preset needs the names to record, as in operations=['matmul'].")
        return cls(**_PRESETS[name] | settings)

    @property
    def settings(self) -> TensorTrackerSettings:
        return self._settings

    def configure(self, **changes: Any) -> None:
        """Change some settings. If one is invalid, none is changed."""
        with self._lock:
            self._settings = with_changes(self._settings, changes)
            for tracked in self._tracked.values():
                self._trim(tracked)

    def track(self, tensor: Any, label: str) -> int:
        """Start to follow a tensor. Returns its id, which is never used again."""
        start = histories.operation(0, "track", {}, math.nan, (), tensor) if self._settings.enabled else None
        with self._lock:
            id = next(self._ids)
            self._tracked[id] = _Tracked(str(label), tensor, start, unmeasured=0 if start else _size_of(tensor))
        return id

    def untrack(self, id: int) -> None:
        with self._lock:
            self._find(id)
            del self._tracked[id]

    def clear(self) -> None:
        with self._lock:
            self._tracked.clear()

    def tracked(self) -> dict[int, str]:
        """Each id's label."""
        with self._lock:
            return {id: tracked.label for id, tracked in self._tracked.items()}

    def get(self, id: int) -> History:
        """What is known of a tensor now. It prints as a report."""
        with self._lock:
            tracked = self._find(id)
            return History(
                id=id,
                label=tracked.label,
                value=tracked.value,
                _start=tracked.start,
                operations=tuple(tracked.operations),
                snapshots=tuple(tracked.snapshots),
                recorded=tracked.recorded,
                _dropped=tuple(tracked.dropped),
                _unmeasured=tracked.unmeasured,
            )

    def apply(self, id: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time `function(value, *args, **kwargs)`, make its result the current value, and return it."""
        before = self._find(id).value
        name = getattr(function, "__name__", type(function).__name__)
        if not self._wants(name):
            return self.record(id, name, function(before, *args, **kwargs))
        shape = histories.shape_of(before)
        started = _clock(before)
        result = function(before, *args, **kwargs)
        return self._add(id, name, result, dict(enumerate(args)) | kwargs, _clock(result) - started, shape)

    def record(self, id: int, name: str, result: Any, /, **parameters: Any) -> Any:
        """Note an operation that has been done already, and so is not timed. Returns `result`."""
        tracked = self._find(id)
        if not self._wants(name):
            with self._lock:
                tracked.value = _without_indices(result)
                tracked.unmeasured += _size_of(tracked.value)
            return result
        return self._add(id, str(name), result, parameters, math.nan, histories.shape_of(tracked.value))

    def snapshot(self, id: int, label: str) -> Snapshot | None:
        """Keep a copy of the current value. Returns None if the tracker is off."""
        with self._lock:
            if not self._settings.enabled:
                return None
            self._log_change_in_place(id)
            return self._keep(self._find(id), str(label), automatic=False)

    def to_run(self) -> Run:
        """The histories as a Run, to save and open in the dashboard."""
        with self._lock:
            all_histories = [self.get(id) for id in self._tracked]
        return histories.to_run(all_histories)

    def _find(self, id: int) -> _Tracked:
        if not isinstance(id, int) or self._tracked.get(id) is None:
            raise NumstabError(f"No tensor is tracked under the id {id!r:.60}. Use the id that `track` returned.")
        return self._tracked[id]

    def _wants(self, name: str) -> bool:
        return self._settings.enabled and (self._settings.operations is None or name in self._settings.operations)

    def _log_change_in_place(self, id: int) -> None:
        """Log an operation if the value's statistics are no longer those of the last one, so that it is judged."""
        tracked = self._find(id)
        last = tracked.operations[-1] if tracked.operations else tracked.start
        if last and not tracked.unmeasured and repr(last.statistics) != repr(self.get(id).statistics):  # NaN equals NaN
            self._add(id, "changed in place", tracked.value, {}, math.nan, last.shape_after)

    def _add(
        self, id: int, name: str, result: Any, parameters: dict[Any, Any], seconds: float, before: tuple[int, ...]
    ) -> Any:
        with self._lock:
            tracked = self._find(id)
            value = _without_indices(result)
            tracked.operations.append(
                histories.operation(tracked.recorded + 1, name, parameters, seconds, before, value)
            )
            tracked.value = value
            tracked.recorded += 1
            if self._settings.auto_snapshots:
                self._keep(tracked, f"after {name} ({tracked.recorded})", automatic=True)
            self._trim(tracked)
        return result

    def _keep(self, tracked: _Tracked, label: str, automatic: bool) -> Snapshot:
        snapshot = histories.snapshot(label, tracked.recorded, automatic, tracked.value)
        tracked.snapshots.append(snapshot)
        self._trim(tracked)
        return snapshot

    def _trim(self, tracked: _Tracked) -> None:
        """Drop the oldest operations and snapshots that are past the limits. Automatic snapshots go first."""
        while len(tracked.operations) > self._settings.max_operations:
            tracked.dropped.append(tracked.operations.popleft())
        if len(tracked.dropped) > _MOST_DROPPED:
            tracked.dropped = histories.telling_operations(tracked.dropped)
        while len(tracked.snapshots) > self._settings.max_snapshots:
            del tracked.snapshots[next((i for i, snapshot in enumerate(tracked.snapshots) if snapshot.automatic), 0)]


def _size_of(value: Any) -> int:
    """How many values a result has. It is not read, so one without a shape counts as a single value."""
    return math.prod(getattr(value, "shape", ()))


def _without_indices(result: Any) -> Any:
    """The values of an op's result. Ops such as max, sort and unique give whole numbers beside them."""
    if not isinstance(result, tuple) or len(result) < 2 or not all(hasattr(part, "dtype") for part in result):
        return result
    are_indices = all("int" in str(part.dtype) for part in result[1:])
    return result[0] if are_indices and (hasattr(result, "indices") or "int" not in str(result[0].dtype)) else result


def _clock(value: Any) -> float:
    """The time once the value is ready: an accelerator returns before it has computed."""
    if is_torch_tensor(value) and not value.is_cpu:
        sys.modules["torch"].accelerator.synchronize(value.device)
    return time.perf_counter()
