"""Gradients that are wrong although every formula is right, and inputs to a check that would mislead it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import numstab_core as ns
from numstab_core.analyses.gradcheck.expression import Expression
from tests.analyses.gradcheck.cases import X


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, writes):
        ctx.save_for_backward(x)
        ctx.writes = writes
        return 2 * x

    @staticmethod
    def backward(ctx, upstream):
        if ctx.writes == "saved":  # through NumPy, which autograd notices no more than a kernel's write
            ctx.saved_tensors[0].detach().numpy()[:] = 2 * upstream.numpy()
        return upstream.mul_(2) if ctx.writes == "gradient" else 2 * upstream, None


class Double(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.writes = writes

    def forward(self, x):
        return Doubling.apply(x, self.writes)


class Residual(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.harmless, self.linear, self.last = Double("gradient"), nn.Linear(8, 8), Double(writes)

    def forward(self, x):
        return x + self.last(self.linear(self.harmless(x)).tanh())


@pytest.mark.parametrize(("writes", "words"), [("gradient", "its incoming gradient"), ("saved", "that it saved")])
def test_a_write_in_place_is_blamed_only_where_it_does_harm(writes, words):
    report = ns.check_gradients(nn.Sequential(nn.Linear(8, 8), Residual(writes), nn.Linear(8, 2)), torch.randn(4, 8))
    assert (report.verdict, report.culprit) == ("fail", "the autograd.Function Doubling in 1.last")
    assert f"{words} in place" in str(report)
    assert ns.check_gradients(Residual(None), torch.randn(4, 8)).verdict == "pass"


class Checkpointed(nn.Module):
    def __init__(self, restores, wrong_formula=False, reentrant=False):
        super().__init__()
        self.inner, self.restores = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh()), restores
        self.wrong_formula, self.reentrant = wrong_formula, reentrant

    def forward(self, x):
        x = x + x.detach() if self.wrong_formula else x
        return checkpoint(self.inner, x, use_reentrant=self.reentrant, preserve_rng_state=self.restores)


@pytest.mark.parametrize("restores", [False, True])
def test_a_forward_pass_that_is_recomputed_differently_is_named_and_no_other(restores):
    report = ns.check_gradients(nn.Sequential(nn.Linear(8, 8), Checkpointed(restores, restores)), torch.randn(4, 8))
    assert (report.verdict, report.culprit, "recomputed" in str(report)) == ("fail", "1", not restores)


@pytest.mark.parametrize("restores", [False, True])
def test_a_reentrant_checkpoint_can_be_checked(restores):
    report = ns.check_gradients(nn.Sequential(Checkpointed(restores, reentrant=True)), torch.randn(4, 8))
    assert (report.verdict, "recomputed" in str(report)) == (("pass", False) if restores else ("fail", True))


@pytest.mark.parametrize(("factor", "bits"), [(-2, 0), (2 + 2**-4, 5)])
def test_a_wrong_gradient_has_only_the_bits_that_are_right(factor, bits):
    report = ns.check_gradients("x**2", {"x": X}, {"x": f"{factor} * x * upstream"})
    assert report.inputs["x"].correct_bits == pytest.approx({"fp32": bits, "bf16": bits, "fp16": bits}, abs=0.01)


def test_a_transposed_upstream_is_refused():
    upstream = torch.randn(3, 5)
    assert ns.check_gradients("2 * x", torch.ones(3, 5), {"x": 2 * upstream}, upstream=upstream).verdict == "pass"
    with pytest.raises(ns.NumstabError, match="looks transposed"):
        ns.check_gradients("2 * x", torch.ones(3, 5), {"x": 2 * upstream}, upstream=upstream.T)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x / x.size + x.size(0) + x.size()[1]", lambda x: x / 18 + 9),
        ("x.t() / len(x) * np.e", lambda x: x.T / 3 * np.e),
        ("np.transpose(x, (1, 0)) * x.var(axis=1)", lambda x: x.T * torch.from_numpy(x.numpy().var(axis=1))),
        ("(1 - (x <= 0)) * x", torch.relu),
        ("x / np.linalg.norm(x, axis=1, keepdims=True)", functional.normalize),
        ("np.linalg.norm(x, 2) + np.linalg.norm(x)", lambda x: np.linalg.norm(x, 2) + np.linalg.norm(x)),
        ("F.layer_norm(x, (6,)) + F.layer_norm(x, x.shape, eps=0.1)", None),
    ],
)
def test_habits_from_numpy_and_torch_mean_what_they_do_there(text, expected):
    x = torch.randn(3, 6, dtype=torch.float64)
    true = expected(x) if expected else functional.layer_norm(x, (6,)) + functional.layer_norm(x, (3, 6), eps=0.1)
    torch.testing.assert_close(Expression(text, ["x"])(x=x), torch.as_tensor(true))
    assert ns.check_gradients(text, {"x": x}).verdict == "pass"
