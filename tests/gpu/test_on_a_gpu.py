"""Holds the CPU's verdicts, its emulation of CUDA and the recorder to a real GPU. Run it with `make test-gpu`."""

import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.devices import dtype_of
from numstab_core.examples.gallery import GALLERY
from numstab_core.examples.transformer import load_example
from numstab_core.numerics.formats import FORMATS
from numstab_core.training.recording.measuring.on_device import collect, measure
from tests.backends.cuda_cases import AUTOCAST, RUNNING_TOTALS, WORSE_ON_A_CPU, cancelling_factors, emulated, sqnr
from tests.models import failures, reports
from tests.training.loops import Net

GPU = "cuda"
MODELS = {
    name: case for name, case in vars(failures).items() if callable(case) and "Pass: forward" in str(case.__doc__)
}
MODELS |= {name: lambda own=exhibit: (own.load().module, own.inputs()) for name, exhibit in GALLERY.items()}
MODELS["transformer"] = lambda: ((subject := load_example()).module, subject.batches[0].args)
MODELS["lstm"] = lambda: (nn.LSTM(16, 16, 2, dropout=0.1).eval(), torch.randn(32, 4, 16))


def assert_alike(model, inputs, format, recipe):
    cpu, gpu = (ns.trace(model, inputs, format, recipe, device=device) for device in (None, GPU))
    assert cpu.verdict == gpu.verdict
    if cpu.verdict != "safe":
        assert cpu.findings[0].module == gpu.findings[0].module
    figures = [min(run.details["output"]["sqnr_db"], 90) for run in (cpu, gpu)]
    assert figures[0] == pytest.approx(figures[1], abs=6, nan_ok=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("format", ["fp16", "bf16"])
@pytest.mark.parametrize("recipe", ["cast", "autocast"])
def test_a_cpu_gives_the_gpu_s_verdict(name, format, recipe):
    torch.manual_seed(0)
    assert_alike(*MODELS[name](), format, recipe)


def test_a_cpu_gives_the_gpu_s_verdict_in_tf32():
    (case,) = (case for case in reports.CASES if case.format == "tf32")
    assert_alike(*case.build(False), "tf32", "cast")
    assert_alike(nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32), "tf32", "cast")


def test_a_ctc_loss_can_be_traced():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).eval()
    inputs = {"input_values": torch.randn(1, 8000), "labels": torch.tensor([[1, 2]])}
    assert ns.trace(model, inputs, backward=True, device=GPU).details["gradients"]["sqnr_db"] > 10


@pytest.mark.parametrize("name", AUTOCAST)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_picks_the_same_type(name, dtype):
    x = torch.rand(4, 4).to(dtype)
    with torch.autocast(GPU, torch.float16):
        expected = AUTOCAST[name](x.to(GPU)).dtype
    assert emulated(AUTOCAST[name], x, recipe="autocast").dtype == expected


def emulated_and_real_db(function, format):
    x = torch.rand(2, 2048, 8, generator=torch.Generator().manual_seed(0)).to(dtype_of(FORMATS[format]))
    true = function(x.double())
    return sqnr(true, emulated(function, x, format)), sqnr(true, function(x.to(GPU)))


@pytest.mark.parametrize("name", RUNNING_TOTALS)
@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_an_emulated_kernel_loses_as_much_as_the_real_one(name, format):
    emulated_db, real_db = emulated_and_real_db(RUNNING_TOTALS[name], format)
    assert emulated_db == pytest.approx(real_db, abs=6)


@pytest.mark.parametrize("name", WORSE_ON_A_CPU)
@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_a_gpu_is_no_worse_where_a_cpu_s_kernel_decides(name, format):
    emulated_db, real_db = emulated_and_real_db(WORSE_ON_A_CPU[name], format)
    assert real_db > emulated_db - 1


def test_cublas_loses_no_more_to_partial_sums_than_the_emulation():
    x, weight = (factor.bfloat16() for factor in cancelling_factors(16))
    true = x.double() @ weight.double().T
    assert sqnr(true, x.to(GPU) @ weight.to(GPU).T) > sqnr(true, emulated(lambda x: x @ weight.T, x, "bf16")) - 6


def test_attention_drops_the_same_weights_in_both_runs():
    model = failures.Chain(attend=lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5))
    assert ns.trace(model, torch.randn(2, 4, 64, 32), device=GPU).verdict == "safe"


def test_the_recorder_s_figures_are_those_of_the_cpu():
    x, formats = torch.randn(100_000) * torch.logspace(-9, 6, 100_000), (FORMATS["fp16"], FORMATS["bf16"])
    cpu, gpu = (collect(measure(each, formats)) for each in (x, x.to(GPU)))
    assert (cpu.values.exponents == gpu.values.exponents).all()
    for ours, theirs in zip(cpu.damage, gpu.damage, strict=True):
        assert (ours.overflow, ours.underflow) == (theirs.overflow, theirs.underflow)
        assert ours.noise.decibels == pytest.approx(theirs.noise.decibels, abs=0.01)


def test_recording_changes_no_bit_and_names_the_op(tmp_path):
    def train(path):
        model, losses = Net().to(GPU), []
        model.act.register_forward_hook(lambda _, args, result: (result * (1e4 if len(losses) == 5 else 1)).exp())
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(GPU, init_scale=2**8)
        recorder = path and ns.record(model, path, optimizer, every=2)
        for _ in range(8):
            with torch.autocast(GPU, torch.float16):
                loss = model(torch.randn(4, 8, device=GPU)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            recorder and recorder.step(loss)
            optimizer.zero_grad()
            losses.append(loss.item())
        recorder and recorder.close()
        return losses

    path = tmp_path / "train.numstab"
    assert train(path) == pytest.approx(train(None), rel=0, abs=0, nan_ok=True)
    finding = ns.load(path).findings[0]
    assert (finding.step, finding.module, finding.op) == (5, "act", "exp")
