"""Each forecast of the table of precisions is held to a real run in that precision."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import numstab_core as ns

WAYS = ("bf16 autocast", "fp16 with a scaler", "pure bf16", "scaled fp8")


def scaled(values, dtype):
    scale = torch.finfo(dtype).max / values.abs().max().clamp(min=1e-30)
    return (values * scale).to(dtype).float() / scale


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        x, weight = scaled(x, torch.float8_e4m3fn), scaled(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, upstream):
        (x, weight), upstream = ctx.saved_tensors, scaled(upstream, torch.float8_e5m2)
        return upstream @ weight, upstream.T @ x


class Linear(nn.Linear):
    in_fp8 = False

    def forward(self, x):
        return Fp8Product.apply(x, self.weight) + self.bias if self.in_fp8 else super().forward(x)


class Outlier(nn.Module):
    """One massive channel, which the next layer has learnt to ignore."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return torch.cat([x, x.new_ones(len(x), 1) * self.size], 1)


def model_with(outlier):
    torch.manual_seed(0)
    reader = Linear(65, 64)
    reader.weight.data[:, -1] = 0
    reader.weight.register_hook(lambda gradient: functional.pad(gradient[:, :-1], (0, 1)))
    return nn.Sequential(Linear(16, 64), nn.GELU(), Outlier(outlier), reader, nn.GELU(), Linear(64, 8))


def gain(way, rate, outlier, path=None):
    """By how much 200 steps lower the loss on other inputs."""
    model = model_with(outlier).to(torch.bfloat16 if way == "pure bf16" else torch.float32)
    for layer in model:
        layer.in_fp8 = way == "scaled fp8"
    rule, unseen, inputs = torch.randn(16, 8), torch.randn(2000, 16), torch.randn(200, 64, 16)
    autocast = {"bf16 autocast": torch.bfloat16, "fp16 with a scaler": torch.float16}.get(way)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)

    def loss_of(net, x):
        return functional.cross_entropy(net(x.to(net[0].weight.dtype)).float(), (x @ rule).argmax(1))

    def unseen_loss():
        with torch.no_grad():
            return float(loss_of(copy.deepcopy(model).float(), unseen))

    before = unseen_loss()
    recorder = ns.record(model, path, optimizer) if path else None
    for x in inputs:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = loss_of(model, x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if recorder:
            recorder.step(loss)
        optimizer.zero_grad()
    if recorder:
        recorder.close()
    return before - unseen_loss()


@pytest.mark.parametrize(
    ("rate", "outlier", "failing"),
    [
        (5e-3, 1, set()),
        (3e-4, 1, {"pure bf16"}),
        (2e-5, 1, {"pure bf16"}),
        (5e-3, 3e6, {"fp16 with a scaler", "scaled fp8"}),
    ],
)
def test_a_way_is_safe_if_and_only_if_it_keeps_nine_tenths_of_the_gain(tmp_path, rate, outlier, failing):
    in_fp32 = gain("fp32", rate, outlier, path := tmp_path / "train.numstab")
    forecasts = {way["name"]: way["verdict"] for way in ns.load(path).details["precisions"]}
    kept = {way: gain(way, rate, outlier) / in_fp32 for way in WAYS}
    assert {way for way in WAYS if not kept[way] > 0.9} == failing, kept
    assert {way for way in WAYS if forecasts[way] != "safe"} == failing, forecasts
    assert not any(kept[way] > 0.6 for way in WAYS if forecasts[way] == "unsafe"), (kept, forecasts)


@pytest.mark.parametrize("filters", [{"exclude": "1."}, {"include": "output"}])
def test_nothing_is_safe_where_a_filter_hides_part_of_the_model(filters, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    model[1].weight.data *= 1e6
    model[2].weight.data /= 1e6
    x, optimizer = torch.randn(16, 8), torch.optim.SGD(model.parameters(), lr=1e-14)
    with torch.autocast("cpu", torch.float16):
        assert not model(x).isfinite().all()
    with ns.record(model, tmp_path / "run.numstab", optimizer, every=1, **filters) as recorder:
        for _ in range(4):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            recorder.step(loss)
            optimizer.zero_grad()
    run = ns.load(tmp_path / "run.numstab")
    assert (run.checks[0].status, "`include` or `exclude`" in run.checks[0].text) == ("open", True)
    assert "safe" not in {run.verdict, *(way["verdict"] for way in run.details["precisions"])}
