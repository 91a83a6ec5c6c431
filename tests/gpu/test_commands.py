"""Every command gives on a GPU what it gives on a CPU. `make test-runtimes` runs this file on a simulated GPU."""

import gc

import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch import memory
from numstab_core.backends.torch.weights import lazy_tensors
from numstab_core.examples.gallery import GALLERY
from tests.diffusion import tiny as diffusion
from tests.gguf_files import tiny_models
from tests.models import multimodal, tiny

TEXTS = tiny.words(8, length=6)


@pytest.fixture(autouse=True)
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(lazy_tensors, "FEWEST_LAZY_ELEMENTS", 512)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_models.tiny(folder, "llama")
    return folder


def assert_alike(work):
    on_cpu, on_gpu = work(None), work("cuda")
    assert (on_gpu.verdict, on_gpu.skipped) == (on_cpu.verdict, on_cpu.skipped)
    figures = [min(run.details["output"]["sqnr_db"], 90) for run in (on_cpu, on_gpu)]
    assert figures[1] == pytest.approx(figures[0], abs=6, nan_ok=True)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "bf16", "recipe": "load"},
        {"format": "fp16", "backward": True},
        {"format": "int8:channel", "activations": "int8:tensor", "kv_cache": "fp8_e4m3"},
    ],
)
def test_a_trace_of_a_language_model(llama, options):
    assert_alike(lambda device: ns.trace(llama, TEXTS, device=device, **options))


@pytest.mark.parametrize("format", ["fp16", "int4:group32"])
def test_a_trace_of_experts(format, tmp_path):
    tiny_models.tiny(tmp_path, "qwen3_moe")
    assert_alike(lambda device: ns.trace(tmp_path, TEXTS, format, device=device))


@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification"])
def test_a_trace_of_an_encoder(kind, tmp_path):
    tiny.saved(tmp_path, getattr(transformers, kind), **tiny.FOR_TEXT)
    assert_alike(lambda device: ns.trace(tmp_path, TEXTS, device=device))


@pytest.mark.parametrize("family", ["clip", multimodal.CHATTING[0]])
def test_a_trace_of_pictures_with_text(family, tmp_path):
    folder, photos = tmp_path / "model", tmp_path / "photos"
    multimodal.photos_in(photos, 2)
    multimodal.saved(folder, family)
    assert_alike(lambda device: ns.trace(folder, data=photos, device=device))


def test_a_trace_of_a_pipeline(tmp_path):
    diffusion.seeded(diffusion.stable_diffusion).save_pretrained(tmp_path)
    assert_alike(lambda device: ns.trace(tmp_path, "a red disc", device=device))


def test_a_trace_of_an_exported_program(tmp_path):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1), nn.Linear(32, 32)), torch.randn(16, 32)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert_alike(lambda device: ns.trace(tmp_path / "model.pt2", x, device=device))


@pytest.mark.parametrize("name", GALLERY)
def test_a_plan(name):
    exhibit = GALLERY[name]
    on_cpu, on_gpu = (ns.plan(exhibit.load().module, exhibit.inputs(), device=device) for device in (None, "cuda"))
    assert on_gpu.met == on_cpu.met


@pytest.mark.parametrize("how", [{"format": "bf16"}, *({"itself": way} for way in ("attention", "batched", "cached"))])
def test_a_diff_with_itself(llama, how):
    ids = {"input_ids": torch.randint(3, 200, (2, 40), generator=torch.manual_seed(0))}
    assert_alike(lambda device: ns.diff(llama, None, ids, device=device, **how))


def test_a_diff_names_the_module(llama):
    reference, port = (transformers.AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    port.model.layers[1].mlp.act_fn = nn.ReLU()
    run = ns.diff(reference, port, torch.randint(3, 200, (2, 40)), device="cuda")
    assert (run.verdict != "safe", run.details["first_divergence"]) == (True, "model.layers.1.mlp.act_fn")
    assert "on CPU" not in run.evidence


@pytest.mark.parametrize(
    ("name", "options"),
    [("folder", {"formats": "int4:group32,int8:channel", "bits": 6}), ("model.gguf", {"formats": "Q4_0"})],
)
def test_quantize_and_a_diff_of_what_it_wrote(llama, name, options, tmp_path):
    written = [tmp_path / f"{device}-{name}" for device in ("cpu", "cuda")]
    on_cpu = ns.quantize(llama, written[0], inputs=TEXTS, device="cpu", **options)
    on_gpu = ns.quantize(llama, written[1], inputs=TEXTS, device="cuda", **options)
    assert on_gpu.held_out.kl == pytest.approx(on_cpu.held_out.kl, rel=0.3)
    assert_alike(lambda device: ns.diff(llama, written[1], TEXTS, device=device))


def test_a_model_need_not_fit_on_the_gpu(peak_bytes, monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24))), torch.randn(8, 2048)
    room = sum(weight.nbytes for weight in model.parameters()) // 3
    free_bytes = memory.free_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda device: free_bytes(device) if device.type == "cpu" else room)
    torch.ones(8, 8).to(memory.parse_device("cuda")).matrix_power(2)  # cuBLAS takes its own memory once
    gc.collect()
    peak_bytes()
    before = peak_bytes()
    assert_alike(lambda device: ns.trace(model, x, device=device))
    assert room / 4 < peak_bytes() - before < room
