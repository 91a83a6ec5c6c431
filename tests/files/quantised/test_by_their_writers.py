"""Each layout reads as its own ecosystem dequantises it."""

import json

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

import numstab_core as ns
from tests.files.reading import assert_any_range_reads, read, sample

WEIGHT = 0.02 * sample(64, 256)


def save(folder, tensors, config):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    return folder


def assert_reads_as(source, expected, rtol=1e-6):
    tensors, _ = read(source)
    assert list(tensors) == ["fc.weight"]
    np.testing.assert_allclose(tensors["fc.weight"], expected.double(), rtol=rtol)
    assert_any_range_reads(source, "fc.weight", tensors["fc.weight"].astype("f4"))


def calibrated(scheme):
    """A tiny Llama with round-to-nearest scales from compressed-tensors' own functions."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        args, weight, outer = layer.quantization_scheme.weights, layer.weight.detach(), None
        rows, columns = [*[1] * 2, *layer.weight_scale.shape][-2:]
        blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = outer = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, outer)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
        layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
    return model


@pytest.fixture
def compressed(tmp_path):
    def write(scheme):
        model = calibrated(scheme)
        original = {name: x.clone() for name, x in model.named_parameters() if name.endswith(".weight")}
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(tmp_path / scheme)
        compressor.update_config(tmp_path / scheme)
        compressor.decompress_model(model)
        return tmp_path / scheme, original, {name: model.get_parameter(name).detach() for name in original}

    return write


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"])
def test_compressed_tensors(compressed, scheme):
    folder, original, expected = compressed(scheme)
    tensors, _ = read(folder)
    assert set(tensors) == set(expected)
    for name, values in expected.items():  # it decodes fp4 to bf16
        np.testing.assert_allclose(tensors[name], values.double(), rtol=2**-7 if "FP4" in scheme else 1e-6)
    run = ns.compare(original, folder)
    assert (run.details["first_divergence"], run.details["unmatched"]) == (None, [])
    assert ns.compare({name: torch.randn_like(x) / 50 for name, x in original.items()}, folder).verdict == "unsafe"


def test_our_int4_is_that_of_compressed_tensors(compressed):
    _, original, theirs = compressed("W4A16")
    name = "model.layers.0.mlp.down_proj.weight"
    weight = original[name].detach().double()
    sqnr = 10 * torch.log10(weight.square().sum() / (weight - theirs[name].detach()).square().sum())
    assert ns.scan({name: original[name]}, ["int4:group128"]).table["sqnr_db"][0] == pytest.approx(
        sqnr.item(), abs=1e-3
    )


def test_a_decoded_conversion_loads_and_says_that_its_settings_are_gone(compressed, tmp_path):
    folder, _, expected = compressed("W4A16")
    result = ns.convert(folder, tmp_path / "out", "bf16")
    assert "quantization_config" in " ".join(result.notes)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(loaded, {name: x.bfloat16() for name, x in expected.items()})


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", False)])
def test_bitsandbytes_4_bits(tmp_path, kind, nested, storage):
    packed, state = bnb.quantize_4bit(WEIGHT, quant_type=kind, compress_statistics=nested, quant_storage=storage)
    parts = {f"fc.weight.{key}": x for key, x in state.as_dict(packed=True).items()}
    save(tmp_path, {"fc.weight": packed, **parts}, {"quant_method": "bitsandbytes"})
    assert_reads_as(tmp_path, bnb.dequantize_4bit(packed, state), rtol=1e-5)


def test_bitsandbytes_8_bits(tmp_path):
    codes, peaks, _ = bnb.int8_vectorwise_quant(WEIGHT.half())
    parts = {"fc.weight": codes, "fc.SCB": peaks, "fc.weight_format": torch.tensor(0, dtype=torch.uint8)}
    assert_reads_as(save(tmp_path, parts, {"quant_method": "bitsandbytes"}), bnb.int8_vectorwise_dequant(codes, peaks))


def test_modelopt_nvfp4(tmp_path):
    packed, inner, outer = NVFP4QTensor.quantize(WEIGHT.clone(), 16)
    parts = {"fc.weight": packed._quantized_data, "fc.weight_scale": inner, "fc.weight_scale_2": outer}
    save(tmp_path, parts | {"fc.input_scale": torch.tensor(1e-9)}, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert_reads_as(tmp_path, packed.dequantize(scale=inner, double_scale=outer, block_sizes={-1: 16}))


def test_modelopt_mxfp4(tmp_path):
    packed, powers = MXFP4QTensor.quantize(WEIGHT.clone(), 32)
    parts = {"fc.weight": packed._quantized_data, "fc.weight_scale": powers.reshape(64, -1)}
    save(tmp_path, parts, {"quant_method": "modelopt", "quant_algo": "MXFP4"})
    assert_reads_as(tmp_path, packed.dequantize(scale=powers, block_sizes={-1: 32}))


@pytest.mark.parametrize(("kind", "algorithm"), [(FP8QTensor, "FP8"), (INT8QTensor, "W8A16")])
def test_modelopt_8_bits(tmp_path, kind, algorithm):
    codes, scales = kind.quantize(WEIGHT.clone(), axis=0)
    parts = {"fc.weight": codes._quantized_data, "fc.weight_scale": scales.squeeze()}
    save(tmp_path, parts, {"quant_method": "modelopt", "quant_algo": algorithm})
    assert_reads_as(tmp_path, codes.dequantize(scale=scales))


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, generator=torch.Generator().manual_seed(sum(shape))).int()


def test_awq_as_compressed_tensors_unpacks_it(tmp_path):
    words, zeros, scales = random_words(256, 8), random_words(2, 8), sample(2, 64).abs().half()
    codes, offsets = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(words, zeros, 4), 4)
    expected = ((codes & 15) - (offsets & 15).repeat_interleave(128, 0)) * scales.float().repeat_interleave(128, 0)
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    assert_reads_as(save(tmp_path, {"fc.qweight": words, "fc.qzeros": zeros, "fc.scales": scales}, config), expected.T)


def gptq_words(fields, bits):
    """Each row as one long little-endian number, cut into int32."""
    rows = [
        sum(int(x) << bits * i for i, x in enumerate(row)).to_bytes(len(row) * bits // 8, "little") for row in fields
    ]
    return torch.tensor(np.array([np.frombuffer(row, "<i4") for row in rows]))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("packing", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_with_its_columns_out_of_order(tmp_path, bits, packing, less):
    random = np.random.default_rng(bits)
    codes, zeros = random.integers(0, 2**bits, (64, 256)), random.integers(1, 2**bits, (4, 64))
    groups, scales = random.permutation(256) // 64, sample(4, 64).abs().half()
    parts = {"qweight": gptq_words(codes, bits).T, "qzeros": gptq_words(zeros - less, bits), "scales": scales}
    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": True, "checkpoint_format": packing}
    save(tmp_path, {f"fc.{key}": x for key, x in (parts | {"g_idx": torch.tensor(groups).int()}).items()}, config)
    assert_reads_as(tmp_path, torch.tensor(codes - zeros[groups].T) * scales.float()[groups].T)


def test_an_unknown_layout_is_unread_whole_and_a_conversion_keeps_it_and_its_config(tmp_path):
    parts = {"fc.qweight": random_words(32, 64), "fc.scales": sample(2, 64), "norm.weight": sample(64)}
    (folder := tmp_path / "model").mkdir()
    save(folder, parts, {"quant_method": "new"})
    tensors, skipped = read(folder)
    assert (list(tensors), sorted(skipped)) == (["norm.weight"], ["fc.qweight", "fc.scales"])
    assert ns.scan(folder, ["bf16"]).verdict != "safe"
    assert ns.compare(folder, folder).verdict != "safe"

    ns.convert(folder, tmp_path / "out", "bf16")
    written = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close(written, parts | {"norm.weight": parts["norm.weight"].bfloat16()}, rtol=0, atol=0)
    assert (tmp_path / "out/config.json").read_text() == (folder / "config.json").read_text()
