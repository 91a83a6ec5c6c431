"""What is written is read back by the safetensors library and by transformers."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import numstab_core as ns
from numstab_core.tensors.parallel import chunks
from tests.files.reading import assert_holds, sample
from tests.scaled_oracle import quantised


def small_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=90, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(("format", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_a_sharded_folder_loads_with_from_pretrained_and_agrees_with_the_forecast(tmp_path, format, dtype):
    (model := small_model()).save_pretrained(source := tmp_path / "in", max_shard_size="20KB")
    (source / "tokenizer.json").write_text("{}")
    done = ns.convert(source, out := tmp_path / "out", format)
    assert {path.name for path in out.iterdir()} == {path.name for path in source.iterdir()}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    torch.testing.assert_close(loaded.state_dict(), model.to(dtype).state_dict(), rtol=0, atol=0)
    forecast, found = ns.scan(source, format).table, ns.compare(source, out).table.set_index("name")
    assert ns.scan(out, format).table["bytes_before"].sum() == forecast["bytes_after"].sum() == done.bytes_after
    np.testing.assert_allclose(found["sqnr_db"][forecast["name"]], forecast["sqnr_db"], atol=1e-3)


def test_a_pickled_model_with_tied_weights_becomes_safetensors_without_its_optimizer(tmp_path):
    (model := small_model()).config.save_pretrained(source := tmp_path / "in")
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    torch.save({"state": {0: {"exp_avg": sample(3)}}}, source / "optimizer.pt")
    done = ns.convert(source, out := tmp_path / "out")
    assert {path.name for path in out.iterdir()} == {"config.json", "model.safetensors"}
    assert "optimizer.pt" in done.notes[-1]
    loaded = transformers.GPT2LMHeadModel.from_pretrained(out, dtype="auto")
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_names_integers_empty_tensors_and_metadata_are_kept(tmp_path):
    whole = {"ids": torch.arange(5), "flag": torch.tensor(True), "none": torch.zeros(0, 3)}
    save_file(whole | {"é w": sample(2, 3), "one": torch.tensor(0.1)}, tmp_path / "a.safetensors", {"by": "me"})
    ns.convert(tmp_path / "a.safetensors", out := tmp_path / "b.safetensors", "half")
    expected = whole | {"é w": sample(2, 3).half(), "one": torch.tensor(0.1).half()}
    torch.testing.assert_close(load_file(out), expected, rtol=0, atol=0)
    assert safe_open(out, "pt").metadata()["by"] == "me"


def test_float64_is_rounded_once(tmp_path):
    ns.convert({"x": np.array([1 + 2**-8 + 2**-30])}, out := tmp_path / "x.safetensors")
    assert load_file(out)["x"].item() == 1.0078125


@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "fp8_e4m3:channel", "fp8_e5m2:block32", "fp8_e4m3:block128"])
@pytest.mark.parametrize("chunk_bytes", [800, 1 << 24])
def test_scaled_fp8_is_stored_with_its_scales_and_reads_back(tmp_path, monkeypatch, format, chunk_bytes):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    weights = {"fc.weight": (sample(7, 300) * sample(7, 1)).numpy(), "fc.bias": sample(7).numpy()}
    done, expected = (
        ns.convert(weights, out := tmp_path / "x.safetensors", format),
        quantised(weights["fc.weight"], format),
    )
    stored = load_file(out)
    scales = stored["fc.weight_scale"]
    scales = scales.repeat_interleave(int(format[14:]), 1)[:, :300] if "block" in format else scales
    np.testing.assert_array_equal(stored["fc.weight"].float() * scales, expected)
    assert done.formats == {"fc.weight": format, "fc.bias": "fp32"}
    assert done.bytes_after == sum(tensor.nbytes for tensor in stored.values())
    assert_holds(out, weights | {"fc.weight": expected})


def test_a_mix_takes_a_name_before_a_pattern_and_leaves_the_rest(tmp_path):
    weights = {name: sample(4, 4) + i for i, name in enumerate(("a.weight", "b.weight", "c.weight", "d"))}
    ns.convert(weights, out := tmp_path / "x.safetensors", {"*.weight": "bf16", "b.weight": "fp16", "c.weight": "keep"})
    types = {name: tensor.dtype for name, tensor in load_file(out).items()}
    assert types == dict(zip(weights, (torch.bfloat16, torch.float16, torch.float32, torch.float32), strict=True))


def test_an_overflow_is_refused_kept_or_saturated(tmp_path):
    weights = {"big": np.float32([7e4, -np.inf, 1]), "fine": np.float32([65519])}
    with pytest.raises(ns.NumstabError, match=r"1 tensor would overflow: big\."):
        ns.convert(weights, tmp_path / "x", "fp16")
    assert list(tmp_path.iterdir()) == []
    for overflow, big in (("keep", weights["big"]), ("saturate", np.float16([65504, -np.inf, 1]))):
        assert ns.convert(weights, tmp_path / overflow, "fp16", overflow=overflow).overflowed == ("big",)
        assert_holds(tmp_path / overflow, {"big": big, "fine": np.float16([65504])})


def test_an_infinity_counts_as_an_overflow_where_the_format_has_none(tmp_path):
    with pytest.raises(ns.NumstabError, match="would overflow"):
        ns.convert({"w": np.float32([[0, -np.inf]])}, tmp_path / "x", "fp8_e4m3")


def test_nothing_is_overwritten_and_a_cancelled_conversion_leaves_nothing(tmp_path):
    save_file({"w": sample(3)}, source := tmp_path / "a.safetensors")
    before = source.read_bytes()
    for destination in (source, tmp_path, tmp_path / "." / "a.safetensors"):
        with pytest.raises(ns.NumstabError, match="never writes over"):
            ns.convert(source, destination)

    def cancel(share, _):
        if share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ns.convert(source, tmp_path / "out", progress=cancel)
    assert (list(tmp_path.iterdir()), source.read_bytes()) == ([source], before)


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("nvfp4", "can analyse nvfp4, but not write it"),
        ("int8:channel", "but not write it"),
        ("tf32", "but not write it"),
        ({"v": "fp16"}, "No tensor is called v"),
        ({"w": "fp8_e4m3:tensor"}, "the same name"),
        (16, "format must be"),
    ],
)
def test_what_cannot_be_written_is_said(tmp_path, format, cause):
    with pytest.raises(ns.NumstabError, match=cause):
        ns.convert({"w": sample(2, 2), "w_scale": sample(1)}, tmp_path / "x", format)
    assert list(tmp_path.iterdir()) == []


def test_a_quantised_folder_is_widened_and_its_config_forgets_the_quantisation(tmp_path):
    weight = sample(4, 4).to(torch.float8_e4m3fn)
    (source := tmp_path / "in").mkdir()
    save_file({"fc.weight": weight, "fc.weight_scale_inv": torch.tensor([[0.3]])}, source / "model.safetensors")
    (source / "config.json").write_text('{"quantization_config": {}, "torch_dtype": "float32"}')
    ns.convert(source, out := tmp_path / "out")
    assert json.loads((out / "config.json").read_text()) == {"torch_dtype": "bfloat16"}
    assert_holds(out, {"fc.weight": (weight.float() * 0.3).numpy().astype(ml_dtypes.bfloat16)})
