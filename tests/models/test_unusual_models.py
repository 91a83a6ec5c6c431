"""Ways of writing a model that must neither hide a failure nor look like one."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import numstab_core as ns
from tests.models.failures import Chain
from tests.models.test_failures import first, normal


class With(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.net = function, nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))

    def forward(self, x):
        return self.function(self.net, x)


@pytest.mark.parametrize("recipe", ["cast", "autocast"])
@pytest.mark.parametrize(
    ("function", "backward"),
    [
        (lambda net, x: checkpoint(net, x, use_reentrant=False), True),
        (lambda net, x: checkpoint(net, x, use_reentrant=True), True),
        (lambda net, x: torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)[0], False),
        (lambda net, x: torch.sparse.mm(torch.eye(8, dtype=(y := net(x)).dtype).to_sparse(), y), False),
        (lambda net, x: torch.vmap(torch.tanh)(net(x)), False),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_they_are_safe(function, backward, recipe):
    run = ns.trace(With(function), normal(8, 16), "bf16", recipe, backward)
    assert run.verdict == "safe", run.findings


def test_inputs_inside_an_object_are_cast_and_left_alone():
    @dataclass
    class Sample:
        x: torch.Tensor

    sample = Sample(normal(8, 16))
    assert ns.trace(With(lambda net, sample: net(sample.x.mul_(2))), sample, backward=True).verdict == "safe"
    assert (sample.x.tolist(), sample.x.requires_grad) == (normal(8, 16).tolist(), False)


def test_a_loss_that_overflows_beside_healthy_logits():
    model = With(lambda net, x: {"logits": (z := net(x)), "loss": F.mse_loss(z, z + 200, reduction="sum")})
    assert ns.trace(model, normal(8, 16)).verdict == "unsafe"


def test_one_layer_whose_gradient_underflows():
    model = Chain(early=nn.Linear(16, 16), shrink=lambda x: x * 1e-4 * 1e-4 + 1, late=nn.Linear(16, 4))
    run = ns.trace(model, normal(8, 16), backward=True)
    assert (run.verdict, run.findings[0].kind) == ("risky", "underflow")


@pytest.mark.parametrize("training", [True, False])
def test_a_running_variance_that_overflows_in_the_cast_or_the_run(training):
    norm = nn.BatchNorm1d(16).train(training)
    norm.running_var.fill_(1 if training else 1e5)
    assert first(ns.trace(Chain(norm=norm), 3000 * normal(8, 16))) == ("norm", "overflow")
