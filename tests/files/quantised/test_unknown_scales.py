"""Narrow codes are never taken for a weight while something beside them may be their scale."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import numstab_core as ns
from tests.files.reading import read, sample

WEIGHT = 0.02 * sample(32, 64)
SCALE = WEIGHT.abs().max() / 448
CODES = (WEIGHT / SCALE).to(torch.float8_e4m3fn)
OTHERS = {"norm.weight": torch.ones(32), "fc.bias": sample(32)}


def folder_of(path, tensors, **config):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def assert_is_unread(source, name):
    for run in (ns.scan(source), ns.compare(source, source)):
        assert (run.verdict, run.findings[0].kind) == ("risky", "unread")
        assert name in [entry.name for entry in run.skipped if entry.unread]


@pytest.mark.parametrize("codes", [CODES, (WEIGHT / SCALE * 127 / 448).to(torch.int8)])
@pytest.mark.parametrize(
    ("weight", "scale"),
    [
        ("fc.weight", "fc.weight_sf"),
        ("fc.weight", "fc.weight.s"),
        ("fc.weight", "fc.alpha"),
        ("fc.weight", "fc.wscale"),
        ("fc.kernel", "fc.dequant"),
        ("fc.q", "fc.s"),
        ("experts.gate_up_proj", "experts.gate_up_proj_sf"),
        ("fc.weight", "scales.fc.weight"),
    ],
)
def test_codes_beside_a_scale_of_any_name_are_unread(codes, weight, scale):
    assert_is_unread(OTHERS | {weight: codes, scale: SCALE}, weight)


def test_a_second_factor_beside_a_known_scale_is_not_ignored():
    assert_is_unread(OTHERS | {"fc.weight": CODES, "fc.weight_scale": SCALE, "fc.smooth": sample(64)}, "fc.weight")


@pytest.mark.parametrize("settings", [{"quant_method": "new"}, {"bits": 8}])
def test_fp8_under_an_unknown_config_is_unread_and_is_not_converted_in_silence(tmp_path, settings):
    folder = folder_of(tmp_path / "m", OTHERS | {"fc.weight": CODES}, quantization_config=settings)
    assert_is_unread(folder, "fc.weight")
    with pytest.raises(ns.NumstabError, match="pass for the weight"):
        ns.convert(folder, tmp_path / "one.safetensors")
    assert any("not converted: fc.weight" in note for note in ns.convert(folder, tmp_path / "out").notes)
    assert_is_unread(tmp_path / "out", "fc.weight")


def test_an_unknown_method_may_mean_something_else_by_a_known_name(tmp_path):
    tensors = OTHERS | {"fc.weight": CODES, "fc.weight_scale": 1 / SCALE}
    assert_is_unread(folder_of(tmp_path / "m", tensors, quantization_config={"quant_method": "new"}), "fc.weight")


def test_one_file_keeps_codes_with_their_unknown_scale_and_says_so(tmp_path):
    done = ns.convert(OTHERS | {"fc.weight": CODES, "fc.alpha": SCALE}, tmp_path / "one.safetensors")
    assert any("not converted: fc.alpha, fc.weight" in note for note in done.notes)
    assert_is_unread(tmp_path / "one.safetensors", "fc.weight")


def test_plainly_cast_fp8_is_read_beside_ordinary_parameters():
    plain = WEIGHT.to(torch.float8_e4m3fn)
    source = OTHERS | {"fc.weight": CODES, "mixer.A_log": plain, "mixer.D": sample(32), "fc.input_scale": SCALE}
    assert {"fc.weight", "mixer.A_log", "mixer.D"} <= read(source)[0].keys()
    assert ns.scan(source).verdict == "safe"


def test_a_model_with_an_unknown_scale_is_not_run(tmp_path):
    config = transformers.GPT2Config(vocab_size=90, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    name = "transformer.h.0.mlp.c_fc.weight"
    tensors |= {name: (tensors[name] * 2).to(torch.float8_e4m3fn), f"{name}_sf": torch.tensor(0.5)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    inputs = {"input_ids": torch.arange(8)[None]}
    with pytest.raises(ns.NumstabError, match="cannot be read"):
        ns.trace(tmp_path, inputs)
    with pytest.raises(ns.NumstabError, match="cannot be read"):
        ns.diff(model, tmp_path, inputs)
