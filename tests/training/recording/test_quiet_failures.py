"""Failures that a loop hides from its loss curve: by a guard, by ending, or by staying finite."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import numstab_core as ns
from tests.training.loops import kinds


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.numstab"


def small():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
    return model, torch.optim.Adam(model.parameters(), 1e-2)


def update(recorder, optimizer, loss):
    loss.backward()
    optimizer.step()
    recorder.step(loss)
    optimizer.zero_grad()


@pytest.mark.parametrize(("guard", "kind"), [("raise", "non_finite"), ("continue", "dropped_batch")])
def test_a_guard_against_nan_does_not_hide_it(path, guard, kind):
    model, optimizer = small()
    with suppress(FloatingPointError), ns.record(model, path, optimizer) as recorder:
        for step in range(9):
            if (loss := model(torch.randn(4, 8) * (torch.nan if step == 7 else 1)).square().mean()).isfinite():
                update(recorder, optimizer, loss)
            elif guard == "raise":
                raise FloatingPointError
    first = ns.load(path).findings[0]
    assert (first.kind, first.is_serious, first.step, "the batch is at fault" in first.message) == (kind, True, 7, True)


def test_weights_that_the_last_update_spoilt_are_found(path):
    model, optimizer = small()
    with ns.record(model, path, optimizer) as recorder:
        for rate in (0.01, 0.01, torch.nan):
            optimizer.param_groups[0]["lr"] = rate
            update(recorder, optimizer, model(torch.randn(4, 8)).square().mean())
    assert (ns.load(path).verdict, ns.load(path).findings[0].name) == ("unsafe", "0.weight")


@pytest.mark.parametrize("scale", [1, 2**16])
def test_gradients_that_underflow_in_fp16_are_told_to_use_a_scaler(path, scale):
    (model, optimizer), scaler = small(), torch.amp.GradScaler("cpu", scale, enabled=scale > 1)
    with ns.record(model, path, optimizer, every=2) as recorder:
        for x in torch.randn(6, 256, 8):
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(model(x), x) * 1e-4
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder.step(loss)
            optimizer.zero_grad()
    run = ns.load(path)
    assert run.verdict == "safe" if scale > 1 else "GradScaler" in kinds(run)["underflow"].advice


@pytest.mark.parametrize(("rate", "stalls"), [(0.0, False), (0.002, True)])
def test_an_average_that_moves_through_data_is_told_from_a_frozen_teacher(path, rate, stalls):
    (model, optimizer), teacher = small(), small()[0].bfloat16().requires_grad_(False)
    with ns.record(nn.ModuleDict({"student": model, "teacher": teacher}), path, optimizer, every=5) as recorder:
        for x in torch.randn(21, 4, 8):
            update(recorder, optimizer, nn.functional.mse_loss(model(x), x))
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.data.lerp_(fast.data.bfloat16(), rate)
    assert (ns.load(path).verdict != "safe") == stalls


def test_a_teacher_that_runs_without_gradients_is_named(path):
    (model, optimizer), teacher = small(), Applied(torch.log)
    with ns.record(nn.ModuleDict({"student": model, "teacher": teacher}), path, optimizer) as recorder:
        with torch.no_grad():
            target = teacher(x := torch.randn(4, 8))
        update(recorder, optimizer, nn.functional.mse_loss(model(x), target))
    assert (ns.load(path).findings[0].module, ns.load(path).findings[0].op) == ("teacher", "log")


def test_the_loss_of_an_earlier_part_of_a_step_is_among_the_suspects(path):
    model, optimizer = small()
    with ns.record(model, path, optimizer, save_failure=path.with_suffix(".safetensors")) as recorder:
        model(torch.randn(4, 8)).log().mean().backward()
        model(torch.randn(4, 8)).mean().backward()
        recorder.step()
    assert "In the loss, log can cause that" in ns.load(path).findings[0].message
    assert ns.trace(model, data=path.with_suffix(".safetensors")).findings[0].kind == "unread"


def test_a_derivative_inside_a_reentrant_checkpoint_is_named_and_its_saved_step_is_not_safe(path):
    (model, optimizer), step = small(), path.with_suffix(".safetensors")
    model[1] = Applied(lambda x: checkpoint(lambda h: h + (h * 0).sqrt(), x, use_reentrant=True))
    with ns.record(model, path, optimizer, save_failure=step) as recorder:
        update(recorder, optimizer, model(torch.randn(4, 8)).square().mean())
    assert ns.load(path).findings[0].op == "sqrt"
    assert "--backward" in ns.trace(model, data=step).findings[0].message


@pytest.mark.parametrize(("size", "verdict"), [(1, "safe"), (1000, "unsafe")])
def test_running_statistics_that_overflow_behind_a_finite_loss(tmp_path, size, verdict):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(8, affine=False), nn.Linear(8, 1, bias=False)).half()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ns.record(model, tmp_path / "t.numstab", optimizer) as recorder:
        for x in torch.randn(12, 64, 8):
            (model((x * size).half()).float() - x.sum(1, True)).square().mean().backward()
            optimizer.step()
            recorder.step()
            optimizer.zero_grad()
    run = ns.load(tmp_path / "t.numstab")
    spoilt = [] if model[0].running_var.isfinite().all() else ["0.running_var"]
    assert (run.verdict, [each.name for each in run.findings if each.is_serious]) == (verdict, spoilt)


def test_a_network_whose_units_have_all_died(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    nn.init.constant_(model[0].bias, -1e3)
    with ns.record(model, tmp_path / "t.numstab", every=1) as recorder:
        for x in torch.randn(4, 64, 8):
            (model(x) - 1).square().mean().backward()
            recorder.step()
            model.zero_grad()
    found = {each.name for each in ns.load(tmp_path / "t.numstab").findings if each.kind == "vanishing_gradient"}
    assert found == {"0.weight.grad", "2.weight.grad"}


@pytest.mark.parametrize(("formats", "verdict"), [("fp16,bf16", "unsafe"), ("fp16", "risky")])
def test_leaving_out_the_format_that_a_run_trains_in_does_not_clear_it(path, formats, verdict):
    model = nn.Linear(64, 1, bias=False, dtype=torch.bfloat16)
    with torch.no_grad():
        model.weight.fill_(1)
        model.weight[0, 0] = 0
    optimizer = torch.optim.SGD(model.parameters(), 2**-12)  # an eighth of the least that moves a 1 in bf16
    with ns.record(model, path, optimizer, formats=formats) as recorder:
        for _ in range(12):
            update(recorder, optimizer, model(torch.ones(1, 64, dtype=torch.bfloat16)).sum())
    assert (model.weight[0, 1:] == 1).all()
    assert ns.load(path).verdict == verdict
