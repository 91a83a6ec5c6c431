import json

import numpy as np
import pytest
import torch

import numstab_core as ns

X = np.random.default_rng(0).normal(size=1000).astype(np.float32)
TINY = X * 1e-7


def test_a_record_holds_the_figures_of_the_definition():
    record = ns.PrecisionTracker().track("fc", torch.from_numpy(X), X.astype("f2"), "matmul", metadata={"lr": 0.1})
    bits = 10 * np.log10(np.sum(X.astype(float) ** 2) / np.sum((X.astype(float) - X.astype("f2")) ** 2)) / 6.02
    assert (record.input_bits, record.output_bits, record.bits_lost, record.relative_loss) == pytest.approx(
        (24, bits, 24 - bits, 1 - bits / 24)
    )
    assert (record.step, record.op_type, record.role, record.metadata) == (0, "matmul", "activation", {"lr": 0.1})


def test_queries_alerts_and_export(caplog, tmp_path):
    tracker = ns.PrecisionTracker()
    assert (tracker.has_problems(), len(tracker.timeline()), tracker.statistics()["count"]["all"]) == (False, 0, 0)
    for values in (X, TINY):
        tracker.track("fc", values, values.astype("f2"), "matmul")
    tracker.track("norm", X, X * np.nan, "norm", step=7)
    assert [(record.name, record.step) for record in tracker.problems()] == [("fc", 1), ("norm", 7)]
    assert [message.split(",")[0] for message in caplog.messages] == ["fc", "norm"]
    assert tracker.statistics()["above_threshold"].to_dict() == {"all": 2, "matmul": 1, "norm": 1}
    assert (len(tracker), len(tracker.records("fc")), tracker.timeline()["step"].tolist()) == (3, 2, [0, 1, 7])
    assert json.loads(tracker.to_json(), parse_constant=pytest.fail)["records"][2]["bits_lost"] == "NaN"
    tracker.to_run().save(tmp_path / "t.numstab")
    assert ns.load(tmp_path / "t.numstab").table["verdict"].tolist() == ["safe", "risky", "unsafe"]
    tracker.reset()
    assert (len(tracker), tracker.track("fc", X, X).step) == (0, 0)


@pytest.mark.parametrize("role", ["gradient", "activation", "weight"])
def test_each_role_can_be_turned_off(role):
    tracker = ns.PrecisionTracker(**{f"track_{role}s": False})
    kept = [each for each in ("gradient", "activation", "weight") if tracker.track("x", X, X, role=each)]
    assert (len(kept), role in kept) == (2, False)


def test_the_limit_threshold_and_alerts_can_be_changed(caplog):
    tracker = ns.PrecisionTracker(max_records=3, alerts=False)
    for _ in range(5):
        tracker.track("x", 40 * TINY, (40 * TINY).astype("f2"))
    assert ([record.step for record in tracker.records()], tracker.has_problems()) == ([2, 3, 4], True)
    tracker.configure(max_records=1, max_excess_bits=12)
    assert ([record.step for record in tracker.records()], tracker.has_problems()) == ([4], False)
    assert (tracker.settings.max_records, caplog.messages) == (1, [])


def test_sampling_is_seeded():
    def sampled(seed):
        tracker = ns.PrecisionTracker(sample_rate=0.25, seed=seed)
        return [step for step in range(400) if tracker.track("x", 1.0, 1.0)]

    assert sampled(1) == sampled(1) != sampled(2)
    assert 70 < len(sampled(1)) < 130


@pytest.mark.parametrize(
    "bad", [{"sample_rate": 2}, {"max_records": 0}, {"alerts": "no"}, {"max_excess_bits": -1}, {"colour": 1}]
)
def test_a_bad_setting_changes_nothing(bad):
    tracker = ns.PrecisionTracker()
    with pytest.raises(ns.NumstabError, match=next(iter(bad))):
        tracker.configure(seed=5, **bad)
    assert tracker.settings == ns.PrecisionTracker().settings


def test_a_shape_mismatch_raises_or_is_logged(caplog):
    tracker = ns.PrecisionTracker()
    with pytest.raises(ns.NumstabError, match=r"shape \[1000, 1\], but its reference has \[1000\]"):
        tracker.track("x", X, X[:, None])
    assert (tracker.try_track("x", X, X[:1]), len(tracker)) == (None, 0)
    assert "x was not tracked" in caplog.text
