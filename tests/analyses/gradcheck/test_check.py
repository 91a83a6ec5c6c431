import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from numstab_core.analyses.gradcheck import gradient_settings
from tests.analyses.gradcheck.cases import BUGS, RIGHT, X, normal, one_element_off, with_backward
from tests.models import failures


def check(function, x, **options):
    return ns.check_gradients(function, {"x": x}, **options)


@pytest.mark.parametrize("method", ["central", "forward"])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_gradient_passes(name, method):
    report = check(*RIGHT[name], method=method)
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize("method", ["central", "forward"])
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_fails_and_a_common_one_is_named(name, method):
    report = check(*BUGS[name], method=method)
    assert report.verdict == "fail", str(report)
    if " " not in name:
        assert report.inputs["x"].bug == name


def test_the_reported_failures_fail_with_their_cause():
    branch, upstream = (
        ns.check_gradients(*case()) for case in (failures.where_unused_branch, failures.backward_ignores_upstream)
    )
    assert (branch.verdict, upstream.verdict, upstream.inputs["0"].bug) == ("fail", "fail", "upstream_ignored")
    assert "PowBackward0" in str(branch)
    assert branch.inputs["0"].failures[0].index == (0,)


@pytest.mark.parametrize(
    "function",
    [
        torch.tanh,
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, (1000,)),
        lambda x: x.square().mean(),
        F.leaky_relu,
    ],
    ids=["tanh", "softmax", "layer_norm", "mean", "leaky_relu"],
)
def test_one_element_in_a_million_that_is_5_percent_off_is_found_and_named(function):
    x = normal(1000, 1000)
    report = check(one_element_off(function, 765_432), x, elements=10).inputs["x"]
    assert [failure.index for failure in report.failures] == [(765, 432)]
    assert report.failures[0].analytical / report.failures[0].numerical == pytest.approx(1.05, rel=1e-4)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.relu, normal(10**6)),
        (torch.relu, normal(10**5).round()),
        (torch.log, normal(10**5).abs()),
        (torch.tanh, normal(10**6)),
    ],
)
def test_a_large_right_gradient_passes_despite_kinks_and_edges(function, x):
    report = check(function, x, elements=20)
    assert report.verdict == "pass", str(report)


def test_figures_are_those_of_the_mathematics():
    wrong = with_backward(lambda x: x.square().sum(), lambda x, up: up * (2 * x + torch.tensor([0, 1.0, 0, -3])))
    report = check(wrong, torch.tensor([2.0, 1000, -3, 0.5]), rtol=1e-4).inputs["x"]
    assert (report.checked, report.failed, report.pass_percent) == (4, 2, 50)
    assert [(f.index, f.analytical, f.numerical) for f in report.failures] == [
        ((3,), pytest.approx(-2), pytest.approx(1, rel=1e-4)),
        ((1,), pytest.approx(2001), pytest.approx(2000)),
    ]
    assert report.errors("abs_error") == pytest.approx({"max": 3, "mean": 1, "std": np.std([0, 1, 0, 3])}, rel=1e-4)


@pytest.mark.parametrize("function", [torch.relu, torch.abs, lambda x: x.floor() + x])
def test_a_kink_is_a_kink_and_no_failure(function):
    report = check(function, torch.tensor([-1.5, 0.0, 2.5]))
    assert (report.verdict, report.inputs["x"].elements["status"].tolist()) == ("pass", ["pass", "kink", "pass"])


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda x: x + 1e18, "too noisy"),
        (lambda x: 1e-9 * x**2, "would pass anything"),
        (lambda x: x.softmax(-1).sum(), "would pass anything"),
        (lambda x: x + torch.tensor(np.random.default_rng().normal(size=(6, 6))), "too noisy"),
        (torch.log, "NaN or infinite value"),
    ],
)
def test_what_cannot_be_decided_is_no_pass_and_no_failure(function, note):
    report = check(function, X)
    assert (report.verdict, note in str(report)) == ("inconclusive", True), str(report)


def test_a_module_is_checked_with_its_parameters_and_left_alone():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    state = torch.get_rng_state()
    report = ns.check_gradients(layer, {"src": normal(3, 2, 8).float()}, elements=120)
    assert report.verdict == "pass", str(report)
    assert list(report.inputs) == ["src", *dict(layer.named_parameters())]
    assert (layer.linear1.weight.dtype, layer.linear1.weight.grad) == (torch.float32, None)
    assert torch.equal(state, torch.get_rng_state())


def test_several_inputs_and_outputs_each_get_a_verdict():
    def function(a, b, unused, count):
        return {"sum": a * count, "pair": (a * b.detach(), b.argmax())}

    report = ns.check_gradients(function, {"a": X, "b": X.numpy(), "unused": 1.0, "count": 3})
    assert {name: found.verdict for name, found in report.inputs.items()} == {
        "a": "pass",
        "b": "fail",
        "unused": "pass",
    }


def test_a_supplied_gradient_is_an_expression_or_a_dump():
    up = normal(6, 6, seed=2)
    for gradient, options, verdict in [
        ("upstream * (1 - out**2)", {}, "pass"),
        ("1 - tanh(x)**2", {}, "pass"),
        ("upstream * (1 - out)", {}, "fail"),
        ((up / X.cosh() ** 2).bfloat16(), {"upstream": up}, "pass"),
        (up / X.cosh() ** 2, {}, "fail"),
    ]:
        assert ns.check_gradients("tanh(x)", {"x": X}, {"x": gradient}, **options).verdict == verdict
    with pytest.raises(ns.NumstabError, match="looks transposed"):
        ns.check_gradients("tanh(x)", {"x": X[:2]}, {"x": "out.T"})


def test_each_setting_is_honoured():
    slightly = BUGS["half a percent"]
    assert [check(*slightly, **o).verdict for o in ({}, {"rtol": 0.01}, {"comparison": "norm"})] == [
        "fail",
        "pass",
        "fail",
    ]
    small = one_element_off(torch.sin, 3, 1.002)
    assert [check(small, X, comparison=how).verdict for how in ("elementwise", "norm")] == ["fail", "pass"]
    assert check(lambda x: 1e-9 * x**2, X, atol=1e-14).verdict == "pass"
    assert [check(torch.sin, normal(2000), elements=n).inputs["x"].checked for n in (7, "all")] == [7, 2000]
    coarse = check(torch.exp, torch.zeros(1), step=1e-3, method="forward").inputs["x"].elements["numerical"][0]
    assert coarse == pytest.approx(np.expm1(1e-3) / 1e-3)


def test_settings_survive_json_and_are_checked():
    chosen = gradient_settings.GradientSettings(step=1e-6, elements="all", method="forward")
    assert gradient_settings.from_json(gradient_settings.to_json(chosen).encode("utf-8-sig"), "s.json") == chosen
    for bad in ({"step": 0}, {"rtol": "1"}, {"elements": 0}, {"method": "up"}, {"colour": 1}, {"version": 2}, []):
        with pytest.raises(ns.NumstabError):
            gradient_settings.from_json(json.dumps(bad).encode(), "s.json")


def test_the_step_sweep_and_the_bits_in_each_format():
    report = check(torch.exp, X).inputs["x"]
    assert report.step_errors[1e-2] == pytest.approx(report.step_errors[1e-3] * 100, rel=0.01)
    assert report.step_errors[1e-12] > report.step_errors[1e-5] < report.step_errors[1e-2]
    assert report.correct_bits == pytest.approx({"fp32": 24, "bf16": 8, "fp16": 11}, abs=1.5)


def test_a_backward_that_ignores_strides_fails_on_a_transposed_input():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, upstream):
            return 2 * upstream * context.saved_tensors[0].as_strided((6, 8), (8, 1))

    x = torch.linspace(1, 2, 48).reshape(8, 6).T
    assert [ns.check_gradients(Square, {"x": each}).verdict for each in (x, x.contiguous())] == ["fail", "pass"]


def test_a_masked_log_softmax_passes():
    mask, x = torch.eye(6, 8).bool(), torch.linspace(-2, 2, 48).reshape(6, 8)
    assert ns.check_gradients(lambda x: x.masked_fill(mask, -torch.inf).log_softmax(-1), {"x": x}).verdict == "pass"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_under_weight_norm_can_be_checked():
    assert ns.check_gradients(torch.nn.utils.weight_norm(torch.nn.Linear(3, 3)), torch.eye(3)).verdict == "pass"


@pytest.mark.parametrize(("steep", "gentle"), [(1e5, 1), (1, 1e-5)])
def test_a_steep_output_hides_no_fault_in_another(steep, gentle):
    assert check(lambda x: (x * steep, x.sin() * gentle, x.detach() * 0), X).verdict == "pass"
    assert check(lambda x: (x * steep, x.detach().sin() * gentle), X).verdict == "fail"


def test_formats_in_which_the_function_fails_are_named_with_the_error():
    def wide_only(x):
        if x.element_size() < 4:
            raise TypeError("too narrow")
        return x.sin()

    report = check(wide_only, X)
    assert (report.verdict, list(report.inputs["x"].correct_bits)) == ("pass", ["fp32"])
    assert report.notes == (
        "It cannot be run in bf16 and fp16 to count the correct bits there (TypeError: too narrow).",
    )
    dumped = check(wide_only, X, gradients={"x": X.cos().half()})
    assert "Autograd gives no gradient of x in fp16 (TypeError: too narrow)" in str(dumped)


def test_a_submodule_that_cannot_be_checked_alone_is_named():
    class Label(nn.Module):
        def forward(self, x):
            return "no tensor"

    class Wrong(nn.Module):
        def __init__(self):
            super().__init__()
            self.label = Label()

        def forward(self, x):
            self.label(x)
            return x * x.detach()

    report = check(Wrong(), X)
    assert report.verdict == "fail"
    assert "label could not be checked alone" in str(report)
