"""A verdict without blame needs no trace if every op stays far from the limit. Any doubt brings the trace back."""

import pytest
import torch
from torch import nn

from numstab_core.engine.evaluate import evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.precision import expand_recipe
from numstab_core.models.sources.loaded_model import from_module
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe

BATCHES = list(torch.randn(4, 8, 16, 32, generator=torch.Generator().manual_seed(0)))


class WithBranch(nn.Module):
    """A sound layer, to whose output a branch adds next to nothing."""

    def __init__(self, branch, spare=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.branch = nn.Linear(32, 32), branch
        self.register_buffer("spare", torch.tensor([1.0, spare]))

    def forward(self, x):
        return self.layer(x) * self.spare[0] + 1e-3 * self.branch(x).tanh()


def judged(model, explain=False, recipe=Recipe.CAST):
    loaded = from_module(model, BATCHES)
    candidate = loaded.executable.under(expand_recipe(recipe, "fp16"))
    (evaluation,) = evaluate(loaded.executable, [candidate], loaded.task, loaded.batches)
    return judge(evaluation, Thresholds(), explain=explain)


def test_a_run_far_from_the_limit_is_not_traced_and_gives_its_peak():
    judgement = judged(WithBranch(lambda x: x * 100))
    peak = max(float((batch.half() * 100).abs().max()) for batch in BATCHES)
    assert (judgement.verdict, judgement.op_trace) == ("safe", None)
    assert f"The peak is {peak:,.5g}," in judgement.checks[3].text


DOUBTS = {
    "near the limit": WithBranch(lambda x: x * 1e4 / 1e4),
    "an overflow that tanh hides": WithBranch(lambda x: x * 1e3 * 1e3),
    "a NaN that is replaced": WithBranch(lambda x: x.log().nan_to_num()),
    "an infinity in fp32": WithBranch(lambda x: (x.float() * 100).exp().to(x.dtype)),
    "a mask": WithBranch(lambda x: x.masked_fill(x < -1, -torch.inf).softmax(-1)),
    "an infinite buffer that is not used": WithBranch(lambda x: x, spare=1e6),
    "a sum that grows with the input": WithBranch(lambda x: (x.abs() * 1e3).sum(1, keepdim=True) / 1e4),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_any_doubt_is_traced_and_has_the_verdict_of_a_trace(doubt):
    judgement = judged(DOUBTS[doubt])
    assert judgement.op_trace
    assert judgement.verdict == judged(DOUBTS[doubt], explain=True).verdict


TABLE = torch.arange(40.0) * 2000  # of which the first 16 fit fp16, and the first 40 do not
UNSEEN_OVERFLOWS = {
    "a table that is cast and then cut": lambda x: x + TABLE.to(x.dtype)[: x.shape[1], None] / 1e4,
    "a table that is cut and then cast": lambda x: x + TABLE[: x.shape[1], None].to(x.dtype) / 1e4,
}


@pytest.mark.parametrize("explain", [False, True])
@pytest.mark.parametrize("branch", UNSEEN_OVERFLOWS)
def test_a_constant_that_overflows_on_a_longer_input_is_not_cleared(branch, explain):
    assert not UNSEEN_OVERFLOWS[branch](torch.zeros(1, 40, 32).half()).isfinite().all()
    assert judged(WithBranch(UNSEEN_OVERFLOWS[branch]), explain).checks[3].status == "failed"


class WithLargeTable(nn.Module):
    """Its table is large enough to stay where it is stored, and only its last row is past fp16's limit."""

    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(32, 32), nn.Parameter(torch.randn(4096, 32))
        self.table.data[-1] = 1e5

    def forward(self, x):
        hidden = self.layer(x)
        return hidden + self.table.to(hidden.dtype)[: x.shape[1]]


@pytest.mark.parametrize("explain", [False, True])
def test_a_large_weight_that_overflows_as_the_model_casts_it_is_not_cleared(explain):
    assert judged(WithLargeTable(), explain, Recipe.AUTOCAST).checks[3].status == "failed"


def test_a_write_to_a_cast_that_changes_nothing_leaves_the_trace_its_gradients():
    judgement = judged(WithBranch(lambda x: x.to(x.dtype).mul_(2) + x), explain=True)
    assert (judgement.verdict, judgement.op_trace.run.differentiable) == ("safe", True)


@pytest.mark.parametrize("explain", [False, True])
def test_an_op_on_a_list_of_tensors_leaves_a_check_open(explain):
    def scaled_together(x):
        tensors = [x.clone(), x.clone()]
        torch._foreach_mul_(tensors, 1e5)
        return tensors[1]

    assert judged(WithBranch(scaled_together), explain).checks[2].status == "open"
