"""The first step that is not finite gets its op, its line and its cause, and training is left as it was."""

import inspect
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from tests.models import reports
from tests.training.loops import kinds


class Block(nn.Module):
    """`function` takes effect once `gain` is raised."""

    def __init__(self, function):
        super().__init__()
        self.up_proj, self.down_proj, self.drop = nn.Linear(8, 16), nn.Linear(16, 8), nn.Dropout(0.2)
        self.function, self.gain = function, 0.0

    def forward(self, x):
        h = self.drop(self.up_proj(x))
        return self.down_proj(self.function(h, self.gain) if self.gain else h)


def grows(h, gain):
    return (h * gain).exp()


def train(path, function=grows, loss_of=None, batch_of=None, by_hand=False, wrap=lambda model: model, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Block(function), nn.Linear(8, 1))
    optimizer, running, losses = torch.optim.SGD(model.parameters(), 1e-3), wrap(model), []
    with ns.record(model, path, **options) if path else nullcontext() as recorder:
        for step in range(6):
            model[2].gain = 1e3 * (step == 3 and function is not None)
            x = batch_of(step) if batch_of else torch.randn(16, 8)
            loss = loss_of(running(x), step) if loss_of else running(x).square().mean()
            loss.backward()
            if by_hand:
                for weight in model.parameters():
                    weight.data -= 1e-3 * weight.grad
            else:
                optimizer.step()
            recorder and recorder.step(loss)
            optimizer.zero_grad()
            losses.append(loss.item())
    return model, losses, torch.rand(1)


def failure(tmp_path, **options):
    train(tmp_path / "train.numstab", **options)
    run = ns.load(tmp_path / "train.numstab")
    assert (run.verdict, run.findings[0].kind, run.findings[0].step) == ("unsafe", "non_finite", 3)
    return run.findings[0], run.details["curves"]["fault"][3]


@pytest.mark.parametrize(
    "how",
    [{}, {"by_hand": True}, {"wrap": lambda m: torch.compile(m, backend="eager")}],
    ids=["modules", "by hand", "compiled"],
)
def test_an_exp_between_two_layers_is_named_with_its_line(tmp_path, how):
    finding, phase = failure(tmp_path, **how)
    assert (phase, finding.module, finding.op) == ("forward", "2", "exp")
    assert f"test_diagnosis.py:{inspect.getsourcelines(grows)[1] + 1}" in finding.message


@pytest.mark.parametrize(
    ("function", "phase", "op", "words"),
    [
        (lambda h, gain: h.relu().log(), "forward", "log", "no finite value at 0"),
        (lambda h, gain: h / h.relu(), "forward", "div", "divides by 0"),
        (lambda h, gain: (h * gain).softmax(-1).log(), "forward", "log", "which softmax"),
        (lambda h, gain: h.abs().sqrt(), "backward", "sqrt", "derivative of sqrt"),
        (lambda h, gain: torch.where(h > 0, h**1.5, h), "backward", "pow", "derivative of pow"),
        (lambda h, gain: h + F.cross_entropy(h, torch.full((16,), -100)), "loss", "cross_entropy_loss", "no labels"),
    ],
)
def test_each_cause_is_told(tmp_path, function, phase, op, words):
    finding, found = failure(tmp_path, function=function)
    assert (found, finding.module, finding.op) == (phase, "2", op)
    assert words in f"{finding.message} {finding.advice}"


def test_a_bad_batch_is_not_blamed_on_the_model(tmp_path):
    finding, phase = failure(tmp_path, function=None, batch_of=lambda step: torch.randn(16, 8) / (step != 3))
    assert (phase, finding.module, "its input 1 is infinite" in finding.message) == ("batch", "", True)


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda y, step: (y.square().mean() * (step != 3)).log(), "the loss is infinite"),
        (lambda y, step: (y.square().mean() * (step != 3)).sqrt(), "the gradient that it sends into the model is not"),
    ],
)
def test_a_loss_outside_the_model_is_told_from_the_model(tmp_path, loss_of, words):
    finding, phase = failure(tmp_path, function=None, loss_of=loss_of)
    assert (phase, words in finding.message) == ("loss", True)
    assert "log can cause that" in finding.message or "sqrt can cause that" in finding.message


def test_running_the_step_again_changes_no_weight_buffer_or_random_number(tmp_path):
    def spoils_the_gradient(h, gain):
        return h.abs().sqrt()

    watched, plain = (train(path, spoils_the_gradient) for path in (tmp_path / "train.numstab", None))
    torch.testing.assert_close(
        (watched[0].state_dict(), *watched[1:]), (plain[0].state_dict(), *plain[1:]), rtol=0, atol=0, equal_nan=True
    )


def test_a_healthy_run_is_never_run_again(tmp_path):
    calls = []
    train(
        tmp_path / "t.numstab",
        None,
        wrap=lambda model: model.register_forward_hook(lambda *_: calls.append(1)) and model,
    )
    assert len(calls) == 6


def test_the_saved_step_fails_again_in_a_trace_of_a_model_with_other_weights(tmp_path):
    model, *_ = train(tmp_path / "train.numstab", save_failure=(step := tmp_path / "step.safetensors"))
    assert model[0].weight.isnan().all()
    model[2].gain = 1e3
    finding = ns.trace(model, data=step, format="bf16").findings[0]
    assert (finding.kind, finding.module, finding.op) == ("overflow", "2", "exp")
    with pytest.raises(ns.NumstabError, match="a step of another model"):
        ns.trace(nn.Linear(8, 8), data=step)
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    with pytest.raises(ns.NumstabError, match=r"new \.safetensors file"):
        ns.record(model, tmp_path / "other.numstab", save_failure=tmp_path / "model.safetensors")


def recorded(name, fixed, path):
    (case,) = (case for case in reports.CASES if case.name == name)
    (model, (x,)), dtype = case.build(fixed), {"fp16": torch.float16, "bf16": torch.bfloat16}[case.format]
    if case.recipe == "cast":
        model, x = model.to(dtype), x.to(dtype)
    (part := getattr(model, case.culprit)).set_up(dtype)
    if getattr(part, "only_trained", False):
        model.requires_grad_(False)
        part.requires_grad_()
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 3e-3)
    with ns.record(model, path, optimizer) as recorder:
        for _ in range(200):
            with torch.autocast("cpu", dtype, enabled=case.recipe == "autocast"):
                loss = (model(x).float() - x[:, :4].float()).square().mean()
            loss.backward()
            optimizer.step()
            getattr(part, "after_step", lambda: None)()
            recorder.step(loss)
            optimizer.zero_grad()
    return ns.load(path)


def test_adam_in_half_is_blamed_on_the_optimizer_s_eps(tmp_path):
    finding = recorded("adam_in_half", False, tmp_path / "a.numstab").findings[0]
    assert (finding.module, "the optimizer is at fault" in finding.message, "eps, 1e-08" in finding.message) == (
        "prompt",
        True,
        True,
    )
    assert recorded("adam_in_half", True, tmp_path / "b.numstab").verdict != "unsafe"


def test_an_average_that_never_moves_is_found(tmp_path):
    run = recorded("ema_never_moves", False, tmp_path / "a.numstab")
    assert (run.verdict != "safe", run.findings[0].kind, run.findings[0].name) == (True, "lost_updates", "ema.average")
    healthy = recorded("ema_never_moves", True, tmp_path / "b.numstab")
    assert (healthy.verdict, any("bf16" in each.advice for each in kinds(healthy).values() if each.is_serious)) == (
        "safe",
        False,
    )


def test_the_log_of_a_softmax_whose_zeros_go_unused_is_told_to_use_log_softmax(tmp_path):
    finding, phase = failure(tmp_path, function=lambda h, gain: (h * gain).softmax(-1).log().amax(-1, True) + h)
    assert (phase, finding.op, finding.advice) == ("backward", "log", "Use log_softmax.")


def test_a_step_that_cannot_be_run_again_is_logged_once_and_training_goes_on(tmp_path, caplog):
    calls = []

    def only_once(h, gain):
        calls.append(gain)
        if len(calls) > 1:
            raise KeyError("no second run")
        return grows(h, gain)

    train(tmp_path / "run.numstab", only_once)
    assert caplog.text.count("could not run the step again to find the op at fault (KeyError: 'no second run')") == 1
    assert "non_finite" in [finding.kind for finding in ns.load(tmp_path / "run.numstab").findings]
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)
