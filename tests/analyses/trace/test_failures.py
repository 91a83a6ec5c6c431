"""The trace names the cause of each known failure, and raises no alarm on healthy models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from numstab_core.examples.gallery import GALLERY
from numstab_core.examples.transformer import load_example
from tests.models import failures
from tests.models.failures import Chain


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def first(run):
    assert run.verdict != "safe"
    return run.findings[0].module, run.findings[0].kind


@pytest.mark.parametrize(("case", "format", "module", "kind"), failures.CAUSES)
@pytest.mark.parametrize("reference", ["fp32", "fp64"])
def test_each_reported_failure_is_blamed_on_its_cause(case, format, module, kind, reference):
    assert first(ns.trace(*case(), format, reference=reference)) == (module, kind)


@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_a_clamp_that_rounds_away_is_blamed_for_the_nan_gradient(format):
    assert ns.trace(*failures.clamp_below_one_is_noop(), format).verdict == "safe"
    assert first(ns.trace(*failures.clamp_below_one_is_noop(), format, backward=True)) == ("cap", "constant")


def test_a_gradient_that_is_nan_in_any_format_says_so():
    run = ns.trace(*failures.where_unused_branch(), backward=True)
    assert first(run) == ("select", "nan")
    assert "at full precision too" in run.findings[0].message


@pytest.mark.parametrize(
    ("name", "format", "module", "kind"),
    [
        ("square", "fp16", "rms_norm", "overflow"),
        ("epsilon", "fp16", "normalise", "constant"),
        ("mask", "fp16", "mask", "constant"),
        ("positions", "bf16", "positions", "collision"),
        ("log_softmax", "fp16", "softmax", "underflow"),
        ("sum", "bf16", "accumulate", "absorption"),
        ("variance", "bf16", "variance", "cancellation"),
    ],
)
def test_each_exhibit_fails_as_its_story_says(name, format, module, kind):
    subject = GALLERY[name].load()
    assert first(ns.trace(subject.module, subject.batches[0].args, format)) == (module, kind)


def test_the_example_overflows_in_fp16_though_its_weights_fit():
    subject = load_example()
    assert ns.scan(subject.module, "fp16").verdict != "unsafe"
    assert first(ns.trace(subject.module, subject.batches[0].args)) == ("layers.4.mlp.down", "overflow")
    assert ns.trace(subject.module, subject.batches[0].args, "bf16").verdict == "safe"


def scaled_linear(scale, size=16):
    layer = nn.Linear(size, size, bias=False)
    layer.weight.data = normal(size, size) * scale
    return layer


def under_no_grad(x):
    with torch.no_grad():
        return torch.arange(3000, 3016).to(x.dtype).cos()


@pytest.mark.parametrize(
    ("stages", "format", "expected"),
    [
        # The softmax is saturated, so the overflowing score has no gradient.
        ({"scores": lambda x: (x * 200) @ (x * 200).T, "attend": nn.Softmax(-1)}, "fp16", ("scores", "overflow")),
        ({"big": scaled_linear(1e5), "shrink": lambda x: x * 1e-5}, "fp16", ("big", "overflow")),
        ({"down": lambda x: x * 1e-8, "up": lambda x: x * 1e4 * 1e4}, "fp16", ("down", "underflow")),
        ({"grow": lambda x: (x * 6).exp(), "share": lambda x: x / x.sum(-1, True)}, "fp16", ("grow", "overflow")),
        ({"lift": lambda x: x + 300, "norm": nn.LayerNorm(16)}, "bf16", ("lift", "cancellation")),
        ({"rope": lambda x: x * under_no_grad(x), "mix": scaled_linear(1)}, "bf16", ("rope", "collision")),
        ({"shift": lambda x: x + 1000, "pick": lambda x: F.one_hot(x.argmax(-1), 16).to(x.dtype)}, "bf16", ("shift",)),
        ({"near": lambda x: x.tanh() * 6e4, "back": lambda x: x / 6e4}, "fp16", ("near", "headroom")),
        ({"mixed": lambda x: x @ torch.eye(16)}, "fp16", ("mixed", "exception")),
        ({"grow": lambda x: x * 1e5, "host": lambda x: torch.tensor(x.numpy()).tanh() * x}, "fp16", ("grow",)),
        ({"grow": lambda x: x.mul_(1e5).clamp_(-6e4, 6e4).add_(0).div(x + 1e5)}, "fp16", ("grow", "overflow")),
    ],
)
def test_other_failures_of_the_same_kinds(stages, format, expected):
    model = Chain(before=torch.clone, **stages, after=lambda x: x * 1)
    assert first(ns.trace(model, normal(8, 16), format))[: len(expected)] == expected


@pytest.mark.parametrize("scale", [200, 500, 1000])
def test_an_overflow_that_silences_a_branch_is_found_beside_a_large_residual(scale):
    def block(x):
        return x + (x * torch.rsqrt((x * x).mean(-1, keepdim=True))).roll(1, -1) / 4

    x = scale * normal(24, 32)
    assert torch.equal(block(x.half()), x.half())
    assert first(ns.trace(Chain(block=block), x)) == ("block", "overflow")


@pytest.mark.parametrize("massive", [300, 10_000, 60_000])
def test_a_massive_activation_does_not_hide_the_overflow_that_it_causes(massive):
    x = normal(24, 32).index_fill(1, torch.tensor(0), massive)
    model = Chain(block=lambda x: x + (x / (x * x).mean(-1, keepdim=True).sqrt()).roll(1, -1) / 64)
    assert torch.equal(model(x.half()), x.half())
    assert first(ns.trace(model, x)) == ("block", "overflow")


@pytest.mark.parametrize("gate", [lambda x: x / (1 + (-x).exp()), lambda x: x + 1 / (1 + (x.abs() + 12).exp())])
def test_an_exp_that_overflows_where_its_sigmoid_is_zero_anyway_is_safe(gate):
    assert ns.trace(Chain(gate=gate), 6 * normal(256, 256)).verdict == "safe"


def test_every_harmful_overflow_is_listed_even_behind_the_first_nan():
    stages = {"a": scaled_linear(1e4), "a_norm": nn.LayerNorm(16), "b": scaled_linear(1e4), "b_norm": nn.LayerNorm(16)}
    run = ns.trace(Chain(cube=lambda x: x * (x * 50).pow(3).tanh(), **stages), normal(32, 16))
    assert [(finding.module, finding.kind) for finding in run.findings] == [("a", "overflow"), ("b", "overflow")]


def test_an_exception_keeps_the_trace_up_to_it():
    run = ns.trace(Chain(scale=lambda x: x * 2, mask=lambda x: x.masked_fill(x < 0, -1e9)), normal(4))
    assert (run.verdict, run.table["name"].tolist()) == ("unsafe", ["scale.mul"])


def test_a_model_that_is_broken_in_fp32_is_not_blamed_on_the_format():
    run = ns.trace(Chain(fine=torch.tanh, root=torch.sqrt), normal(9))
    assert first(run) == ("root", "nan")


def test_gradients_that_underflow_or_overflow_are_found():
    model = Chain(layer=scaled_linear(0.3), mean=lambda x: (x.float() * 1e-9).sum())
    assert first(ns.trace(model, normal(4, 16), backward=True)) == ("layer", "underflow")
    model = Chain(layer=scaled_linear(0.3), mean=lambda x: (x.float() * 1e6).sum())
    assert first(ns.trace(model, normal(4, 16), backward=True)) == ("layer", "overflow")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)

    def forward(self, ids):
        return {"logits": F.layer_norm(self.embed(ids), (16,)) @ self.embed.weight.T / 8}


def causal(fill):
    def attend(x):
        future = torch.ones(8, 8, dtype=torch.bool).triu(1)
        return (x @ x.T - 20 + torch.zeros(8, 8, dtype=x.dtype).masked_fill(future, fill(x))).softmax(-1) @ x

    return lambda: (Chain(shrink=lambda x: x / 4, attend=attend), normal(8, 16))


def in_place(x):
    y = x.sigmoid()
    y *= 2  # which autograd refuses
    y[:, :4] = x[:, :4].relu_()
    return y.add_(x)


HEALTHY = {
    "-inf mask": causal(lambda x: -torch.inf),
    "finfo mask": causal(lambda x: torch.finfo(x.dtype).min),
    "masked output": lambda: (Chain(mask=lambda x: x.masked_fill(x < -1, -torch.inf)), normal(8, 16)),
    "in place": lambda: (Chain(mix=scaled_linear(0.3), act=in_place), normal(8, 16)),
    "batch norm": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)),
        normal(4, 3, 8, 8),
    ),
    "dropout": lambda: (
        Chain(mix=scaled_linear(0.3), drop=nn.Dropout(), noise=lambda x: x + torch.randn_like(x)),
        normal(64, 16),
    ),
    "tied": lambda: (Tied(), torch.arange(20)[None]),
    "rescaled": lambda: (Chain(up=lambda x: x * 4096, down=lambda x: x / 4096), normal(8, 16)),
    "gelu cube": lambda: (Chain(gelu=lambda x: x * (1 + (0.8 * (x + 0.045 * x**3)).tanh())), 30 * normal(8, 16)),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), normal(2, 8, 16)),
    "training encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32), normal(2, 8, 16)),
    "lstm": lambda: (nn.LSTM(16, 8), normal(5, 2, 16)),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(16, 4)), normal(5, 16)),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("recipe", ["cast", "autocast"])
@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_healthy_models_are_safe(name, recipe, format):
    torch.manual_seed(0)
    run = ns.trace(*HEALTHY[name](), format, recipe, backward=name not in ("in place", "masked output"))
    assert (run.verdict, set(run.table["verdict"])) == ("safe", {"safe"}), run.findings
    assert run.details["output"]["sqnr_db"] > {"fp16": 48, "bf16": 30}[format]
