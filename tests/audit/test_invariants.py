"""How a question is put never clears a ruined model, and hardly ever improves its verdict."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import numstab_core as ns
from tests.audit import modules, oracle
from tests.audit.cases import case_of

RANK = {"safe": 0, "risky": 1, "unsafe": 2}
NEAR_THE_LIMIT_DB = 2  # a case that only just escapes ruin may move by one verdict
FIRST_SEED = int(os.environ.get("NUMSTAB_AUDIT_SEED", 0))
COUNT = int(os.environ.get("NUMSTAB_AUDIT_CASES", 600)) // 30


class Wrapper(nn.Module):
    def __init__(self, inner, change=lambda output: output):
        super().__init__()
        self.inner = inner
        self.change = change

    def forward(self, *inputs):
        return self.change(self.inner(*inputs))


def on_values(change):
    """Changes each floating-point tensor of an output, in fp32, so that the change itself loses nothing."""

    def changed(tensor):
        return change(tensor.float()) if tensor.is_floating_point() else tensor

    return lambda output: tree_map_only(torch.Tensor, changed, output)


def renamed(output):
    """Takes the names from an output that has some, and calls a bare tensor logits."""
    if isinstance(output, dict):
        return tuple(output.values())
    return {"logits": output} if torch.is_tensor(output) else output


def other_ways(case):
    """The same question as the case's, put in each other way."""
    model, batches = modules.model_of(case), modules.batches_of(case)
    whole = tuple(map(torch.cat, zip(*batches, strict=True)))
    healthy = modules.batches_of(replace(case, examples=200), bites=torch.zeros(400, case.positions))
    yield "one batch", model, [whole]
    yield "batches of three", model, list(zip(*(inputs.split(3) for inputs in whole), strict=True))
    yield "added healthy data", model, [healthy[0], *batches, healthy[1]]
    yield "renamed", Wrapper(model, renamed), batches
    yield "wrapped", Wrapper(Wrapper(model), lambda output: [output]), batches
    yield "shifted", Wrapper(model, on_values(lambda values: values + 100)), batches
    yield "scaled up", Wrapper(model, on_values(lambda values: values * 1000)), batches
    yield "scaled down", Wrapper(model, on_values(lambda values: values / 1000)), batches
    with warnings.catch_warnings(action="ignore"):
        yield "exported", torch.export.export(model, batches[0]).module(), batches


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_no_other_way_to_ask_improves_a_verdict(seed):
    # An overflow is found at its op, whatever becomes of the output. These faults show in the output alone.
    case = replace(case_of(seed), fault=("underflow", "absorption", "collision")[seed % 3], format="fp16")
    model, batches = modules.model_of(case), modules.batches_of(case)
    verdict = ns.trace(model, batches).verdict
    verdicts = {way: ns.trace(*question).verdict for way, *question in other_ways(case)}
    improved = {way: other for way, other in verdicts.items() if RANK[other] < RANK[verdict]}

    outputs = zip(oracle.outputs_of(model, batches), oracle.outputs_in("fp16", model, batches), strict=True)
    if 0 < min(oracle.worst_sqnr(*pair) for pair in outputs) - oracle.RUINED_DB < NEAR_THE_LIMIT_DB:
        improved = {way: other for way, other in improved.items() if RANK[verdict] - RANK[other] > 1}
    if improved.get("added healthy data") == "risky":  # a column that was ruined throughout now is so only in part
        del improved["added healthy data"]
    assert improved == {}, case
