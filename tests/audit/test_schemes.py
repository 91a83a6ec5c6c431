"""A named scheme is judged as it is served, and its verdict is the same with blame as without."""

import copy
import os
from dataclasses import replace

import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.analyses.trace.scheme_verdicts import judge_schemes
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import silent
from numstab_core.models.sources.loaded_model import from_module
from tests.audit import modules, oracle
from tests.audit.cases import case_of

FIRST_SEED = int(os.environ.get("NUMSTAB_AUDIT_SEED", 0))
COUNT = int(os.environ.get("NUMSTAB_AUDIT_CASES", 600)) // 30
CASES = [replace(case_of(seed), format="fp16") for seed in range(FIRST_SEED, FIRST_SEED + COUNT)]


@torch.no_grad()
def with_int8_weights(model):
    rounded = copy.deepcopy(model)
    for layer in rounded.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            rows = layer.weight.view(len(layer.weight), -1)
            scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            rows.copy_((rows / scales).round() * scales)
    return rounded


def is_ruined_as_served(model, batches):
    """Whether fp16 ruins it with all its layers in int8, and with none. Then no choice of layers can save it."""
    expected = oracle.outputs_of(model, batches)
    served = (oracle.outputs_in("fp16", each, batches) for each in (model, with_int8_weights(model)))
    return all(oracle.is_ruined(expected, found, by_softmax=False) for found in served)


def test_no_model_that_fails_as_it_is_served_is_cleared():
    caught_only_as_served = 0
    for case in CASES:
        model, batches = modules.model_of(case), modules.batches_of(case)
        if is_ruined_as_served(model, batches):
            assert ns.trace(model, batches, "W8A16").verdict != "safe", case
            caught_only_as_served += ns.trace(model, batches, "int8:channel").verdict == "safe"
    assert caught_only_as_served > COUNT / 10


@pytest.mark.parametrize("scheme", ["W8A16", "W8A8", "FP8_DYNAMIC"])
def test_blame_changes_no_verdict(scheme):
    for case in (*CASES[::2], *(case.twin for case in CASES[1::2])):
        model, batches = modules.model_of(case), modules.batches_of(case)
        without_blame = judge_schemes(from_module(model, batches), [scheme], RunOptions(), silent)[scheme]
        assert without_blame.verdict == ns.trace(model, batches, scheme).verdict, case


class MultipliedByHand(nn.Module):
    """It multiplies by its second layer's weight in a way that hides which operand is that layer's input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.second(self.first(x)) + (x[:, None, :] * self.second.weight).sum(-1)


def test_inputs_that_cannot_be_rounded_leave_a_check_open_without_blame_too():
    model, inputs = MultipliedByHand(), torch.randn(256, 64, generator=torch.Generator().manual_seed(0))
    run = judge_schemes(from_module(model, inputs), ["W8A8"], RunOptions(), silent)["W8A8"]
    assert run.verdict == ns.trace(model, inputs, "W8A8").verdict == "risky"
    assert "cannot be rounded there" in run.checks[2].text
