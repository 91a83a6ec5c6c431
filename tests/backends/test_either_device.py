"""Where a CPU and a GPU round differently, the worse one decides, unless the user names theirs."""

import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.precision.python_code import compile_fix
from tests.backends.cuda_cases import cancelling_factors, emulated
from tests.models.failures import Chain


def layer_with(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data.copy_(weight)
    return layer


def test_a_number_that_a_cpu_rounds_to_infinity_is_not_safe():
    model = Chain(shift=lambda x: x + 70000.0, scale=lambda x: x / x.amax())
    x = torch.linspace(-50000, -45000, 64)
    assert model(x.half()).isnan().all()
    for device in (None, "cpu"):
        run = ns.trace(model, x, device=device)
        assert (run.verdict, run.findings[0].module) == ("unsafe", "shift")
    assert "That is on a CPU" in ns.trace(model, x).findings[0].message


def test_a_number_that_a_cpu_rounds_onto_its_operand_is_blamed():
    model = Chain(shift=lambda x: x - 1.0004, invert=lambda x: x / x.abs())
    x = torch.tensor([1.0, 2.0, 0.5])
    assert model(x.half()).isnan().any()
    finding = ns.trace(model, x).findings[0]
    assert (finding.severity, finding.module) == ("unsafe", "shift")
    assert "That is on a CPU" in finding.message


def test_a_plan_mends_what_only_a_cpu_gets_wrong():
    model = nn.Sequential(layer_with(torch.eye(4)), Chain(shift=lambda x: (x * 100 + 70000.0) / 1000))
    batches = [torch.rand(8, 4) * 20 - 600 for _ in range(4)]
    plan = ns.plan(model, batches)
    assert plan.met
    assert compile_fix(plan.code)(model)(batches[0]).isfinite().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 0.1,
        lambda x: torch.add(x, x, alpha=-1.003),
        lambda x: x.clone().sub_(other=0.3),
        lambda x: (1 + (x - 0.5) / 50).prod(-1),
        lambda x: nn.functional.conv_transpose1d(x[:1, None], x[1:2, None, :500]),
        lambda x: torch.addbmm(x[:2, :2], x.view(-1, 2, 2), x.view(-1, 2, 2)),
    ],
)
def test_where_a_cpu_rounds_more_the_values_are_those_of_plain_torch(function):
    x = torch.rand(4, 1000, generator=torch.Generator().manual_seed(0)).half()
    assert not torch.equal(function(x), function(x.float()).half())
    assert torch.equal(emulated(function, x), function(x))


def test_a_sum_that_only_a_gpu_stalls_is_safe_for_a_user_with_a_cpu():
    groups = torch.arange(2).repeat_interleave(3000)[:, None].expand(-1, 16)
    model = Chain(pool=lambda x: x.new_zeros(2, 16).scatter_reduce(0, groups, x, "mean", include_self=False))
    x = torch.rand(6000, 16, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 4, 16)
    run = ns.trace(model, x, "bf16", output_kind="values")
    assert (run.verdict, run.findings[0].kind) == ("unsafe", "absorption")
    assert "That is on a GPU" in run.findings[0].message
    assert ns.trace(model, x, "bf16", output_kind="values", device="cpu").verdict == "safe"
    assert ns.plan(model, [x, x + 0.01], "bf16", output_kind="values", device="cpu").met


@pytest.mark.parametrize(("format", "size", "kind"), [("fp16", 256, "overflow"), ("bf16", 16, "cancellation")])
def test_partial_sums_that_overflow_or_cancel_count_unless_they_are_forbidden(format, size, kind):
    x, weight = cancelling_factors(size)
    model = nn.Sequential(layer_with(weight))
    run = ns.trace(model, x, format, output_kind="values")
    switch = f"allow_{format}_reduced_precision_reduction"
    assert (run.verdict, run.findings[0].kind, run.findings[0].module) == ("unsafe", kind, "0")
    assert switch in run.findings[0].advice
    assert ns.trace(model, x, format, output_kind="values", device="cpu").verdict == "safe"
    setattr(torch.backends.cuda.matmul, switch, False)
    try:
        assert ns.trace(model, x, format, output_kind="values").verdict == "safe"
    finally:
        setattr(torch.backends.cuda.matmul, switch, True)


@pytest.mark.parametrize(
    "product",
    [
        lambda x, weight: nn.functional.linear(x[None], weight, bias=weight[:, 0]),
        lambda x, weight: torch.addmm(weight[:, 0], x, weight.T),
        lambda x, weight: x[0] @ weight.T,
        lambda x, weight: torch.bmm(x[None], weight.T[None]),
        lambda x, weight: torch.baddbmm(weight[:, 0], x[None], weight.T[None]),
    ],
)
def test_a_long_product_is_rounded_once_unless_a_partial_sum_goes_wrong(product):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-20, 20, (rows, 1024), generator=generator).half() for rows in (8, 32))
    assert torch.equal(emulated(lambda x: product(x, weight), x), product(x.double(), weight.double()).half())
    x, weight = (factor.half() for factor in cancelling_factors(256))
    assert product(x.double(), weight.double()).abs().max() < 1000
    assert not emulated(lambda x: product(x, weight), x).isfinite().all()
