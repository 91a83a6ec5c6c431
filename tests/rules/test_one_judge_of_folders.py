"""The commands and the dashboard's requests give the same verdict on the same Hugging Face model."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.numpy import load_file
from torch import nn
from typer.testing import CliRunner

import numstab_core as ns
from numstab_core.base.progress import silent
from numstab_core.cli.main import app
from numstab_core.results.showing.summaries import format_summaries
from numstab_core.service import requests, viewing
from numstab_core.service.access import Access
from numstab_core.service.working import handlers
from tests.models import tiny
from tests.rules.plans import plain_cast_passes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def llama(folder, change=None):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": False, "initializer_range": 0.05}
    tiny.saved(folder, transformers.LlamaForCausalLM, change, **tiny.FOR_TEXT | sizes)
    return folder


def command_json(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"]).stdout)


def ask(tmp_path, request, *follow_ups):
    access = Access(tmp_path, loopback=True)
    answer = handlers.answer(request, access, silent)
    for step in follow_ups:
        answer = handlers.follow_up(answer, step, access, silent)
    return answer


def card_on_home(tmp_path, folder, format):
    request = requests.OpenRequest(requests.SourceSpec(str(folder)))
    is_scanned = format in next(iter(ask(tmp_path, request).runs.values())).verdicts
    scans = [] if is_scanned else [requests.ScanMoreFormats((format,))]
    answer = ask(tmp_path, request, *scans, requests.MeasureSensitivity((format,), (format,)))
    (card,) = format_summaries(viewing.view_of(answer, next(iter(answer.runs)), [format]).run)
    return card


@pytest.mark.parametrize(("gain", "verdict"), [(1, "safe"), (3e4, "unsafe")])
def test_the_commands_and_the_pages_agree_on_a_folder(gain, verdict, tmp_path):
    def grow(model):
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight.mul_(gain)
        mlp.gate_proj.weight.mul_(gain)

    folder = llama(tmp_path / "model", grow)
    source = requests.SourceSpec(str(folder))
    verdicts = {
        "trace": command_json("trace", folder)["verdict"],
        "diff": command_json("diff", folder, "--format", "fp16")["verdict"],
        "Model run": ask(tmp_path, requests.TraceRequest(source)).runs["cast fp16"].verdict,
        "Compare": next(iter(ask(tmp_path, requests.DiffRequest(source, None, format="fp16")).runs.values())).verdict,
        "Home": card_on_home(tmp_path, folder, "fp16").verdict,
    }
    assert verdicts == dict.fromkeys(verdicts, verdict)
    best = command_json("plan", folder)["fixes"][0]
    assert ((best["kind"], best["format"]) == ("cast", "fp16")) == (verdict == "safe")
    assert plain_cast_passes(ask(tmp_path, requests.PlanRequest(source)).plan) == (verdict == "safe")


@pytest.mark.parametrize("format", ["int8:channel", "fp8_e4m3"])
def test_home_leaves_embeddings_wide_as_model_run_does(format, tmp_path):
    def outlier(model):
        """Only an embedding that is quantised loses its other channels to this one, which no layer reads."""
        model.model.embed_tokens.weight[:, 0] = 1000.0
        for norm in (module for name, module in model.named_modules() if name.endswith("norm")):
            norm.weight[0] = 0

    folder = llama(tmp_path / "model", outlier)
    request = requests.TraceRequest(requests.SourceSpec(str(folder)))
    model_run = list(ask(tmp_path, request, requests.TraceSchemes((format,))).runs.values())[-1]
    assert model_run.verdicts == {format: "safe"}
    card = card_on_home(tmp_path, folder, format)
    weights = load_file(folder / "model.safetensors")
    rounded = sum(weight.size for name, weight in weights.items() if name.endswith("proj.weight"))
    assert card.verdict == "safe"
    assert card.bytes_before - card.bytes_after == pytest.approx(3 * rounded, rel=0.03)  # less the scales


def test_quantize_diff_and_trace_agree_on_a_quantised_folder(tmp_path):
    folder = llama(tmp_path / "model")
    batches = [{"input_ids": ids} for ids in torch.randint(3, 20, (16, 1, 24))]
    for number, (thresholds, verdict) in enumerate([({}, "safe"), ({"risky_kl": 1e-12}, "risky")]):
        out = tmp_path / f"out{number}"
        assert ns.quantize(folder, out, "int8:channel", inputs=batches, **thresholds).verdict == verdict
        assert ns.diff(folder, out, batches, **thresholds).verdict == verdict
        assert ns.trace(folder, batches, "int8:channel", **thresholds).verdict == verdict


def test_t5_does_not_differ_from_itself_though_it_keeps_some_layers_in_fp32(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=64, d_kv=16, num_heads=2, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    ids = torch.randint(64, (1, 12))
    run = ns.diff(tmp_path, tmp_path, {"input_ids": ids, "decoder_input_ids": ids}, format="fp16")
    assert (run.verdict, run.findings) == ("safe", ())


def test_a_change_that_was_made_to_a_port_in_memory_is_not_lost_in_a_format(tmp_path):
    model = transformers.LlamaForCausalLM.from_pretrained(llama(tmp_path))
    port = copy.deepcopy(model)
    port.model.layers[1].mlp.act_fn = nn.Tanh()
    run = ns.diff(model, port, {"input_ids": torch.randint(3, 20, (1, 12))}, format="bf16")
    assert run.details["first_divergence"] == "model.layers.1.mlp.act_fn"


@pytest.mark.parametrize("way", ["cached", "batched", "attention"])
def test_a_bf16_module_is_run_against_itself_in_bf16(way, tmp_path):
    model = transformers.LlamaForCausalLM.from_pretrained(llama(tmp_path), dtype=torch.bfloat16)
    run = ns.diff(model, None, {"input_ids": torch.randint(3, 20, (1, 12))}, itself=way)
    assert run.verdicts == {"bf16": "safe"}
    assert run.details["output"]["sqnr_db"] < 70  # fp32 would keep over 100 dB
