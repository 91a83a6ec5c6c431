"""Every command gives the same verdict on the same module or graph."""

import copy

import pytest
import torch
from torch import nn

import numstab_core as ns
from tests.analyses.onnx.building import normal, rms_norm
from tests.models.failures import Chain
from tests.rules.plans import fixed, plain_cast_passes


def infinite_buffer():
    """The third feature's running variance is 750,000, so in fp16 that feature has no effect at all."""
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1), nn.Sigmoid())
    model[1].weight.data[:] = torch.tensor([1, 1, 0.05])
    batches = [torch.rand(256, 3) * torch.tensor([1, 100, 3000]) for _ in range(60)]
    for batch in batches:
        model(batch)
    return model.eval(), batches[:8]


class Normalise(nn.Module):
    def forward(self, rows):
        return rows / (rows * rows).sum(-1, keepdim=True).sqrt()


def one_long_row():
    """In fp16, the first row's sum of squares overflows, and that row comes out as zeros."""
    rows = torch.randn(1024, 256)
    rows[0] *= 20
    return Normalise(), [rows]


def exported():
    model, batches = one_long_row()
    return torch.export.export(model, (batches[0],)).module(), batches


def near_the_limit():
    return Chain(grow=lambda x: x * 5e4, shrink=lambda x: x / 5e4), [torch.rand(8, 16) for _ in range(4)]


def healthy():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh()), [torch.randn(8, 16) for _ in range(4)]


MODULES = {
    infinite_buffer: "unsafe",
    one_long_row: "unsafe",
    exported: "unsafe",
    near_the_limit: "risky",
    healthy: "safe",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("make", "verdict"), MODULES.items())
def test_trace_diff_and_plan_agree_on_a_module(make, verdict):
    model, batches = make()
    assert ns.trace(model, batches, "fp16").verdict == verdict
    assert ns.diff(model, None, batches, format="fp16").verdict == verdict
    assert ns.diff(model, copy.deepcopy(model), batches, format="fp16").verdict == verdict
    assert plain_cast_passes(ns.plan(model, batches, "fp16")) == (verdict == "safe")


def test_a_model_that_was_cast_beforehand_is_not_its_own_excuse():
    model, batches = infinite_buffer()
    cast = copy.deepcopy(model).half()
    assert cast[0].running_var.isinf().any()
    for run in (ns.trace(cast, [batch.half() for batch in batches], "fp16"), ns.diff(model, cast, batches)):
        assert (run.verdict, run.findings[0].module) == ("unsafe", "0")


def overflowing_mlp():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    model[2].weight.data *= 3e5
    return model, [torch.randn(8, 16) for _ in range(8)]


def large_inputs():
    """Its fix keeps only the input and the first ops in fp32, so every weight is in fp16."""
    model = nn.Sequential(Normalise(), nn.Linear(16, 16))
    return model, [1e5 * torch.randn(8, 16) for _ in range(8)]


@pytest.mark.parametrize("make", [infinite_buffer, overflowing_mlp, large_inputs, healthy])
def test_the_model_that_a_plan_has_fixed_is_safe_to_trace(make):
    model, batches = make()
    plan = ns.plan(model, batches, "fp16")
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    run = ns.trace(fixed(plan, model), batches, "fp16")
    assert run.verdict == "safe"
    assert run.details["output"]["sqnr_db"] < 100  # it did run in fp16


def test_a_model_in_mixed_types_is_judged_as_it_is_typed():
    class Mixed(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.narrow, self.wide = nn.Linear(16, 16, bias=False).half(), nn.Linear(16, 16, bias=False)
            self.narrow.weight.data = gain * torch.eye(16).half()
            self.wide.weight.data = 1e6 * torch.eye(16)

        def forward(self, x):
            return self.wide(self.narrow(x.half()).float())

    inputs = 1 + torch.rand(8, 16)
    assert Mixed(1)(inputs).isfinite().all()
    assert ns.trace(Mixed(1), inputs, "fp16").verdict == "safe"
    assert not Mixed(6e4)(inputs).isfinite().all()
    run = ns.trace(Mixed(6e4), inputs, "fp16")
    assert (run.verdict, run.findings[0].kind, run.findings[0].module) == ("unsafe", "overflow", "narrow")


def test_a_typed_module_gets_its_inputs_in_the_types_that_they_are_given_in():
    class Timed(nn.Linear):
        def forward(self, x, steps):
            return super().forward(x + steps.sin().half())

    model, inputs = Timed(16, 16).half(), (torch.randn(8, 16).half(), 3e4 * torch.rand(8, 16))
    assert ns.trace(model, inputs, "fp16").verdict == "safe"
    assert ns.diff(copy.deepcopy(model).float(), model, inputs).verdict == "safe"


@pytest.mark.parametrize("by_autocast", [False, True])
def test_a_16_bit_region_inside_an_fp32_module_is_not_part_of_its_reference(by_autocast):
    def energy(x):
        with torch.autocast("cpu", torch.float16, enabled=by_autocast):
            x = x if by_autocast else x.half()
            return (x[:, None] @ x[:, :, None])[:, 0].float()

    model, inputs = Chain(norm=lambda x: x / energy(x).sqrt()), 100 * torch.randn(8, 64)
    assert not model(inputs).any()  # the energy is infinite
    assert ns.trace(model, inputs, "fp16").verdict == "unsafe"
    assert not plain_cast_passes(ns.plan(model, inputs, "fp16"))


@pytest.mark.parametrize("square", [lambda x: x.pow(2), lambda x: x * x, lambda x: x.float() * x.float()])
def test_an_overflow_that_fp32_shares_is_found_in_one_batch_of_many(square):
    """The square of 1e20 is infinite on both sides, so both give 1 there, where the true result has a 5."""
    model = Chain(norm=lambda x: x * square(x).mean(-1, keepdim=True).rsqrt().to(x.dtype) + 1)
    batches = [torch.randn(8, 16) for _ in range(12)]
    batches[5][:, 0] = 1e20
    assert ns.trace(model, batches, "bf16").verdict == "unsafe"
    assert ns.diff(model, None, batches, format="bf16").verdict == "unsafe"
    assert not plain_cast_passes(ns.plan(model, batches, "bf16"))


def test_a_graph_that_overflows_in_fp32_too_is_not_safe(tmp_path):
    assert ns.trace(rms_norm(tmp_path / "m.onnx", 1e20), {"x": normal(4, 16)}, "bf16").verdict != "safe"


@pytest.mark.parametrize("thresholds", [{"risky_sqnr_db": 90.0}, {"min_headroom_bits": 20.0}])
def test_trace_diff_and_plan_obey_the_same_thresholds(thresholds):
    model, batches = healthy()
    assert ns.trace(model, batches, "fp16", **thresholds).verdict == "risky"
    assert ns.diff(model, None, batches, format="fp16", **thresholds).verdict == "risky"
    assert not plain_cast_passes(ns.plan(model, batches, "fp16", **thresholds))


@pytest.mark.parametrize(("changed", "verdict"), [(5, "safe"), (50, "risky"), (200, "unsafe")])
@pytest.mark.parametrize("pack", [lambda y, ids: {"y": y, "ids": ids}, lambda y, ids: (y, ids)])
def test_changed_integers_have_one_limit_however_they_are_returned(changed, verdict, pack):
    def labels(x):
        ids = torch.zeros(1000, dtype=torch.long)
        ids[:changed] = x.dtype == torch.float16
        return ids

    inputs, reference = torch.randn(1000), Chain(give=lambda x: {"y": x + 1, "ids": labels(x)})
    assert ns.trace(reference, inputs, "fp16").verdict == verdict
    assert ns.diff(reference, Chain(give=lambda x: pack(x + 1, labels(x))), inputs, format="fp16").verdict == verdict


@pytest.mark.parametrize(("gain", "verdict"), [(1, "safe"), (1000, "unsafe")])
def test_all_agree_on_a_graph(gain, verdict, tmp_path):
    graph, inputs = rms_norm(tmp_path / "m.onnx", gain), [{"x": normal(4, 16, seed=seed)} for seed in range(4)]
    written = ns.convert(graph, tmp_path / "half.onnx", "fp16", inputs=inputs)
    assert ns.trace(graph, inputs).verdict == written.verdict == verdict
    assert ns.diff(graph, None, inputs, format="fp16").verdict == verdict
    assert ns.diff(graph, tmp_path / "half.onnx", inputs).verdict == verdict
    assert plain_cast_passes(ns.plan(graph, inputs)) == (verdict == "safe")
