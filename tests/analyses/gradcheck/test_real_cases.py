"""Narrow dumps, NumPy's habits, healthy layers that look odd, and the part of a module that is wrong."""

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from tests.models import reports

FUNCTIONS = {"tanh": torch.tanh, "softmax": lambda x: x.softmax(-1), "layer_norm": lambda x: F.layer_norm(x, (64,))}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [8, 64])
def test_torch_s_own_narrow_gradient_passes_and_one_element_a_tenth_off_fails(name, dtype, rows):
    torch.manual_seed(0)
    x, upstream = torch.randn(rows, 64).to(dtype).requires_grad_(), torch.randn(rows, 64).to(dtype)
    (dump,) = torch.autograd.grad(FUNCTIONS[name](x), x, upstream)
    assert ns.check_gradients(FUNCTIONS[name], {"x": x}, {"x": dump}, upstream=upstream).verdict == "pass"
    place = dump.abs().flatten().argsort()[dump.numel() * 4 // 5]
    dump.view(-1)[place] *= 1.1
    report = ns.check_gradients(FUNCTIONS[name], {"x": x}, {"x": dump}, upstream=upstream)
    assert [failure.index for failure in report.inputs["x"].failures] == [divmod(int(place), 64)]
    assert report.verdict == "fail"


X = np.array([[-1.5, 0.3, 2.0], [0.7, -0.2, 1.2]])


@pytest.mark.parametrize(
    ("text", "gradient"),
    [
        *((relu, 1.0 * (X > 0)) for relu in ("max(x, 0)", "max(0, x)", "np.maximum(0, x)", "max(x, 0.0)")),
        ("x * (x > 0).float()", 1.0 * (X > 0)),
        ("min(x, 0)", 1.0 * (X < 0)),
        ("pow(2, x)", np.log(2) * 2**X),
        ("np.power(x, 2)", 2 * X),
        ("np.clip(x, 0, 1)", 1.0 * ((X > 0) & (X < 1))),
        *((text, 1.0 * (X.max(0) == X)) for text in ("x.max(0)", "np.max(x, axis=0)", "torch.max(x, 0)")),
        ("np.var(x, axis=1, keepdims=True)", 2 * (X - X.mean(1, keepdims=True)) / 3),
        ("torch.nn.functional.relu(x)", 1.0 * (X > 0)),
    ],
)
def test_an_expression_means_what_people_mean(text, gradient):
    assert ns.check_gradients(text, {"x": X}, {"x": gradient}).verdict == "pass"


@pytest.mark.parametrize("text", ["max(x, 1)", "min(x, -1)"])
def test_a_number_that_could_be_an_axis_or_a_bound_is_refused(text):
    with pytest.raises(ns.NumstabError, match="ambiguous"):
        ns.check_gradients(text, {"x": X})


def test_the_function_and_the_submodule_with_a_wrong_backward_are_named():
    (case,) = (case for case in reports.CASES if case.name == "tanh_backward_brackets")
    report = ns.check_gradients(*case.build(False))
    assert (report.verdict, report.culprit) == ("fail", "the autograd.Function Function in squash")
    assert (ns.check_gradients(*case.build(True)).verdict, report.culprit in report.headline) == ("pass", True)


def test_a_detach_deep_inside_is_named_and_the_kinks_before_it_are_not():
    class Leaky(nn.Module):
        def forward(self, x):
            return x * x.detach()

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 8), nn.ReLU(), nn.ReLU(), nn.Sequential(nn.Dropout(0.2), Leaky()), nn.Linear(8, 2)
    )
    assert ns.check_gradients(model, torch.randn(4, 8)).culprit == "3.1"


def healthy(name):
    torch.manual_seed(0)
    if name == "lora":
        base = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0", "2"])), torch.randn(4, 8)
    if name == "padding":
        return nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 2)), torch.tensor([[1, 4, 0, 0]])
    return nn.Sequential(nn.Conv1d(3, 8, 3), nn.InstanceNorm1d(8, affine=True), nn.GELU()), torch.randn(2, 3, 16)


@pytest.mark.parametrize("name", ["lora", "padding", "instance norm"])
def test_a_healthy_model_passes_both_checks(name):
    assert ns.check_gradients(*healthy(name)).verdict == "pass"
    assert ns.check_stability(*healthy(name), mode="comprehensive").passed
