"""Each folder is loaded with plain from_pretrained, and measured with plain torch."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import numstab_core as ns
from numstab_core.analyses.quantize import calibration_data, quantize
from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings, parse_quantize_settings
from numstab_core.backends.torch.layers import calibration
from numstab_core.backends.torch.layers.error_feedback import SecondMoments, rounded_with_feedback
from numstab_core.backends.torch.layers.side_by_side import side_by_side
from numstab_core.base.progress import silent
from numstab_core.engine.quantising.schemes import PRESETS
from numstab_core.exporters.compressed_tensors import folder_loader, folder_writer
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.loaded_model import batches_of
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.scaled.grid import grid_of
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.verdicts import Thresholds
from tests.analyses.quantize.library import kl, token_batches
from tests.cli.driving import numstab
from tests.models import tiny

BATCHES = token_batches(8)
HELD_OUT = BATCHES[3::4]
MIX = "int4:group64,int8:channel"
SMALL = tiny.FOR_TEXT | {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder)


def estimated_kl(folder, format, scratch):
    """The sum of the layers' scores. With only one format, `quantize` itself has no need of them."""
    inputs = replace(quantize.QUANTIZE_INPUTS, text=BATCHES)
    model, _ = quantize.open_for_quantizing(ModelSource.of(folder), scratch / "unused", inputs, OutputOptions(), silent)
    settings = parse_quantize_settings(format, None, "gptq", ())
    scores = quantize.score_layers(model, settings, scratch, silent)
    return scores.floor + sum(group.harms[settings.formats[0]] for group in scores.groups.values())


def stored_bits(folder, layers, weights):
    tensors = load_file(folder / "model.safetensors")
    own = (t for name, t in tensors.items() if name.rpartition(".")[0] in layers and not name.endswith("_shape"))
    return 8 * sum(tensor.nbytes for tensor in own) / weights


@pytest.mark.parametrize("format", [*PRESETS, "int4:channel", "int8:tensor", "mxfp4", "fp8_e4m3:block32"])
def test_the_folder_loads_and_has_the_error_and_the_size_that_were_promised(llama, tmp_path, format):
    found = ns.quantize(llama[0], tmp_path, format, inputs=BATCHES)
    assert kl(llama[1], load(tmp_path), HELD_OUT) == pytest.approx(found.held_out.kl, rel=0.1)
    assert 1 / 1.5 < estimated_kl(llama[0], format, tmp_path.parent) / found.held_out.kl < 1.5
    weights = sum(llama[1].get_submodule(name).weight.numel() for name in found.formats)
    assert found.bits == pytest.approx(stored_bits(tmp_path, found.formats, weights), abs=0.01)
    assert (found.bytes, found.met, len(found.formats)) == ((tmp_path / "model.safetensors").stat().st_size, True, 14)
    assert (tmp_path / "tokenizer.json").read_bytes() == (llama[0] / "tokenizer.json").read_bytes()
    assert f"{found.held_out.kl:.3g}" in (tmp_path / "README.md").read_text()


def test_feedback_is_the_published_update_of_the_remaining_weights():
    """Optimal brain surgeon, one weight at a time, with the product of both sides' moments as the Hessian."""
    random = torch.manual_seed(0)
    sides = [
        SecondMoments.of(torch.randn(300, n, generator=random) @ torch.randn(n, n, generator=random), 0.5)
        for n in (8, 70)
    ]
    weight = torch.randn(8, 70, generator=random)
    grid = grid_of(weight.numpy(), parse_target("int4:channel"))
    moments = [side.rows.double().T @ side.rows.double() for side in sides]
    for side, own in zip(sides, moments, strict=True):
        own.diagonal().copy_(side.energies * (1 + 0.15 * len(own) / 300 + 0.01))
    inverse, expected = torch.kron(*moments).inverse(), weight.double().flatten()
    for row, column in product(*(side.energies.argsort(descending=True) for side in sides)):
        at, scale = row * 70 + column, float(grid.scales[row, 0])
        expected -= (expected[at] - (expected[at] / scale).round().clamp(-8, 7) * scale) * inverse[at] / inverse[at, at]
        inverse -= inverse[at].outer(inverse[at]) / inverse[at, at]
    found = rounded_with_feedback(weight, grid, sides[1], sides[0])
    assert torch.allclose(found.double().flatten(), expected, atol=1e-4)


def test_feedback_beats_nearest_on_inputs_that_it_never_saw(llama, tmp_path):
    fresh, found = token_batches(4, seed=1), {}
    for rounding in ("gptq", "nearest"):
        ns.quantize(llama[0], tmp_path / rounding, "int4:group64", rounding=rounding, inputs=BATCHES)
        found[rounding] = kl(llama[1], load(tmp_path / rounding), fresh)
    assert found["gptq"] < 0.75 * found["nearest"]


def test_bits_go_where_the_harm_is_and_fused_layers_share_a_format(tmp_path):
    def plant(model):
        model.model.layers[1].mlp.down_proj.weight[:, ::32] *= 40
        model.model.layers[1].mlp.up_proj.weight[::32] /= 40

    model = tiny.saved(tmp_path / "model", transformers.LlamaForCausalLM, plant, **SMALL)
    found = ns.quantize(tmp_path / "model", tmp_path / "out", MIX, bits=5.5, inputs=BATCHES)
    assert found.formats["model.layers.1.mlp.down_proj"] == "int8:channel"
    assert (5.0 < found.bits <= 5.5, found.met) == (True, True)
    assert "do not divide the rows of 2 layers, so int4:group32 is used there" in " ".join(found.notes)
    for block in (0, 1):
        assert len({found.formats[f"model.layers.{block}.self_attn.{name}_proj"] for name in "qkv"}) == 1
    assert kl(model, load(tmp_path / "out"), HELD_OUT) == pytest.approx(found.held_out.kl, rel=0.01)
    ids = BATCHES[0]["input_ids"]
    assert torch.equal(
        load(tmp_path / "out", transformers.AutoModel)(ids)[0],
        load(tmp_path / "out")(ids, output_hidden_states=True).hidden_states[-1],
    )


@pytest.mark.parametrize("max_kl", [0.03, 0.004])
def test_a_kl_budget_is_met_by_measurement_and_not_by_far(llama, tmp_path, max_kl):
    found = ns.quantize(llama[0], tmp_path, MIX, max_kl=max_kl, inputs=BATCHES)
    assert found.met
    assert max_kl / 4 < kl(llama[1], load(tmp_path), HELD_OUT) <= max_kl


def test_a_kl_that_no_mix_reaches_is_not_met_and_the_command_fails(llama, tmp_path):
    data = tiny.lines(tmp_path / "prompts.txt", tiny.words(8, length=12))
    done = numstab("quantize", llama[0], tmp_path / "out", "--max-kl", 1e-9, "--data", data, "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["met"], set(found["formats"].values())) == (1, False, {"int8:channel"})
    assert found["held_out"].keys() == {"kl", "top1", "sqnr_db", "status", "shortfall"}


def test_a_size_holds_for_the_files_in_shards_that_are_checked_block_by_block(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_writer, "_SHARD_BYTES", 100_000)
    monkeypatch.setattr(folder_loader, "COPIED_BYTES", 0)
    found = ns.quantize(llama[0], tmp_path, f"{MIX},keep", size="0.35MB", inputs=BATCHES)
    assert 320_000 < found.bytes == sum(file.stat().st_size for file in tmp_path.glob("model-*")) <= 350_000
    assert kl(llama[1], load(tmp_path), HELD_OUT) == pytest.approx(found.held_out.kl, rel=0.01)


def test_the_command_says_what_stays_unquantised_before_its_result(llama, tmp_path):
    np.savez(data := tmp_path / "tokens.npz", input_ids=torch.cat([batch["input_ids"] for batch in BATCHES]))
    done = numstab("quantize", llama[0], tmp_path / "out", "--formats", "W8A16", "--keep", "k_proj", "--data", data)
    assert (done.exit_code, "keeping one part keeps them all" in done.stderr) == (0, True)


def test_only_nvfp4_reads_every_weight_for_its_range(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "extremes", lambda weight: 1 / 0)
    assert ns.quantize(llama[0], tmp_path / "quantised", "W8A16", rounding="nearest", inputs=BATCHES).met
    assert "int8:channel" in ns.convert(llama[0], tmp_path / "converted", "int8:channel").formats.values()
    with pytest.raises(ZeroDivisionError):
        ns.convert(llama[0], tmp_path / "nvfp4", "nvfp4")


def test_keeping_a_part_of_a_fused_group_keeps_all_of_it(llama, tmp_path):
    found = ns.quantize(llama[0], tmp_path, "W8A16", keep="k_proj", inputs=BATCHES)
    assert {name.rpartition(".")[2] for name in found.formats} == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert "keeping one part keeps them all" in found.notes[0]


@pytest.mark.parametrize("format", ["W4A16", "FP8_DYNAMIC", "nvfp4"])
def test_experts_are_written_one_by_one_or_else_said_to_stay_wide(tmp_path, format):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 4}
    model = tiny.saved(tmp_path / "model", transformers.MixtralForCausalLM, **SMALL | sizes)
    found = ns.quantize(tmp_path / "model", tmp_path / "out", format, inputs=BATCHES)
    assert kl(model, load(tmp_path / "out"), HELD_OUT) == pytest.approx(found.held_out.kl, rel=0.25)
    scales = [name for name in load_file(tmp_path / "out/model.safetensors") if "experts" in name and "scale" in name]
    assert len(scales) == (0 if format == "nvfp4" else 2 * 4 * 3)
    assert ("The experts stay unquantised" in " ".join(found.notes)) == (format == "nvfp4")


def test_a_convolution_is_said_to_stay_wide_before_the_work_and_a_bf16_model_stays_bf16(tmp_path):
    sizes = tiny.SMALL | {"image_size": 16, "patch_size": 4, "num_labels": 10, "initializer_range": 0.2}
    kind, events = transformers.ViTForImageClassification, []
    model = tiny.saved(tmp_path / "model", kind, lambda own: own.bfloat16(), **sizes).float()
    pictures = torch.randn(32, 3, 16, 16, generator=torch.manual_seed(0))
    np.savez(tmp_path / "pictures.npz", pixel_values=pictures.numpy())
    source, inputs = ModelSource.of(tmp_path / "model"), InputOptions(apart=True, data=tmp_path / "pictures.npz")
    opened, path = quantize.open_for_quantizing(source, tmp_path / "out", inputs, OutputOptions(), silent)
    found = quantize.quantize_loaded(
        *(opened, QuantizeSettings(("int4:group32",)), Budget(), Thresholds(), path),
        progress=lambda _, text: events.append(text),
        announce=events.append,
    )
    first = next(place for place, text in enumerate(events) if "backwards" in text)
    assert any("cannot load Conv2d quantised" in text for text in events[:first])
    assert (loaded := load(tmp_path / "out", kind)).dtype == torch.bfloat16
    assert kl(model, loaded, [{"pixel_values": pictures[3::4]}]) == pytest.approx(found.held_out.kl, rel=0.25)


@pytest.mark.parametrize("format", ["int4:group32", "fp8_e4m3:channel", "nvfp4"])
def test_a_model_with_an_encoder_generates_as_soon_as_it_is_loaded(tmp_path, format):
    sizes = {"vocab_size": 80, "d_model": 64, "d_ff": 96, "num_layers": 2, "d_kv": 16, "num_heads": 2}
    kind = transformers.T5ForConditionalGeneration
    model = tiny.saved(tmp_path / "model", kind, **sizes, decoder_start_token_id=0)
    batches = [batch | {"labels": batch["input_ids"].flip(1)} for batch in BATCHES]
    found = ns.quantize(tmp_path / "model", tmp_path / "out", f"{format},int8:channel", bits=8.5, inputs=batches)
    ns.convert(tmp_path / "model", tmp_path / "converted", format)
    for name in ("out", "converted"):
        loaded, ids = load(tmp_path / name, kind), BATCHES[0]["input_ids"]
        first, again = (
            loaded.generate(ids, max_new_tokens=2, output_logits=True, return_dict_in_generate=True) for _ in "12"
        )
        assert torch.equal(first.logits[0], again.logits[0])
    assert kl(model, load(tmp_path / "out", kind), batches[3::4]) == pytest.approx(found.held_out.kl, rel=0.2)


def test_a_class_that_reads_its_weights_as_it_is_built_loads_too(tmp_path):
    model = tiny.saved(
        tmp_path / "model", transformers.MambaForCausalLM, vocab_size=80, hidden_size=64, num_hidden_layers=2
    )
    found = ns.quantize(tmp_path / "model", tmp_path / "out", "int4:group32", inputs=BATCHES)
    assert kl(model, load(tmp_path / "out"), HELD_OUT) == pytest.approx(found.held_out.kl, rel=0.01)


def test_a_folder_that_computes_something_else_is_not_left_behind(llama, tmp_path, monkeypatch):
    def doubled(folder, tensors, write=folder_writer._write_shards):
        write(folder, ((name, tensor * 2 if name.endswith("scale") else tensor) for name, tensor in tensors))

    monkeypatch.setattr(folder_writer, "_write_shards", doubled)
    with pytest.raises(ns.NumstabError, match="computes something else"):
        ns.quantize(llama[0], tmp_path / "out", "W4A16", inputs=BATCHES)
    assert not list(tmp_path.iterdir())


def test_held_out_inputs_are_seen_by_nothing_else_even_where_the_data_repeats():
    split = calibration_data.calibration_data(batches_of(BATCHES * 2))
    seen, held = (
        {tuple(b.kwargs["input_ids"][0].tolist()) for b in side} for side in (split.calibration, split.held_out)
    )
    assert (len(seen), len(held), seen & held, split.unused) == (6, 2, set(), 8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 4}, "has 4.25 bits per quantised weight"),
        ({"size": "1kB"}, "No mix of these formats fits"),
        ({"size": "big"}, "not a size"),
        ({"bits": 5, "max_kl": 0.1}, "one budget"),
        ({"bits": float("nan")}, "above 0"),
        ({}, "needs a budget"),
        ({"formats": "mxfp6_e2m3"}, "No model can be loaded"),
        ({"formats": "W8A16", "activations": "fp8_e5m2:token"}, "with activations"),
        ({"formats": "W8A16", "rounding": "awq"}, "gptq or nearest"),
        ({"formats": "W8A16", "inputs": BATCHES[:1]}, "at least two"),
    ],
)
def test_what_cannot_work_is_refused_before_the_work(llama, tmp_path, options, cause):
    steps = []
    with pytest.raises(ns.NumstabError, match=cause):
        ns.quantize(
            llama[0], tmp_path / "out", progress=lambda _, text: steps.append(text), **{"inputs": BATCHES} | options
        )
    assert not any("backwards" in step for step in steps)
    assert not list(tmp_path.iterdir())


def test_a_model_in_memory_is_written_and_left_alone(llama, tmp_path):
    before = {name: tensor.clone() for name, tensor in llama[1].state_dict().items()}
    found = ns.quantize(llama[1], tmp_path, "W4A16", inputs=BATCHES)
    assert kl(llama[1], load(tmp_path), HELD_OUT) == pytest.approx(found.held_out.kl, rel=0.01)
    assert all(torch.equal(tensor, before[name]) for name, tensor in llama[1].state_dict().items())


def test_a_score_that_is_near_zero_for_one_input_does_not_inflate_the_estimate(tmp_path):
    torch.manual_seed(0)
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**SMALL, num_labels=1)).eval()
    batches = [{"input_ids": ids} for ids in torch.randint(3, SMALL["vocab_size"], (64, 1, 16))]
    with torch.no_grad():
        hidden = model.model(**batches[0]).last_hidden_state[0, -1]
        model.score.weight -= 0.9999 * (model.score.weight @ hidden) * hidden / hidden.square().sum()
    result = ns.quantize(model, tmp_path / "out", "int4:group32,keep", bits=4.5, inputs=batches, rounding="nearest")
    assert -10 * np.log10(result.estimate) == pytest.approx(result.held_out.sqnr_db, abs=6)


def test_layers_are_worked_on_side_by_side_in_order_and_torch_gets_its_threads_back():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        found = list(side_by_side(lambda number: (number, torch.get_num_threads()), range(5)))
        assert (found, torch.get_num_threads()) == ([(number, 2) for number in range(5)], 4)
    finally:
        torch.set_num_threads(before)
