import logging

import pytest
import torch
from torch import nn

import numstab_core as ns
from tests.analyses.trace.test_failures import HEALTHY, normal
from tests.models.failures import Chain


def linear(weight=None, bias=None):
    torch.manual_seed(0)
    layer = nn.Linear(16, 16)
    if weight is not None:
        layer.weight.data *= weight
        layer.bias.data *= weight
    if bias is not None:
        layer.bias.data[:] = bias
    return layer


@pytest.mark.parametrize(
    ("stages", "test", "kind", "layer"),
    [
        ({"fc": linear(bias=torch.inf), "act": nn.Tanh()}, "parameters", "invalid_values", "fc"),
        ({"fc": linear(1e8), "act": nn.Tanh()}, "parameters", "extreme_parameters", "fc"),
        ({"absorb": lambda x: (x + 1e8) - 1e8}, "precision", "precision_loss", "absorb"),
        ({"sink": lambda x: x - 1e9, "act": nn.ReLU(), "fc": linear()}, "activations", "activation_overflow", "sink"),
        ({"fc": linear(1e-12), "up": lambda x: x * 1e12}, "activations", "activation_underflow", "fc"),
        ({f"s{i}": nn.Sigmoid() for i in range(30)}, "gradients", "gradient_underflow", "input"),
        ({"fc": linear(), "gain": lambda x: x * 1e5}, "gradients", "gradient_overflow", "fc"),
        ({"fc": linear(), "root": lambda x: (x * 0).sqrt()}, "gradients", "invalid_values", "fc"),
        ({"wave": lambda x: (x.sum() * 1e4).sin()}, "loss", "loss_instability", ""),
        ({"root": torch.sqrt}, "forward", "invalid_values", ""),
        ({"fc": nn.Linear(3, 3)}, "forward", "exception", "fc"),
    ],
)
def test_each_fault_fails_its_test_with_its_layer(stages, test, kind, layer):
    report = ns.check_stability(Chain(**stages), normal(8, 16))
    assert (report.passed, report.tests[test].passed) == (False, False)
    assert report.tests[test].score < 1
    assert (kind, layer) in [(finding.kind, finding.module) for finding in report.findings]
    assert len(report.advice) == len(set(report.advice)) > 0
    assert report.score == pytest.approx(sum(result.score for result in report.tests.values()) / 6)


@pytest.mark.parametrize("name", [name for name in HEALTHY if name not in ("in place", "dropout")])
def test_healthy_models_with_masks_or_dropout_pass(name):
    torch.manual_seed(0)
    report = ns.check_stability(*HEALTHY[name](), mode="quick")
    assert (report.passed, report.score, report.findings) == (True, 1, ())


def test_the_comprehensive_check_runs_every_test_on_every_input():
    model = Chain(fc=linear(), act=nn.Tanh(), drop=nn.Dropout(), head=linear())
    report = ns.check_stability(model, normal(8, 16), mode="comprehensive")
    assert report.passed, report.findings
    assert report.grid.groupby("test").size().tolist() == [1 + 10 + 5] * 6
    assert report.tests["forward"].metrics["successful_passes"] == 16
    assert model.training
    grid = ns.check_stability(Chain(unit=lambda x: x / x.norm()), normal(8, 16), mode="comprehensive").grid
    assert grid.query("test == 'forward' and not passed")["input"].tolist() == ["all 0"]


def test_metrics_are_those_of_plain_torch():
    model, x = linear(), normal(8, 16)
    tests = ns.check_stability(model, x, loss=lambda y: y.sum()).tests
    y = model(x).detach()
    exact = x.double() @ model.weight.detach().double().T + model.bias.detach()
    model(x).sum().backward()
    assert tests["parameters"].metrics["total"] == 16 * 17
    assert tests["activations"].metrics["peak"] == float(y.abs().max())
    assert tests["forward"].metrics["output_variance"] == pytest.approx(float(y.var(correction=0)))
    assert tests["precision"].metrics["max_relative_error"] == pytest.approx(float((y - exact).norm() / exact.norm()))
    assert tests["loss"].metrics["mean"] == pytest.approx(float(y.sum()), abs=0.01)
    assert tests["gradients"].metrics["max_norm"] == pytest.approx(
        float(torch.hypot(model.weight.grad.norm(), model.bias.grad.norm()))
    )


def test_randomness_is_reported_apart_from_precision():
    result = ns.check_stability(Chain(drop=nn.functional.dropout), normal(8, 16)).tests["precision"]
    assert (result.passed, result.metrics["repeat_error"] > 0.5) == (True, True)


@pytest.mark.parametrize(
    ("setting", "test"),
    [
        ({"precision_tolerance": 1e-12}, "precision"),
        ({"overflow_threshold": 0.5}, "activations"),
        ({"underflow_threshold": 99}, "activations"),
        ({"min_gradient_norm": 99}, "gradients"),
        ({"max_gradient_norm": 1e-3}, "gradients"),
        ({"max_loss_variation": 1e-12}, "loss"),
        ({"random_inputs": 1, "input_range": 1e8, "max_gradient_norm": 1e12}, "activations"),
    ],
)
def test_each_bound_is_honoured(setting, test):
    tests = ns.check_stability(linear(), normal(8, 16), **setting).tests
    assert [name for name, result in tests.items() if not result.passed] == [test]


def test_iterations_and_verbosity_are_honoured_and_bad_settings_refused(caplog):
    calls = []
    with caplog.at_level(logging.INFO, "numstab"):
        ns.check_stability(
            linear(), normal(8, 16), iterations=7, verbose=True, loss=lambda y: calls.append(1) or y.sum()
        )
    assert (len(calls), len(caplog.messages)) == (7 + 1, 6)
    for bad in ({"iterations": 1}, {"mode": "slow"}, {"overflow_threshold": -1}, {"colour": 1}):
        with pytest.raises(ns.NumstabError):
            ns.check_stability(linear(), normal(8, 16), **bad)


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "microsoft/resnet-50"])
def test_healthy_real_models_pass_with_the_defaults(model, hub_model):
    report = ns.check_stability(hub_model(model))
    assert report.passed, report.findings
