"""A named scheme is safe only if it holds with the rest of the model in 16 bits. Plain torch gives the truth."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import numstab_core as ns


class Stretched(nn.Module):
    """Its values pass through `gain` times their size, about an `offset`."""

    def __init__(self, gain=1.0, offset=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(128, 128), nn.Linear(128, 128)
        self.gain, self.offset = gain, offset

    def forward(self, x):
        stretched = self.first(x) * self.gain + self.offset
        return self.second((stretched - self.offset) / self.gain)


X = torch.randn(64, 128, generator=torch.Generator().manual_seed(1))


def sqnr_in(dtype, model):
    expected = model(X)
    error = deepcopy(model).to(dtype)(X.to(dtype)).float() - expected
    return 10 * (expected.square().sum() / error.square().sum()).log10().item()


@pytest.mark.parametrize("batches", [1, 8])
def test_a_model_that_overflows_in_fp16_is_not_cleared_and_is_told_to_use_bf16(batches):
    model = Stretched(gain=1e5)
    assert not sqnr_in(torch.float16, model) > 0
    assert sqnr_in(torch.bfloat16, model) > 40
    run = ns.trace(model, list(X.chunk(batches)), "W8A16")
    assert run.verdict == "risky"
    assert "in fp16 it is unsafe" in run.findings[0].message
    assert "compute in bf16" in run.findings[0].advice
    assert [check.status for check in run.checks].count("failed") == 1


def test_it_is_unsafe_if_neither_type_holds():
    model = Stretched(offset=1e4)
    assert max(sqnr_in(dtype, model) for dtype in (torch.float16, torch.bfloat16)) < 10
    assert ns.trace(model, X, "W8A16").verdict == "unsafe"


def test_a_model_that_is_stored_in_bf16_is_served_in_that():
    run = ns.trace(Stretched(gain=1e5).bfloat16(), X, "W8A16")
    assert run.verdict == "safe"
    assert "with the rest in bf16" in run.evidence


def test_a_format_of_weights_alone_says_nothing_of_16_bits():
    assert ns.trace(Stretched(gain=1e5), X, "int8:group128").verdict == "safe"
