"""What a recording says of a fault must be true: its cause, its place, and the loss scale that would mend it."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.results.showing.kinds import headline
from numstab_core.training.analysis import what_if
from numstab_core.training.recording.measuring import step_tensors
from tests.training.loops import Net, kinds, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.numstab"


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))


def tiny_loss(model, x, size, dtype=torch.float16):
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return nn.functional.mse_loss(model(x), x[:, :4]) * size


def unscaled_run(path, size, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recorder = ns.record(model, path, optimizer) if path else None
    for x in torch.randn(45, 32, 16):
        tiny_loss(model, x, size).backward()
        optimizer.step()
        if recorder:
            recorder.step()
        optimizer.zero_grad()
    if recorder:
        recorder.close()
    return path and ns.load(path)


@pytest.mark.parametrize("size", [1e-5, 1e-7, 1e-9])
def test_the_scale_that_is_advised_for_flushed_gradients_keeps_them(path, size):
    run = unscaled_run(path, size, model := small())
    scale = what_if.forecast(run, what_if.MixedPrecision()).window.recommended
    x = torch.randn(32, 16)
    true = torch.autograd.grad(tiny_loss(model, x, size, None), model[0].weight)[0].double()
    kept = torch.autograd.grad(tiny_loss(model, x, size) * scale, model[0].weight)[0].double() / scale
    assert (kept - true).norm() < 2e-3 * true.norm()
    assert "underflow" in kinds(run)
    assert not what_if.replay(run, ns.LossScaler(scale, max_scale=2.0**40))["skipped"].any()


def test_running_a_step_again_changes_no_weight(path):
    unscaled_run(path, 1e-5, recorded := nn.Sequential(small(), nn.Dropout(0.1)))
    unscaled_run(None, 1e-5, plain := nn.Sequential(small(), nn.Dropout(0.1)))
    assert ns.load(path).details["rescaled_steps"] == [0, 20, 40]
    assert all(map(torch.equal, recorded.parameters(), plain.parameters()))


def test_no_scale_is_advised_where_the_step_cannot_be_run_again(path):
    calls = []
    (model := small())[1].register_forward_hook(lambda *_: calls.append(1))
    window = what_if.forecast(unscaled_run(path, 1e-5, model), what_if.MixedPrecision()).window
    assert (window.recommended, "cannot show" in window.advice, len(calls)) == (None, True, 45)


def test_a_run_that_diverges_is_told_so_and_its_finite_gradients_are_not_called_infinite(path):
    torch.manual_seed(0)
    model, true = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.7)
    with ns.record(model, path, optimizer) as recorder:
        for x in torch.randn(30, 16, 8):
            (model(x) - x[:, :1]).square().mean().backward()
            true.append(float(torch.cat([weight.grad.double().flatten() for weight in model.parameters()]).norm()))
            optimizer.step()
            recorder.step()
            optimizer.zero_grad()
    run = ns.load(path)
    failure = kinds(run)["non_finite"]
    assert run.details["curves"]["grad_norm"][: failure.step] == pytest.approx(true[: failure.step], rel=1e-4)
    assert ("learning rate" in failure.advice, "root" in failure.advice) == (True, False)


def test_a_norm_whose_square_overflows_is_still_finite(path):
    with ns.record(model := nn.Linear(4, 1, bias=False), path) as recorder:
        model(torch.full((4,), 1e25)).sum().backward()
        recorder.step()
    assert ns.load(path).details["curves"]["grad_norm"] == pytest.approx([2e25])


def test_a_fault_in_the_loss_blames_no_layer(path):
    with ns.record(model := small(), path) as recorder:
        model(torch.randn(8, 16)).log().mean().backward()
        recorder.step()
    assert headline(ns.load(path)) == "The run breaks at step 0, in the loss."


class Spoiling(nn.Module):
    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def forward(self, h):
        return self.spoil(h)


@pytest.mark.parametrize("as_hook", [False, True])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda h: h / 0, "divides by 0."), (lambda h: h * math.nan, "that is NaN"), (lambda h: h * math.inf, "infinity")],
)
def test_a_constant_that_spoils_a_value_is_blamed_where_it_stands(path, spoil, words, as_hook):
    model = small()
    if as_hook:
        model[1].register_forward_hook(lambda module, inputs, h: spoil(h))
    else:
        model[1] = Spoiling(spoil)
    with ns.record(model, path) as recorder:
        model(torch.randn(8, 16)).mean().backward()
        recorder.step()
    first = ns.load(path).findings[0]
    assert (first.module, words in first.message) == ("1", True), first.message


def test_a_hook_that_makes_a_nan_only_once_is_blamed_too(path):
    factors = iter([math.nan, 1, 1, 1])
    (model := small())[1].register_forward_hook(lambda module, inputs, h: h * next(factors))
    with ns.record(model, path) as recorder:
        model(torch.randn(8, 16)).mean().backward()
        recorder.step()
    assert ns.load(path).findings[0].module == "1"


def test_a_failure_of_the_recorder_stops_no_training_and_is_not_safe(path, monkeypatch, caplog):
    def refuse(*_):
        raise NotImplementedError("no kernel")

    plain = train()[1]
    monkeypatch.setattr(step_tensors, "measure", refuse)
    assert train(path, every=2)[1] == plain
    run = ns.load(path)
    assert (run.verdict, "no kernel" in run.findings[0].message, len(caplog.records)) == ("risky", True, 1)
    assert run.details["curves"]["loss"] == pytest.approx(plain)


def test_a_later_step_without_a_loss_does_not_raise(path):
    with ns.record(model := Net(), path) as recorder:
        model(torch.randn(4, 8)).mean().backward()
        recorder.step()
        recorder.step()
    assert ns.load(path).details["curves"]["step"] == [0, 1]


def log_with(folder, losses, *others, **figures):
    history = [{"step": 10 * index, "loss": loss, **figures} for index, loss in enumerate(losses, 1)]
    (path := folder / "trainer_state.json").write_text(json.dumps({"log_history": [*history, *others]}))
    return ns.load(path)


def test_a_log_whose_loss_drops_to_zero_is_dead_and_one_that_converges_there_is_not(tmp_path):
    dead = log_with(tmp_path, [2 - index / 50 for index in range(20)] + [0.0] * 20)
    assert (dead.verdict, dead.findings[0].kind, dead.findings[0].step) == ("unsafe", "dead_loss", 210)
    assert log_with(tmp_path, [round(2 * 0.6**index, 4) for index in range(40)]).verdict == "safe"
    assert log_with(tmp_path, [0.0] * 40, grad_norm=0.3).verdict == "safe", "as a policy's loss is"
    assert log_with(tmp_path, [0.0] * 40).verdict == "unsafe"


def test_a_log_with_a_nan_evaluation_is_not_safe(tmp_path):
    run = log_with(tmp_path, [2 - index / 50 for index in range(20)], {"step": 200, "eval_loss": math.nan})
    assert (run.verdict, [check.name for check in run.checks if check.status != "passed"]) == (
        "unsafe",
        ["The loss is alive"],
    )


@pytest.mark.parametrize(("length", "verdict"), [(1, "safe"), (3, "risky")])
def test_a_spike_counts_only_if_it_lasts(tmp_path, length, verdict):
    losses = [1 + 0.01 * math.sin(index) + 5 * (30 <= index < 30 + length) for index in range(60)]
    assert log_with(tmp_path, losses).verdict == verdict


@pytest.mark.parametrize("use", ["queue", "counter", "constant"])
def test_state_in_16_bits_is_blamed_only_if_its_updates_are_rounded_away(path, use):
    model = Net()
    model.register_buffer("state", (torch.randn(100, 8) if use == "queue" else torch.full((8,), 250.0)).bfloat16())

    def update(step, model):
        if use == "queue":
            model.state[step] = torch.randn(8)
        elif use == "counter":
            model.state = model.state + 1

    train(path, 20, copy.deepcopy(model), before=update, every=2)
    blamed = [finding.name for finding in ns.load(path).findings if finding.is_serious]
    assert blamed == (["state"] if use == "counter" else [])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return (self.query(x) @ self.key(x).mT).softmax(-1) @ x.tanh()


@pytest.mark.parametrize("size", [1, 400])
def test_scores_that_no_module_gives_out_count_in_the_forecast_for_fp16(path, size):
    torch.manual_seed(0)
    x = size * torch.randn(2, 8, 16)
    with ns.record(model := Attention(), path) as recorder:
        model(x).square().mean().backward()
        recorder.step()
    with torch.autocast("cpu", torch.float16):
        real = "safe" if model(x).isfinite().all() else "unsafe"
    run = ns.load(path)
    assert (run.details["precisions"][1]["verdict"], run.verdicts["fp16"], real == "safe") == (real, real, size == 1)


def test_a_loss_that_is_scaled_and_then_not_used_is_noticed(path):
    optimizer, scaler = torch.optim.SGD((model := small()).parameters(), 0.1), torch.amp.GradScaler("cpu")
    with ns.record(model, path) as recorder:
        scaler.scale(loss := model(torch.randn(8, 16)).square().mean())
        loss.backward()
        scaler.step(optimizer)
        recorder.step(loss)
    assert "once too often" in kinds(ns.load(path))["gradient_size"].message


def test_a_run_in_which_only_idle_weights_are_trained_is_unsafe(path):
    model = nn.ModuleDict({"used": small().requires_grad_(False), "idle": nn.Linear(2, 2)})
    optimizer = torch.optim.SGD(model["idle"].parameters(), 0.1)
    with ns.record(model, path, optimizer) as recorder:
        for x in torch.randn(8, 8, 16):
            model["used"](x.requires_grad_()).square().mean().backward()
            optimizer.step()
            recorder.step()
    assert kinds(ns.load(path))["no_gradient"].severity == "unsafe"


def test_a_log_that_converges_at_once_has_no_explosion_and_a_flat_one_is_called_flat(tmp_path):
    history = [{"step": step, "loss": 0.01**step, "grad_norm": 0.1**step} for step in range(20)]
    assert log_with(tmp_path, [], *history).verdict == "safe"
    assert "has not fallen" in headline(log_with(tmp_path, [2 + math.sin(step) / 100 for step in range(40)]))
