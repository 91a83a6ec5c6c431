"""Quantised checkpoints read as the values they stand for, and compare with their originals."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import numstab_core as ns
from tests.files.reading import assert_any_range_reads, assert_holds, read, sample
from tests.files.writers import gguf_file

WEIGHT = 0.02 * sample(200, 288)


def assert_only_a_fault_diverges(original, path):
    run = ns.compare(original, path)
    assert run.verdict != "unsafe"
    assert (run.details["first_divergence"], run.details["unmatched"]) == (None, [])
    faulty = ns.compare({name: 2 * x for name, x in original.items()}, path)
    assert faulty.details["first_divergence"] == next(iter(original))


@pytest.mark.parametrize(
    ("suffix", "block"), [("_scale_inv", (128, 128)), ("_scale", (1, 288)), ("_scale", (200, 288)), ("_scale", (1, 32))]
)
def test_fp8_is_multiplied_by_its_scales(tmp_path, suffix, block):
    scales = torch.nn.functional.max_pool2d(WEIGHT.abs()[None], block, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(block))[:200, :288]
    narrow = (WEIGHT / spread).to(torch.float8_e4m3fn)
    save_file({"fc.weight": narrow, f"fc.weight{suffix}": scales}, path := tmp_path / "m.safetensors")
    assert_holds(path, {"fc.weight": narrow.float() * spread})
    assert_any_range_reads(path, "fc.weight", (narrow.float() * spread).numpy())
    assert ns.scan(path).table["bytes_before"][0] == narrow.nbytes + scales.nbytes
    assert_only_a_fault_diverges({"fc.weight": WEIGHT}, path)


def test_scales_that_fit_no_blocks_are_left_unread_with_their_weight():
    source = {"w": WEIGHT.to(torch.float8_e4m3fn), "w_scale": torch.ones(7, 7), "bias": sample(8)}
    tensors, skipped = read(source)
    assert (list(tensors), list(skipped)) == (["bias"], ["w", "w_scale"])
    assert ns.scan(source).verdict != "safe"


@pytest.mark.parametrize("name", ["fc.scale", "fc.qscale_weight", "fc.scale_weight", "fc.weight_scale"])
def test_an_fp8_scale_is_found_under_each_of_its_names(name):
    narrow = (WEIGHT * 4096).to(torch.float8_e4m3fn)
    assert_holds({"fc.weight": narrow, name: torch.tensor(1 / 4096)}, {"fc.weight": narrow.float() / 4096})


def test_packed_mxfp4_has_the_low_nibble_first(tmp_path):
    values = WEIGHT.numpy().reshape(200, 9, 32)
    powers = np.floor(np.log2(np.abs(values).max(-1, keepdims=True))) - 2
    elements = (values / 2**powers).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    codes = torch.tensor(elements.view(np.uint8))
    packed = {
        "w.blocks": codes[..., ::2] | codes[..., 1::2] << 4,
        "w.scales": torch.tensor(powers[..., 0] + 127).byte(),
    }
    save_file(packed, path := tmp_path / "m.safetensors")
    assert_holds(path, {"w": (expected := (elements.astype("f4") * 2**powers).reshape(200, 288))})
    assert_any_range_reads(path, "w", expected)
    assert_only_a_fault_diverges({"w": WEIGHT}, path)


def test_packed_experts_read_as_transformers_unpacks_them():
    random = torch.Generator().manual_seed(0)
    blocks, scales = (
        torch.randint(256, (2, 6, 3, 16), generator=random),
        torch.randint(120, 130, (2, 6, 3), generator=random),
    )
    packed = {"mlp.experts.down_proj_blocks": blocks.byte(), "mlp.experts.down_proj_scales": scales.byte()}
    assert_holds(packed, {"mlp.experts.down_proj": convert_moe_packed_tensors(*packed.values())})


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q5_1", "Q4_0", "MXFP4"])
def test_gguf_is_dequantised_and_its_shape_is_not_reversed(tmp_path, kind):
    packed = gguf.quantize(WEIGHT.numpy(), type := gguf.GGMLQuantizationType[kind])
    gguf_file(path := tmp_path / "m.gguf", {"w": packed}, type)
    assert_holds(path, {"w": (expected := gguf.dequantize(packed, type))})
    assert_any_range_reads(path, "w", expected.astype(ml_dtypes.bfloat16 if kind == "BF16" else "f4"))
    assert ns.scan(path).table["bytes_before"][0] == packed.nbytes
    assert_only_a_fault_diverges({"w": WEIGHT}, path)


def test_an_mx_scale_stored_as_uint8_is_a_power_of_two(tmp_path):
    narrow, scales = (WEIGHT * 1000).to(torch.float8_e4m3fn), torch.full((200, 9), 127 - 12, dtype=torch.uint8)
    save_file({"fc.weight": narrow, "fc.weight_scale": scales}, path := tmp_path / "m.safetensors")
    assert_holds(path, {"fc.weight": narrow.float() / 2**12})
