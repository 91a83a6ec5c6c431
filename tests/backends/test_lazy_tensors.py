"""A deferred weight gives what the converted copy would, and its source is never touched."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.lazy_tensors import LazyTensor, extremes, in_memory, lazy_tensor

X = torch.randn(5, 600, generator=torch.manual_seed(0))
USES = {
    "linear": lambda w: F.linear(X, w, X[0].repeat(3)),
    "addmm": lambda w: torch.addmm(X[0], X.repeat(1, 3), w),
    "a slice": lambda w: X[:, :300] @ w[700:, 100:400].T,
    "one expert": lambda w: F.linear(X, w.view(3, 600, 600)[2]),
    "embedding": lambda w: F.embedding(torch.tensor([3, 1799]), w),
    "convolution": lambda w: F.conv1d(X[:, :, None], w[:, :, None]),
    "stacked": lambda w: torch.stack([w, w]).sum(0),
    "as bits": lambda w: w.view(torch.int32),
}


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_op_gives_what_it_would_on_a_copy(stored, use):
    source = torch.randn(1800, 600, generator=torch.manual_seed(1)).to(stored)
    weight, copy = ((each / 8).half().float() for each in (lazy_tensor(source, torch.float32), source.float()))
    assert isinstance(weight, LazyTensor)
    assert weight.source.data_ptr() == source.data_ptr()
    torch.testing.assert_close(in_memory(use(weight)), use(copy), rtol=1e-5, atol=5e-5)


def test_a_narrow_cast_is_never_forgotten_and_the_extremes_follow_it():
    source = torch.linspace(-3, 70_000, 1 << 16)
    weight = lazy_tensor(source, torch.float32)
    assert torch.equal(in_memory(weight.bfloat16().float().half().double()), source.bfloat16().half().double())
    assert extremes(weight.half()).tolist() == [-3, torch.inf]


class Writing(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "x"),
    [(Writing(600, 600), X), (nn.Embedding(600, 600, max_norm=1), torch.arange(5))],
    ids=["clamp", "renorm"],
)
def test_a_model_that_writes_to_its_weights_is_traced_and_left_alone(model, x):
    before = model.weight.clone()
    assert ns.trace(model, x).verdict == "safe"
    assert torch.equal(model.weight, before)


def test_a_large_weight_that_overflows_is_named():
    model = nn.Sequential(nn.Embedding(600, 600)).requires_grad_(False)
    model[0].weight[599, 0] = 1e5
    assert [(f.kind, f.name) for f in ns.trace(model, torch.arange(5)).findings] == [("overflow", "0.weight")]


class RescalingOnce(nn.Linear):
    """As RWKV does in eval mode."""

    done = False

    def forward(self, x):
        if not self.done:
            self.done = self.weight.div_(4) is not None
        return super().forward(x)


@pytest.mark.parametrize("outputs", [4, 600])
@pytest.mark.parametrize("recipe", ["cast", "autocast"])
def test_each_run_starts_from_the_same_weights(outputs, recipe):
    for inputs in (X, list(X)):
        assert ns.trace(RescalingOnce(600, outputs), inputs, recipe=recipe).details["output"]["sqnr_db"] > 60
