"""On a CPU, ops give what CUDA's would. `make test-gpu` runs the same cases on a real one."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import numstab_core as ns
from numstab_core.backends.torch.isolation import tf32_set
from numstab_core.backends.torch.workload import private_model
from tests.backends.cuda_cases import AUTOCAST, emulated, sqnr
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


def test_a_python_number_is_added_in_fp32():
    assert emulated(lambda x: x + 70000.0, torch.tensor([-60000.0]).half()).item() == 10000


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


def test_a_copy_for_a_device_takes_plain_tensors_along_and_can_differentiate_its_rnn():
    model = nn.Sequential(nn.LSTM(4, 4, 2, dropout=0.5)).eval()
    model.table = torch.ones(3, dtype=torch.float64)
    own = private_model(model, torch.float32, torch.device("meta"), defer=False)
    assert (own.table.is_meta, own.table.dtype, own[0].training, own[0].dropout) == (True, torch.float64, True, 0)
    assert (model.table.is_cpu, model[0].training, model[0].dropout) == (True, False, 0.5)
