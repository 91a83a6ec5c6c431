import math

import numpy as np
import pytest
import torch

import numstab_core as ns
from numstab_core.training.analysis import what_if
from numstab_core.training.analysis.what_if import MixedPrecision
from tests.training.loops import train


@pytest.mark.parametrize("settings", [(65536.0, 2.0, 0.5, 7), (1000.0, 1.7, 0.8, 3)])
def test_the_scaler_follows_torchs_step_for_step(settings):
    ours, theirs = ns.LossScaler(*settings), torch.amp.GradScaler("cpu", *settings)
    weight, random = torch.zeros(3, requires_grad=True), np.random.default_rng(0)
    optimizer, scales = torch.optim.SGD([weight], 0.0), set()
    for size in 2.0 ** random.uniform(-6, 3, 300):
        loss = (weight.half().float() * size).sum()
        assert ours.scale(loss) == theirs.scale(loss)
        theirs.scale(loss).backward()
        overflow = ours.has_overflow(np.float32([size]) * np.float32(ours.get_scale()))
        unscaled = ours.unscale({"w": weight.grad})["w"]
        theirs.step(optimizer)
        theirs.update()
        torch.testing.assert_close(unscaled, weight.grad, rtol=2e-7, atol=0)
        assert ours.update(overflow) == theirs.get_scale()
        optimizer.zero_grad()
        scales.add(ours.get_scale())
    assert len(scales) > 3


def test_the_scale_stays_within_its_bounds():
    scaler = ns.LossScaler(growth_interval=1)
    assert [scaler.update(True) for _ in range(200)][-1] == 1
    assert [scaler.update(False) for _ in range(200)][-1] == 2**32


def test_checks_judge_the_values_as_cast():
    fp16, bf16 = ns.LossScaler(), ns.LossScaler(format="bf16")
    assert [fp16.has_overflow([None, np.float32([x])]) for x in (65519, 65520, math.nan)] == [False, True, True]
    assert [fp16.has_underflow(torch.tensor([x])) for x in (0.0, 2.0**-25, 2.0**-24)] == [False, True, False]
    assert not bf16.has_overflow(np.float32([1e30]))


def test_a_scaler_resumes_from_its_state():
    first, second = ns.LossScaler(growth_interval=2), ns.LossScaler(8.0, growth_interval=2)
    first.update(False)
    second.load_state_dict(first.state_dict())
    assert second.update(False) == 131072


@pytest.mark.parametrize(
    "settings", [{"growth_factor": 1}, {"backoff_factor": 1}, {"init_scale": 0.5}, {"growth_interval": 0}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ns.NumstabError, match=next(iter(settings))):
        ns.LossScaler(**settings)


def test_the_sweep_of_uploaded_gradients_agrees_with_real_casts():
    x = np.random.default_rng(0).normal(0, 1e-6, (300, 300)).astype(np.float32)
    found = what_if.forecast(ns.scan({"fc.weight.grad": x}), MixedPrecision(scaling=False))
    for row in found.swept.query("scale >= 0.25").itertuples():
        with np.errstate(over="ignore"):
            y = (x * row.scale).astype(np.float16).astype(np.float64) / row.scale
        assert (row.overflow > 0) == np.isinf(y).any()
        if not row.overflow:
            assert row.sqnr_db == pytest.approx(10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2)), abs=0.6)
            assert row.underflow == pytest.approx(np.mean(y == 0), abs=1e-4)
    assert found.verdict == "risky"
    assert found.window.max == 2.0 ** math.floor(math.log2(65520 / np.abs(x).max()))


def test_each_mode_gives_its_own_forecast(tmp_path):
    train(tmp_path / "t.numstab", 2, lr=1e-5, every=1)
    run = ns.load(tmp_path / "t.numstab")
    settings = [("mixed", True, 256.0), ("mixed", True, 2.0**24), ("bf16", False), ("fp32", False)]
    assert [what_if.forecast(run, MixedPrecision(*s)).verdict for s in settings] == ["safe", "unsafe", "risky", "safe"]


def test_no_scale_is_advised_for_an_overflow_between_recorded_steps(tmp_path):
    def enlarge(step, model):
        if step == 3:
            model.first.weight *= 1000
            model.second.weight *= 1000

    train(tmp_path / "t.numstab", 5, scaler=torch.amp.GradScaler("cpu", 256.0), before=enlarge, every=10)
    found = what_if.forecast(ns.load(tmp_path / "t.numstab"), MixedPrecision())
    assert (found.verdict, found.window.max) == ("unsafe", None)
    assert "second" in found.message


def test_replaying_the_scaler_that_ran_gives_its_scales_and_skips(tmp_path):
    train(tmp_path / "t.numstab", 60, scaler=torch.amp.GradScaler("cpu", 2.0**20, growth_interval=5), every=1)
    run = ns.load(tmp_path / "t.numstab")
    replayed, real = what_if.replay(run, ns.LossScaler(2.0**20, growth_interval=5)), run.details["curves"]
    assert (replayed["loss_scale"].tolist(), replayed["skipped"].tolist()) == (real["loss_scale"], real["skipped"])
    assert sum(real["skipped"]) > 8
    assert not what_if.replay(run, ns.LossScaler(16.0))["skipped"].any()


def test_distilgpt2s_window_is_the_measured_one(hub_model):
    text = (  # that it was measured on
        "The quick brown fox jumps over the lazy dog. Floating point numbers have limited precision, "
        "so small rounding errors can accumulate in deep neural networks."
    )
    window = ns.trace(hub_model("distilbert/distilgpt2"), text, backward=True).details["loss_scale"]
    assert math.log2(window["min"]) == pytest.approx(4, abs=1)
    assert window["max"] == 2**13
    assert 2**7 <= window["recommended"] <= 2**9


def test_no_scale_helps_when_the_forward_pass_overflows():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    torch.nn.init.constant_(model[0].weight, 3e4)
    window = ns.trace(model, torch.ones(2, 4), backward=True).details["loss_scale"]
    assert (window["min"], window["max"]) == (None, None)
    assert window["advice"] == "No loss scale can help: the forward pass overflows fp16, in module 0."
