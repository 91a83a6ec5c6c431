"""Every command and every request of the dashboard gives the same verdict on the same running model."""

import copy
import json
from pathlib import Path

import numpy as np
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
from tests.analyses.onnx.building import normal, rms_norm
from tests.models import tiny
from tests.models.failures import Chain


def infinite_buffer():
    """The third feature's running variance is 750,000, so in fp16 that feature has no effect at all."""
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1), nn.Sigmoid())
    model[1].weight.data[:] = torch.tensor([1, 1, 0.05])
    batches = [torch.rand(256, 3) * torch.tensor([1, 100, 3000]) for _ in range(60)]
    for batch in batches:
        model(batch)
    return model.eval(), batches[:8]


class Normalise(nn.Module):
    def forward(self, rows):
        return rows / (rows * rows).sum(-1, keepdim=True).sqrt()


def one_long_row():
    """In fp16, the first row's sum of squares overflows, and that row comes out as zeros."""
    rows = torch.randn(1024, 256)
    rows[0] *= 20
    return Normalise(), [rows]


def exported():
    model, batches = one_long_row()
    return torch.export.export(model, (batches[0],)).module(), batches


def near_the_limit():
    return Chain(grow=lambda x: x * 5e4, shrink=lambda x: x / 5e4), [torch.rand(8, 16) for _ in range(4)]


def healthy():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh()), [torch.randn(8, 16) for _ in range(4)]


MODULES = {
    infinite_buffer: "unsafe",
    one_long_row: "unsafe",
    exported: "unsafe",
    near_the_limit: "risky",
    healthy: "safe",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_cast_passes(plan):
    return next(fix.met for fix in plan.fixes if (fix.kind, fix.format) == ("cast", plan.format))


def fixed(plan, model):
    namespace = {}
    exec(plan.code, namespace)  # noqa: S102
    return namespace["apply"](copy.deepcopy(model))


@pytest.mark.parametrize(("make", "verdict"), MODULES.items())
def test_trace_diff_and_plan_agree_on_a_module(make, verdict):
    model, batches = make()
    assert ns.trace(model, batches, "fp16").verdict == verdict
    assert ns.diff(model, None, batches, format="fp16").verdict == verdict
    assert ns.diff(model, copy.deepcopy(model), batches, format="fp16").verdict == verdict
    assert plain_cast_passes(ns.plan(model, batches, "fp16")) == (verdict == "safe")


def test_a_model_that_was_cast_beforehand_is_not_its_own_excuse():
    model, batches = infinite_buffer()
    cast = copy.deepcopy(model).half()
    assert cast[0].running_var.isinf().any()
    for run in (ns.trace(cast, [batch.half() for batch in batches], "fp16"), ns.diff(model, cast, batches)):
        assert (run.verdict, run.findings[0].module) == ("unsafe", "0")


def overflowing_mlp():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    model[2].weight.data *= 3e5
    return model, [torch.randn(8, 16) for _ in range(8)]


def large_inputs():
    """Its fix keeps only the input and the first ops in fp32, so every weight is in fp16."""
    model = nn.Sequential(Normalise(), nn.Linear(16, 16))
    return model, [1e5 * torch.randn(8, 16) for _ in range(8)]


@pytest.mark.parametrize("make", [infinite_buffer, overflowing_mlp, large_inputs, healthy])
def test_the_model_that_a_plan_has_fixed_is_safe_to_trace(make):
    model, batches = make()
    plan = ns.plan(model, batches, "fp16")
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    run = ns.trace(fixed(plan, model), batches, "fp16")
    assert run.verdict == "safe"
    assert run.details["output"]["sqnr_db"] < 100  # it did run in fp16


def test_a_model_in_mixed_types_is_judged_as_it_is_typed():
    class Mixed(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.narrow, self.wide = nn.Linear(16, 16, bias=False).half(), nn.Linear(16, 16, bias=False)
            self.narrow.weight.data = gain * torch.eye(16).half()
            self.wide.weight.data = 1e6 * torch.eye(16)

        def forward(self, x):
            return self.wide(self.narrow(x.half()).float())

    inputs = 1 + torch.rand(8, 16)
    assert Mixed(1)(inputs).isfinite().all()
    assert ns.trace(Mixed(1), inputs, "fp16").verdict == "safe"
    assert not Mixed(6e4)(inputs).isfinite().all()
    run = ns.trace(Mixed(6e4), inputs, "fp16")
    assert (run.verdict, run.findings[0].kind, run.findings[0].module) == ("unsafe", "overflow", "narrow")


def test_a_typed_module_gets_its_inputs_in_the_types_that_they_are_given_in():
    class Timed(nn.Linear):
        def forward(self, x, steps):
            return super().forward(x + steps.sin().half())

    model, inputs = Timed(16, 16).half(), (torch.randn(8, 16).half(), 3e4 * torch.rand(8, 16))
    assert ns.trace(model, inputs, "fp16").verdict == "safe"
    assert ns.diff(copy.deepcopy(model).float(), model, inputs).verdict == "safe"


@pytest.mark.parametrize("by_autocast", [False, True])
def test_a_16_bit_region_inside_an_fp32_module_is_not_part_of_its_reference(by_autocast):
    def energy(x):
        with torch.autocast("cpu", torch.float16, enabled=by_autocast):
            x = x if by_autocast else x.half()
            return (x[:, None] @ x[:, :, None])[:, 0].float()

    model, inputs = Chain(norm=lambda x: x / energy(x).sqrt()), 100 * torch.randn(8, 64)
    assert not model(inputs).any()  # the energy is infinite
    assert ns.trace(model, inputs, "fp16").verdict == "unsafe"
    assert not plain_cast_passes(ns.plan(model, inputs, "fp16"))


@pytest.mark.parametrize("square", [lambda x: x.pow(2), lambda x: x * x, lambda x: x.float() * x.float()])
def test_an_overflow_that_fp32_shares_is_found_in_one_batch_of_many(square):
    """The square of 1e20 is infinite on both sides, so both give 1 there, where the true result has a 5."""
    model = Chain(norm=lambda x: x * square(x).mean(-1, keepdim=True).rsqrt().to(x.dtype) + 1)
    batches = [torch.randn(8, 16) for _ in range(12)]
    batches[5][:, 0] = 1e20
    assert ns.trace(model, batches, "bf16").verdict == "unsafe"
    assert ns.diff(model, None, batches, format="bf16").verdict == "unsafe"
    assert not plain_cast_passes(ns.plan(model, batches, "bf16"))


def test_a_graph_that_overflows_in_fp32_too_is_not_safe(tmp_path):
    assert ns.trace(rms_norm(tmp_path / "m.onnx", 1e20), {"x": normal(4, 16)}, "bf16").verdict != "safe"


@pytest.mark.parametrize("thresholds", [{"risky_sqnr_db": 90.0}, {"min_headroom_bits": 20.0}])
def test_trace_diff_and_plan_obey_the_same_thresholds(thresholds):
    model, batches = healthy()
    assert ns.trace(model, batches, "fp16", **thresholds).verdict == "risky"
    assert ns.diff(model, None, batches, format="fp16", **thresholds).verdict == "risky"
    assert not plain_cast_passes(ns.plan(model, batches, "fp16", **thresholds))


@pytest.mark.parametrize(("changed", "verdict"), [(5, "safe"), (50, "risky"), (200, "unsafe")])
@pytest.mark.parametrize("pack", [lambda y, ids: {"y": y, "ids": ids}, lambda y, ids: (y, ids)])
def test_changed_integers_have_one_limit_however_they_are_returned(changed, verdict, pack):
    def labels(x):
        ids = torch.zeros(1000, dtype=torch.long)
        ids[:changed] = x.dtype == torch.float16
        return ids

    inputs, reference = torch.randn(1000), Chain(give=lambda x: {"y": x + 1, "ids": labels(x)})
    assert ns.trace(reference, inputs, "fp16").verdict == verdict
    assert ns.diff(reference, Chain(give=lambda x: pack(x + 1, labels(x))), inputs, format="fp16").verdict == verdict


@pytest.mark.parametrize(("gain", "verdict"), [(1, "safe"), (1000, "unsafe")])
def test_all_agree_on_a_graph(gain, verdict, tmp_path):
    graph, inputs = rms_norm(tmp_path / "m.onnx", gain), [{"x": normal(4, 16, seed=seed)} for seed in range(4)]
    written = ns.convert(graph, tmp_path / "half.onnx", "fp16", inputs=inputs)
    assert ns.trace(graph, inputs).verdict == written.verdict == verdict
    assert ns.diff(graph, None, inputs, format="fp16").verdict == verdict
    assert ns.diff(graph, tmp_path / "half.onnx", inputs).verdict == verdict
    assert plain_cast_passes(ns.plan(graph, inputs)) == (verdict == "safe")


# Hugging Face folders, through the command and the dashboard too.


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


# Speech, whose verdict also rests on the text that it generates.


@pytest.mark.models
def test_every_command_measures_whispers_words(hub_model, tmp_path):
    whisper = hub_model("openai/whisper-tiny")
    clips = sorted(Path(ns.__path__[0], "models/inputs/speech").glob("*.ogg"))[:2]
    plan = ns.plan(whisper, format="fp16", data=clips)
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    assert ns.diff(whisper, format="fp16", data=clips[0]).details["output"]["metrics"]["word_error"] == 0
    result = ns.quantize(whisper, tmp_path / "out", "int4:channel", rounding="nearest", data=clips)
    assert "words change" in result.held_out.shortfall


@pytest.fixture
def whisper():
    """A small Whisper in memory, which has no tokenizer, and some sound."""
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers"], 1) | dict.fromkeys(
        ["encoder_attention_heads", "decoder_attention_heads"], 2
    )
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 0) | {"eos_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=8,
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_mel_bins=8,
        max_source_positions=8,
        max_target_positions=16,
        begin_suppress_tokens=None,
        **sizes | tokens,
    )
    sounds = np.random.default_rng(0).normal(size=(4, 1, 8, 16)).astype("f4")
    batches = [{"input_features": torch.tensor(x), "decoder_input_ids": torch.tensor([[0, 2, 3]])} for x in sounds]
    return transformers.WhisperForConditionalGeneration(config).eval(), batches


def test_a_cast_whisper_passes_every_command_and_its_fix_can_generate(whisper):
    model, batches = whisper
    plan = ns.plan(model, batches, "fp16")
    assert plain_cast_passes(plan)
    features = batches[0]["input_features"]
    assert fixed(plan, model).generate(features).tolist() == model.generate(features).tolist()
    for run in (ns.trace(model, batches, "fp16"), ns.diff(model, None, batches, format="fp16")):
        assert (run.verdict, run.details["output"]["metrics"]["word_error"]) == ("safe", 0)


def test_an_exception_in_generate_is_named_and_not_scored_as_an_empty_transcript(whisper):
    model, batches = whisper

    def refuse_single_tokens(layer, arguments):
        if arguments[0].dtype == torch.float16 and arguments[0].shape[1] == 1:
            raise RuntimeError("no kernel for one token")

    model.model.decoder.layers[0].fc1.register_forward_pre_hook(refuse_single_tokens)
    for run in (ns.trace(model, batches, "fp16"), ns.diff(model, None, batches, format="fp16")):
        assert (run.verdict, run.findings[0].kind) == ("unsafe", "exception")
        assert "no kernel for one token" in run.findings[0].message
        assert "word_error" not in run.details["output"].get("metrics", {})
    assert not plain_cast_passes(ns.plan(model, batches, "fp16"))


def test_logits_that_are_nan_only_while_decoding_are_not_safe(whisper):
    model, batches = whisper

    def spoil_single_tokens(layer, arguments, result):
        return result * torch.nan if result.dtype == torch.float16 and result.shape[1] == 1 else result

    model.model.decoder.layers[0].fc1.register_forward_hook(spoil_single_tokens)
    run = ns.trace(model, batches, "fp16")
    assert (run.verdict, "NaN" in run.findings[0].message) == ("unsafe", True)


def test_a_port_that_cannot_generate_leaves_the_words_unmeasured(whisper):
    class Port(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **inputs):
            return self.model(**inputs)

    model, batches = whisper
    run = ns.diff(model, Port(copy.deepcopy(model)), batches)
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["The generated text"])
