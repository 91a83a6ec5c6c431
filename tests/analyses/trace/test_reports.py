"""Publicly reported failures get the right op, advice that was tried, and a fix. Their mended twins are safe."""

import pytest
import torch
from torch import nn

import numstab_core as ns
from tests.models import reports
from tests.models.failures import Chain

TRACED = {case.name: case for case in reports.CASES if case.tool == "trace"}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def traced(name, fixed=False):
    case = TRACED[name]
    return ns.trace(*case.build(fixed), case.format, case.recipe)


@pytest.mark.parametrize("name", TRACED)
def test_the_reported_op_is_named_and_its_twin_is_safe(name):
    run, case = traced(name), TRACED[name]
    assert (run.verdict, run.findings[0].module, run.findings[0].op in case.ops) == ("unsafe", case.culprit, True)
    assert traced(name, fixed=True).verdict == "safe"


def test_a_sum_that_stalls_gets_all_the_blame_from_its_real_kernel():
    run = traced("graph_sum_stalls")
    top = run.table.sort_values("share").iloc[-1]
    assert (run.findings[0].kind, top["share"] > 0.95, top["share_basis"]) == ("absorption", True, "measured")


def test_another_format_is_advised_only_where_it_works():
    assert ns.trace(*TRACED["alibi_from_zero"].build(False), "fp16").verdict != "safe"
    assert "fp16" not in traced("alibi_from_zero").findings[0].advice
    lifted = Chain(lift=lambda x: x + 100, lower=lambda x: x - 100)
    assert ns.trace(lifted, normal(64), "fp16").verdict == "safe"
    assert "Or use fp16" in ns.trace(lifted, normal(64), "bf16").findings[0].advice
    near = Chain(grow=lambda x: x * 1e5, lift=lambda x: x + 1e7, lower=lambda x: x - 1e7)
    assert "bf16" not in ns.trace(near, normal(64), "fp16").findings[0].advice


def test_keeping_one_module_is_said_to_fall_short_where_it_does():
    twice = Chain(a=lambda x: (x + 99) - 99, b=lambda x: (x * 1.3 + 99) - 99)
    assert "is not enough" in ns.trace(twice, normal(256), "bf16").findings[0].advice
    assert "the output was safe" in traced("moe_selection_bias").findings[0].advice


def test_shares_that_do_not_explain_the_error_say_so():
    """The model takes another branch in 16 bits, which no rounding shows."""
    model = Chain(branch=lambda x: x * (1.0 if x.dtype == torch.float32 else 2.0), scale=lambda x: x * 1.1)
    assert "that single ops explain" in ns.trace(model, normal(64), "bf16").findings[0].message


def test_an_overflow_in_fp32_is_measured_in_float64():
    model, (x, decay) = TRACED["chunked_scan_inverse_decay"].build(False)
    finding = traced("chunked_scan_inverse_decay").findings[0]
    assert finding.kind == "overflow"
    true = float((-decay.double().cumsum(0)).exp().max())
    assert float(finding.message.split("reaches ")[1].split()[0]) == pytest.approx(true, rel=0.01)
    with pytest.raises(ns.NumstabError, match="exp in scan"):
        ns.plan(model, (x, decay), "bf16")


@pytest.mark.parametrize(
    ("stages", "module", "words"),
    [
        ({"root": torch.sqrt}, "root", "has no finite value at -"),
        ({"mask": lambda x: x.masked_fill(x < 9, -torch.inf), "softmax": nn.Softmax(-1)}, "softmax", "mask's -inf"),
        ({"softmax": lambda x: (x * 200).softmax(-1), "log": lambda p: p * p.log()}, "log", "softmax in softmax"),
        (
            {"mask": lambda x: x.masked_fill(x < -1, -torch.inf).softmax(-1), "up": lambda p: (p * 900).exp()},
            "up",
            "exp",
        ),
    ],
)
def test_other_nans_in_fp32_get_their_op_and_cause(stages, module, words):
    finding = ns.trace(Chain(**stages, after=nn.Linear(16, 4)), normal(4, 16)).findings[0]
    assert (finding.module, words in finding.message) == (module, True)


def tf32(x):
    return torch.from_numpy(ns.cast(x.detach(), "tf32"))


@pytest.mark.parametrize("layer", [nn.Linear(64, 8), nn.Conv1d(64, 8, 1)], ids=str)
def test_tf32_rounds_the_factors_and_nothing_else(layer):
    x = normal(64, 64)
    low = torch.func.functional_call(layer, {"weight": tf32(layer.weight)}, tf32(x)).detach().double()
    true = layer(x).detach().double()
    expected = 10 * torch.log10(true.square().sum() / (true - low).square().sum())
    assert ns.trace(layer, x, "tf32").details["output"]["sqnr_db"] == pytest.approx(float(expected), abs=0.1)


def test_the_advice_for_tf32_works_and_leaves_torch_s_switches_alone():
    model, inputs = TRACED["tf32_cdist"].build(False)
    model.distance.register_forward_pre_hook(lambda *_: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    model.distance.register_forward_hook(lambda *_: setattr(torch.backends.cuda.matmul, "allow_tf32", True))
    assert ns.trace(model, inputs, "tf32").verdict == "safe"
    torch.backends.cuda.matmul.allow_tf32 = False
    traced("tf32_cdist")
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(16, 32), function, nn.Linear(32, 8)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def test_an_epsilon_that_grows_with_the_type_is_the_culprit():
    def unit(x):
        return (x := x * 1e-3) / (x.norm(dim=-1, keepdim=True) + torch.finfo(x.dtype).eps)

    first = ns.trace(Between(unit), torch.randn(64, 16), "bf16").findings[0]
    assert (first.kind, first.op) == ("constant", "add")
    assert "uses 0.00781 where the reference uses 1.19e-07" in first.message


def test_an_overflow_in_fp32_that_leaves_the_output_finite_is_judged_in_float64():
    model = Between(lambda x: (x := x * 1e20) * x.pow(2).mean(-1, keepdim=True).rsqrt())
    run = ns.trace(model, x := torch.randn(64, 16), "bf16")
    assert (run.verdict, run.findings[0].op, "in fp32 too" in run.findings[0].advice) == ("unsafe", "pow", True)
    assert ns.trace(Between(lambda x: 1 / (1 + (x * 0 + 100).exp()) + x), x, "bf16").verdict == "safe"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "safe"), (1000, "unsafe")])
def test_labels_beside_a_float_output_count_and_a_mask_does_not_dilute_them(offset, verdict):
    class Labelled(nn.Module):
        def forward(self, x):
            return {"features": x * 2, "labels": (x + offset).argmax(-1), "mask": torch.ones(10_000, dtype=torch.bool)}

    x = torch.stack([torch.randperm(16) / 16 for _ in range(64)])
    assert ns.trace(Labelled(), x, "bf16", output_kind="values").verdict == verdict
