"""A deferred weight gives what the converted copy would, and its source is never touched."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.weights.kept_weights import KeptWeights
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor, Placement, extremes, in_memory, lazy_tensor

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


VIEWS = {
    "diagonal": lambda w: w.diagonal(),
    "squeeze": lambda w: w[None].squeeze(),
    "unfold": lambda w: w.unfold(0, 2, 2),
    "unsafe_chunk": lambda w: w.unsafe_chunk(2)[1],
    "unsafe_split_with_sizes": lambda w: w.unsafe_split_with_sizes([6, 250])[1],
    "as_strided": lambda w: w.as_strided((2, 2), (1, 1), 3),
    "as bits": lambda w: w.view(torch.int16),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_has_the_values_of_a_copy_and_refuses_to_be_written_to(view, dtype):
    source = torch.randn(257, 256, generator=torch.manual_seed(0))[1:]
    original = source.clone()
    weight = lazy_tensor(source, dtype, Placement(kept=KeptWeights(room=1 << 20)))
    assert torch.equal(view(weight) * 0.5, view(original.to(dtype)) * 0.5)
    with pytest.raises(ns.NumstabError, match="modifies its own weights"):
        view(weight).zero_()
    assert torch.equal(source, original)
    assert torch.equal(weight + 0, original.to(dtype))


class WritesThroughAView(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.layer = nn.Linear(256, 256)
        self.view = view

    def forward(self, x):
        self.view(self.layer.weight.data).fill_(60_000)
        return self.layer(x)


@pytest.mark.parametrize("view", ["diagonal", "unsafe_chunk"])
def test_an_overflow_is_found_though_it_comes_of_a_write_through_a_view(view):
    torch.manual_seed(0)
    model, x = WritesThroughAView(VIEWS[view]), 2 + torch.rand(8, 256)
    weight = model.layer.weight.detach().clone()
    assert deepcopy(model)(x).isfinite().all()
    assert deepcopy(model).half()(x.half()).isinf().any()
    assert ns.trace(model, x, "fp16").verdict == "unsafe"
    assert torch.equal(model.layer.weight, weight)


def test_a_write_that_cannot_be_followed_gets_no_verdict():
    with pytest.raises(ns.NumstabError, match="modifies its own weights"):
        ns.trace(WritesThroughAView(VIEWS["as_strided"]), 2 + torch.rand(8, 256), "fp16")


def as_complex(weight):
    return torch.view_as_complex(weight.view(256, -1, 2))


def test_a_write_through_a_complex_view_is_not_lost():
    weight = lazy_tensor(torch.ones(256, 256), torch.float32)
    with pytest.raises(ns.NumstabError, match="modifies its own weights"):
        as_complex(weight).mul_(2)


def test_a_complex_view_gives_the_values_and_gradients_of_a_plain_one():
    source = torch.randn(256, 256)

    def value_and_gradient(weight):
        x = torch.ones(3, 256, dtype=torch.complex64, requires_grad=True)
        value = torch.einsum("bi,io->bo", x, as_complex(weight)) + x @ as_complex(weight).conj()
        value = value * as_complex(weight).conj().imag[0]
        return value, *torch.autograd.grad(value.abs().sum(), x)

    torch.testing.assert_close(value_and_gradient(lazy_tensor(source, torch.float32)), value_and_gradient(source))
