"""On a CPU, ops give what CUDA's would. `make test-gpu` runs the same cases on a real one."""

from functools import reduce
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

import numstab_core as ns
from numstab_core.backends.torch import recording
from numstab_core.backends.torch.interception import watching
from numstab_core.backends.torch.interception.attention_dropout import UnfusedAttentionDropout
from numstab_core.backends.torch.interception.weight_usage import WeightUsage
from numstab_core.backends.torch.isolation import tf32_set
from numstab_core.backends.torch.weights.lazy_tensors import Placement
from numstab_core.backends.torch.weights.own_types import typed_copy
from numstab_core.backends.torch.workload import private_model
from numstab_core.engine.precision import expand_recipe
from tests.backends.cuda_cases import AUTOCAST, RUNNING_TOTALS, emulated, sqnr
from tests.models.failures import Chain


@pytest.mark.parametrize("name", AUTOCAST)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_gives_the_type_that_cuda_s_gives_on_fake_tensors(name, dtype):
    with FakeTensorMode():
        x = torch.empty(4, 4, dtype=dtype, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            expected = AUTOCAST[name](x).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert emulated(AUTOCAST[name], torch.rand(4, 4).to(dtype), recipe="autocast").dtype == expected


def test_a_cumsum_along_an_outer_axis_stalls_as_a_loop_in_its_type_does():
    x = torch.rand(2, 2048, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = x.clone()
    for place in range(1, 2048):
        expected[:, place] = expected[:, place - 1] + x[:, place]
    assert torch.equal(emulated(lambda x: x.cumsum(1), x, format="bf16"), expected)
    run = ns.trace(Chain(total=lambda x: x.cumsum(1)), x.float(), "bf16")
    assert (run.verdict, run.findings[0].kind, run.details["output"]["sqnr_db"] < 5) == ("unsafe", "absorption", True)
    assert 35 < sqnr(x.double().cumsum(1).mT, emulated(lambda x: x.cumsum(-1), x.mT.contiguous(), format="bf16")) < 55


@pytest.mark.parametrize(
    "add",
    [
        lambda x: x.new_zeros(2, 1).index_add(0, torch.zeros(len(x), dtype=torch.long), x),
        lambda x: x.new_zeros(2, 1).index_add_(dim=0, index=torch.zeros(len(x), dtype=torch.int32), source=x),
        lambda x: x.new_zeros(2, 1).scatter_add_(0, torch.zeros_like(x).long(), x),
        lambda x: torch.scatter_reduce(x.new_zeros(2, 1), 0, torch.zeros_like(x).long(), x, "sum"),
    ],
)
def test_atomic_additions_of_one_stop_at_256_in_bf16_and_keep_their_gradient(add):
    x = torch.ones(1000, 1, dtype=torch.bfloat16, requires_grad=True)
    (total := emulated(add, x, format="bf16")).sum().backward()
    assert (total.flatten().tolist(), x.grad.unique().tolist()) == ([256, 0], [1])


@pytest.mark.parametrize(("op", "combine"), [("cumprod", torch.mul), ("logcumsumexp", torch.logaddexp)])
def test_other_scans_round_as_a_loop_in_their_type_does(op, combine):
    x = (1 + torch.randn(512, 4, generator=torch.Generator().manual_seed(0)) / 100).bfloat16()
    expected = torch.stack(list(accumulate(x, combine)))
    assert torch.equal(emulated(lambda x: getattr(x, op)(0), x, format="bf16"), expected)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduction", ["sum", "mean", "prod"])
def test_scatter_reduce_rounds_its_total_and_its_count_as_a_loop_does(reduction, include_self):
    x = (0.3 + torch.rand(900, 3, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    x = x + 0.69 if reduction == "prod" else x
    start = torch.full((2, 3), 3.0).bfloat16()
    terms = [start[1], *x[:800]] if include_self else list(x[:800])
    expected = reduce(torch.mul if reduction == "prod" else torch.add, terms)
    if reduction == "mean":
        expected = expected / 256  # where a count in bf16 stalls
    index = torch.ones(800, 3, dtype=torch.long)
    result = emulated(lambda x: start.scatter_reduce(0, index, x, reduction, include_self=include_self), x, "bf16")
    assert torch.equal(result, torch.stack([start[0], expected]))


@pytest.mark.parametrize("name", RUNNING_TOTALS)
def test_each_running_total_loses_more_than_one_rounding(name):
    x = torch.rand(2, 2048, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    true = RUNNING_TOTALS[name](x.double())
    assert sqnr(true, emulated(RUNNING_TOTALS[name], x, "bf16")) < sqnr(true, true.bfloat16()) - 2


@pytest.mark.parametrize(
    ("format", "recipe", "is_on"),
    [
        ("tf32", "cast", lambda: torch.backends.cuda.matmul.allow_tf32),
        ("fp16", "autocast", lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")),
    ],
)
def test_a_block_of_the_reference_is_run_again_without_the_candidate_s_switches(format, recipe, is_on, monkeypatch):
    switches = []

    class Block(Chain):
        def forward(self, x):
            switches.append(is_on())
            return super().forward(x)

    monkeypatch.setattr(recording, "KEPT_BYTES", 0)
    ns.trace(
        nn.Sequential(*(Block(layer=nn.Linear(8, 8), squash=nn.Tanh()) for _ in range(3))),
        torch.randn(4, 8),
        format,
        recipe,
    )
    during_the_trace = switches[switches.index(True) :]
    assert during_the_trace[:5].count(True) == 3  # the candidate's own calls


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_only_attention_with_dropout_is_unfused_for_a_gpu(dropout):
    may_be_fused = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            may_be_fused.append(torch.backends.cuda.flash_sdp_enabled())
            return func(*args, **(kwargs or {}))

    x = torch.randn(1, 4, 8)
    attention = nn.MultiheadAttention(8, 2, dropout)
    for run in (lambda: nn.functional.scaled_dot_product_attention(x, x, x, None, dropout), lambda: attention(x, x, x)):
        may_be_fused.clear()
        with Noting(), UnfusedAttentionDropout():
            run()
        assert all(may_be_fused) == (not dropout)


def test_the_work_of_grouped_queries_is_counted_without_torch_s_counter(monkeypatch):
    monkeypatch.setattr(watching, "FlopCounterMode", None)
    queries, keys = torch.randn(1, 4, 6, 8).half(), torch.randn(1, 2, 5, 8).half()
    watcher = watching.PeakWatcher(expand_recipe("cast", "fp16"), torch.device("cpu"), WeightUsage(nn.Identity()))
    with watcher.watching(nn.Identity()):
        nn.functional.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True)
    assert watcher.work.total() == 2 * (2 * 4 * 6 * 5 * 8)


class Guarded(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", enabled=self.enabled, dtype=torch.float16):
            return super().forward(x.float() * 1e5) / 1e5


def test_a_model_s_own_cuda_autocast_region_is_heeded():
    model = Guarded(8, 8)
    for model.enabled, verdict in ((False, "safe"), (True, "unsafe")):
        assert ns.trace(model, torch.randn(16, 8), "fp16", "autocast").verdict == verdict
    assert not torch.is_autocast_enabled("cuda")


def test_grouped_mm_counts_as_a_matmul():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, 16, 16))

        def forward(self, x):
            return nn.functional.grouped_mm(x, self.weight, offs=torch.tensor([8, 16], dtype=torch.int32))

    assert ns.trace(Experts(), torch.randn(16, 16), "bf16").table["op_type"].tolist() == ["matmul"]


@pytest.mark.parametrize("allowed", [False, True])
def test_with_tf32_set_cudnn_s_flags_still_work_and_all_is_put_back(allowed):
    def state():
        backends = torch.backends
        return backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, backends.cuda.matmul.fp32_precision

    before = state()
    with tf32_set(allowed):
        with torch.backends.cudnn.flags(enabled=False):  # as transformers' CTC loss does
            pass
        assert state()[:2] == (allowed, allowed)
    assert state() == before


@pytest.mark.parametrize(
    "copy",
    [
        lambda model, device: typed_copy(model, Placement(device)),
        lambda model, device: private_model(model, torch.float32, device),
    ],
)
def test_a_copy_for_a_device_takes_plain_tensors_along_and_can_differentiate_its_rnn(copy):
    model = nn.Sequential(nn.LSTM(4, 4, 2, dropout=0.5)).eval()
    model.table = torch.ones(3, dtype=torch.float64)
    own = copy(model, torch.device("meta"))
    assert (own.table.is_meta, own.table.dtype, own[0].training, own[0].dropout) == (True, torch.float64, True, 0)
    assert (model.table.is_cpu, model[0].training, model[0].dropout) == (True, False, 0.5)
