"""`convert` of a model's folder to a scaled format: it loads and is right, or it fails to load."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import numstab_core as ns
from tests.analyses.quantize import families
from tests.analyses.quantize.library import kl, token_batches
from tests.models import tiny

BATCHES = token_batches(2)
load = transformers.AutoModelForCausalLM.from_pretrained


def by_hand(model, formats):
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name in formats:
            weight.data = torch.from_numpy(ns.cast(weight, formats[name]))
    return model


@pytest.fixture
def gpt2(tmp_path):
    sizes = {"vocab_size": 80, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    return tmp_path / "gpt2", tiny.saved(tmp_path / "gpt2", transformers.GPT2LMHeadModel, **sizes)


@pytest.mark.parametrize("format", ["fp8_e4m3:channel", "int8:channel", "int4:group64:asym", "mxfp4", "nvfp4"])
def test_the_folder_computes_what_a_trace_said(llama, tmp_path, format):
    done = ns.convert(llama[0], tmp_path, format)
    expected = ns.trace(llama[1], BATCHES, format).details["output"]["kl"]
    assert kl(llama[1], load(tmp_path), BATCHES) == pytest.approx(expected, rel=0.1 if "fp4" in format else 1e-3)
    assert {name for name, own in done.formats.items() if own == format} == {n for n in done.formats if "_proj" in n}
    stored = load_file(tmp_path / "model.safetensors")
    assert done.bytes_after == sum(tensor.nbytes for name, tensor in stored.items() if not name.endswith("_shape"))
    assert "Left unquantised" in done.notes[0]
    assert ns.scan(tmp_path, "bf16").coverage.complete


def test_a_mix_by_stored_names_is_written_as_it_was_asked(llama, tmp_path):
    mix = {"*.q_proj.weight": "int8:channel", "*.mlp.*": "int4:group32", "lm_head.weight": "fp16"}
    done = ns.convert(llama[0], tmp_path, mix)
    assert kl(by_hand(llama[1], done.formats), load(tmp_path), BATCHES) < 1e-9
    assert done.formats["lm_head.weight"] == "fp16"
    assert "vLLM needs one format" in " ".join(done.notes)


@pytest.mark.parametrize("format", ["fp8_e4m3:channel", "int8:channel"])
def test_a_folder_that_from_pretrained_would_load_wrongly_is_not_written(gpt2, tmp_path, format):
    with pytest.raises(ns.NumstabError, match=f"cannot be written in {format}.*Conv1D"):
        ns.convert(gpt2[0], tmp_path / "out", format)
    assert list(tmp_path.iterdir()) == [gpt2[0]]


def with_scales_beside(gpt2, folder, **settings):
    """The fp8 folder of an earlier release: its tensors, and the config with these settings."""
    folder.mkdir()
    done = ns.convert(gpt2[0], folder / "model.safetensors", "fp8_e4m3:channel")
    assert "transformer.h.0.mlp.c_fc.weight_scale" in load_file(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((gpt2[0] / "config.json").read_text()) | settings))
    return done


def test_the_unloadable_folder_of_release_2_scans_and_converts_back(gpt2, tmp_path):
    weights = "these-weights-need-their-scales-which-from_pretrained-would-ignore.safetensors"
    settings = {"quantization_config": {"quant_method": "numstab"}, "transformers_weights": weights}
    done = with_scales_beside(gpt2, tmp_path / "out", **settings)
    assert ns.scan(tmp_path / "out", "bf16").coverage.complete
    ns.convert(tmp_path / "out", tmp_path / "back", "fp32")
    assert kl(by_hand(gpt2[1], done.formats), load(tmp_path / "back"), BATCHES) < 1e-9


def test_fp8_with_its_scales_beside_it_traces_with_them_applied(gpt2, tmp_path):
    done = with_scales_beside(gpt2, tmp_path / "out")
    found, expected = (
        ns.trace(model, BATCHES, "bf16").details["output"]
        for model in (tmp_path / "out", by_hand(gpt2[1], done.formats))
    )
    assert found["perplexity"]["reference"] == pytest.approx(expected["perplexity"]["reference"], rel=1e-5)
    assert ns.scan(tmp_path / "out", "bf16").coverage.complete


def test_a_bare_file_keeps_its_layout_and_a_model_of_unknown_type_cannot_be_loaded_wrongly(llama, tmp_path):
    ns.convert(llama[0], tmp_path / "bare.safetensors", "fp8_e4m3:channel")
    assert load_file(tmp_path / "bare.safetensors")["lm_head.weight"].dtype == torch.float8_e4m3fn
    shutil.copytree(llama[0], tmp_path / "odd")
    (tmp_path / "odd/config.json").write_text('{"model_type": "home-made"}')
    with pytest.raises(ns.NumstabError, match=r"cannot be written in fp8_e4m3:channel.*home-made"):
        ns.convert(tmp_path / "odd", tmp_path / "out", "fp8_e4m3:channel")
    assert not (tmp_path / "out").exists()


def test_experts_that_would_stay_wide_are_refused_with_the_formats_that_they_take(tmp_path):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 4, "intermediate_size": 64}
    tiny.saved(tmp_path / "model", transformers.MixtralForCausalLM, **tiny.FOR_TEXT | sizes)
    with pytest.raises(ns.NumstabError, match="without :asym"):
        ns.convert(tmp_path / "model", tmp_path / "out", "int4:group32:asym")
    assert "Left out" not in " ".join(ns.convert(tmp_path / "model", tmp_path / "some", {"*attn*": "W4A16"}).notes)


@pytest.mark.parametrize(
    ("format", "vision_layers", "is_tower_quantised"),
    [("int4:group64", 1, False), ("int8:channel", 1, False), ("fp8_e4m3:channel", 1, True), ("int4:group64", 4, True)],
)
def test_a_model_whose_tower_reads_its_weights_as_it_is_built_loads(
    tmp_path, format, vision_layers, is_tower_quantised
):
    kind = transformers.Gemma3ForConditionalGeneration
    vision = families.SIGLIP | {"num_hidden_layers": vision_layers}
    settings = families.FAMILIES["gemma3"][1] | {"vision_config": vision, "image_token_index": 4}
    model = tiny.saved(tmp_path / "model", kind, **settings)
    done = ns.convert(tmp_path / "model", tmp_path / "out", format)

    parts = {"language_model", "vision_tower"} if is_tower_quantised else {"language_model"}
    assert {name.split(".")[0] for name, written in done.formats.items() if written == format} == parts
    rounded = {
        f"{name}.weight": format
        for name, layer in model.named_modules()
        if type(layer) is torch.nn.Linear and parts & set(name.split("."))
    }
    tokens = torch.cat([torch.full((1, 4), 4), BATCHES[0]["input_ids"]], 1)  # four of them stand for the picture
    batch = {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 16, 16, generator=torch.manual_seed(0))}
    assert kl(by_hand(model, rounded), kind.from_pretrained(tmp_path / "out"), [batch]) < 1e-9
