import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import numstab_core as ns


def test_ids_are_never_reused():
    tracker = ns.TensorTracker()
    first, second = tracker.track(np.ones(2), "a"), tracker.track(np.ones(2), "b")
    tracker.untrack(first)
    assert tracker.tracked() == {second: "b"}
    tracker.clear()
    assert tracker.track(np.ones(0), "c") not in (first, second)
    with pytest.raises(ns.NumstabError, match="No tensor is tracked"):
        tracker.get(first)


def test_an_operation_has_its_parameters_duration_shapes_and_statistics():
    def total(x, axis):
        time.sleep(0.01)
        return x.sum(axis)

    tracker = ns.TensorTracker()
    id = tracker.track(torch.tensor([[1.0, 2], [3, 6]]), "x")
    assert tracker.apply(id, total, axis=0).tolist() == [4, 8]
    (done,) = tracker.get(id).operations
    assert (done.name, done.parameters, done.shape_before, done.shape_after) == ("total", {"axis": 0}, (2, 2), (2,))
    assert done.duration >= 0.01
    assert (done.statistics["mean"], done.statistics["std"]) == (6, 2)
    assert "1. total(axis=0)" in str(tracker.get(id))


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_snapshots_are_copies_and_any_two_can_be_compared(make):
    tracker, x = ns.TensorTracker(), make([3.0, 4.0])
    id = tracker.track(x, "x")
    for label in "abc":
        tracker.snapshot(id, label)
        x[0] += 0.25
    found = tracker.get(id).difference("a", "c")
    assert (found["max_abs_error"], found["sqnr_db"]) == (0.5, pytest.approx(20))


def test_limits_hold_for_automatic_snapshots_too():
    tracker = ns.TensorTracker.preset("minimal", auto_snapshots=True)
    tracker.snapshot(id := tracker.track(np.zeros(1), "x"), "start")
    for _ in range(120):
        tracker.apply(id, np.add, 1)
    history = tracker.get(id)
    assert (len(history.operations), history.operations[0].number, len(history.snapshots)) == (100, 21, 10)
    assert history.difference("start", -1)["max_abs_error"] == 120


@pytest.mark.parametrize(("settings", "names"), [({"operations": ["add"]}, ["add"]), ({"enabled": False}, [])])
def test_what_is_not_recorded_still_moves_the_value(settings, names):
    tracker = ns.TensorTracker(**settings)
    id = tracker.track(np.ones(1), "x")
    tracker.apply(id, np.multiply, 5)
    assert tracker.apply(id, np.add, 1) == tracker.get(id).statistics["max"] == 6
    assert [operation.name for operation in tracker.get(id).operations] == names


def test_threads_lose_no_operation():
    tracker = ns.TensorTracker.preset("comprehensive")
    id = tracker.track(np.ones(50), "x")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: tracker.record(id, "fill", np.full(50, n)), range(400)))
    assert [operation.number for operation in tracker.get(id).operations] == list(range(1, 401))


def test_the_run_names_the_operation_that_leaves_the_range(tmp_path):
    tracker = ns.TensorTracker()
    id = tracker.track(np.float32([300]), "x")
    tracker.apply(id, np.negative)
    tracker.apply(id, np.square)
    tracker.to_run().save(tmp_path / "h.numstab")
    first = ns.load(tmp_path / "h.numstab").findings[0]
    assert (first.kind, first.format, first.step, first.op) == ("overflow", "fp16", 2, "square")


@pytest.mark.parametrize("settings", [{"max_operations": -1}, {"operations": 3}, {"enabled": "no"}, {"colour": 1}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ns.NumstabError, match=next(iter(settings))):
        ns.TensorTracker(**settings)


@pytest.mark.parametrize("function", [torch.max, torch.sort, torch.cummax])
def test_indices_that_come_with_the_values_are_not_counted(function):
    tracker, x = ns.TensorTracker(), torch.linspace(0, 1, 200).reshape(2, 100)
    result = tracker.apply(id := tracker.track(x, "x"), function, 1)
    assert (tracker.get(id).statistics["max"], int(result.indices.max())) == (1, 99)
    assert torch.equal(tracker.get(id).value, result.values)


def test_a_dropped_peak_still_counts_under_a_stricter_threshold():
    tracker = ns.TensorTracker(max_operations=2)
    id = tracker.track(np.ones(4), "x")
    for number in range(1, 600):
        tracker.record(id, "fill", np.full(4, 9000.0 if number == 7 else 1.0))
    table = tracker.to_run().table
    assert (table["peak"].max(), table["step"][table["peak"].idxmax()], len(table) < 20) == (9000, 7, True)


def test_a_fault_that_only_a_snapshot_saw_is_judged():
    tracker, x = ns.TensorTracker(), np.ones(4)
    id = tracker.track(x, "x")
    tracker.snapshot(id, "before")
    x[0] = np.nan
    tracker.snapshot(id, "after")
    tracker.snapshot(id, "again")
    assert [operation.name for operation in tracker.get(id).operations] == ["changed in place"]
    assert tracker.to_run().verdict == "unsafe"
