"""Work on a device other than the CPU, as far as that can be tested without one."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import numstab_core as ns
from numstab_core.backends.torch.weights.lazy_tensors import Placement, lazy_tensor
from tests.models.failures import Chain


@pytest.mark.runtimes
def test_every_command_works_on_a_simulated_gpu():
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", "tests/gpu/test_commands.py"]
    finished = subprocess.run(command, env=os.environ | {"NUMSTAB_SIMULATED_GPU": "1"}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


def test_running_out_of_memory_is_no_verdict():
    def needs_more_in_16_bits(x):
        if x.dtype == torch.float16:
            raise torch.OutOfMemoryError
        return x

    with pytest.raises(ns.NumstabError, match="ran out of memory"):
        ns.trace(Chain(step=needs_more_in_16_bits), torch.randn(4, 4))


def test_a_diff_for_a_cpu_alone_leaves_a_gpu_s_rounding_out():
    model, x = nn.Sequential(Chain(total=lambda x: x.cumsum(1))), torch.rand(2, 2048, 8, generator=torch.manual_seed(0))
    on_a_cpu = (x.bfloat16().cumsum(1) - x.cumsum(1)).norm() / x.cumsum(1).norm()
    either, cpu = (ns.diff(model, None, x, format="bf16", device=device) for device in (None, "cpu"))
    assert (either.verdict, bool(on_a_cpu < 0.01), cpu.details["output"]["sqnr_db"] > 35) == ("unsafe", True, True)


def test_weights_stay_on_the_host_until_an_op_on_fake_cuda_tensors_needs_them():
    stored = torch.randn(512, 256)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        weight = lazy_tensor(stored, torch.float16, Placement(torch.device("cuda", 0)))
        tokens = torch.zeros(3, dtype=torch.long, device="cuda")
        logits = nn.functional.linear(nn.functional.embedding(tokens, weight), weight)
    assert (logits.device.type, logits.dtype, logits.shape) == ("cuda", torch.float16, (3, 512))
    assert (weight.is_cuda, weight.source is stored) == (True, True)


def test_a_cpu_multiplies_in_fp32_whatever_the_caller_has_allowed_and_the_caller_gets_that_back():
    backends = (torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn)
    before = [backend.fp32_precision for backend in backends]
    seen = set()
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda *_: seen.update(backend.fp32_precision for backend in backends))
    try:
        for backend in backends:
            backend.fp32_precision = "bf16"
        ns.trace(model, torch.ones(2, 4), "bf16")
        assert seen == {"ieee"}
        assert [backend.fp32_precision for backend in backends] == ["bf16"] * 3
    finally:
        for backend, setting in zip(backends, before, strict=True):
            backend.fp32_precision = setting
