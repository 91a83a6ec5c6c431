import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import numstab_core as ns
from numstab_core.tensors.parallel import chunks
from tests import oracle


def healthy(*shape, scale=0.05):
    return (np.random.default_rng(0).normal(size=shape) * scale).astype(np.float32)


def with_value(value, index=(3, 5)):
    values = healthy(64, 64)
    values[index] = value
    return values


def kinds(run):
    return [(finding.kind, finding.severity, finding.format) for finding in run.findings]


def test_healthy_weights_are_safe_and_the_evidence_says_what_was_not_checked():
    run = ns.scan({"fc.weight": healthy(256, 256)})
    assert (run.verdict, run.verdicts, run.findings) == ("safe", {"fp16": "safe", "bf16": "safe"}, ())
    assert "say nothing of activations" in run.evidence
    assert run.table["sqnr_db"].tolist() == pytest.approx([73.7, 55.6], abs=0.2)


def test_bits_follow_from_sqnr():
    row = ns.scan({"w": healthy(4096, scale=1e-6)}, "fp16").table.iloc[0]
    assert row["bits"] == pytest.approx(row["sqnr_db"] / 6.02)
    assert row["bits_lost"] == pytest.approx(24 - row["sqnr_db"] / 6.02)
    assert row["excess_bits"] == pytest.approx((73.66 - row["sqnr_db"]) / 6.02)
    assert row["headroom_bits"] == pytest.approx(np.log2(65504 / max(-row["min"], row["max"])))


def test_an_exact_cast_loses_nothing():
    row = ns.scan({"w": healthy(99).astype(ml_dtypes.bfloat16)}, "fp32").table.iloc[0]
    assert row[["sqnr_db", "bits", "bits_lost", "excess_bits"]].tolist() == [np.inf, 8, 0, 0]
    assert (row["bytes_before"], row["bytes_after"]) == (198, 396)


@pytest.mark.parametrize("format", ["fp16", "int8:channel", "int8:tensor", "int8:block32x32", "nvfp4"])
def test_a_ruined_slice_among_many_small_tensors_is_found_as_in_a_lone_one(format):
    tensors = {f"{index}.weight": with_value(0.0, (slice(20), slice(20))) for index in range(20)}
    tensors["3.weight"][:, 40] *= 1e-9
    tensors["5.weight"][40] *= 1e-9
    tensors["7.weight"][20, 20] = 1e-10

    def ruined(scanned):
        return {finding.message for finding in ns.scan(scanned, format).findings if finding.kind == "slice"}

    assert ruined(tensors) == set().union(*(ruined({name: values}) for name, values in tensors.items()))
    assert format == "nvfp4" or any("3.weight" in message and "column 40" in message for message in ruined(tensors))


@pytest.mark.parametrize(
    ("values", "verdicts", "first", "number"),
    [
        (with_value(np.nan), ["unsafe", "unsafe"], ("nan", "unsafe", None), "1 NaN"),
        (np.full(4, np.nan), ["unsafe", "unsafe"], ("nan", "unsafe", None), "4 NaN"),
        (with_value(-np.inf), ["unsafe", "unsafe"], ("inf", "unsafe", None), "1 infinite"),
        (with_value(7e4), ["unsafe", "safe"], ("overflow", "unsafe", "fp16"), "70000"),
        (with_value(4e4), ["risky", "safe"], ("headroom", "risky", "fp16"), "61%"),
        (healthy(64, 64, scale=1e-7), ["risky", "safe"], ("underflow", "risky", "fp16"), "become zero"),
        (with_value(1e-10, slice(32)), ["risky", "safe"], ("slice", "risky", "fp16"), "row 0"),
        (
            with_value(1e-10, np.indices((64, 64)).sum(0) % 2 == 0),
            ["safe", "safe"],
            ("underflow", "info", "fp16"),
            "50%",
        ),
        (with_value(32.0, (..., 9)), ["safe", "safe"], ("outlier_channel", "info", None), "column 9"),
        (with_value(32.0, 11), ["safe", "safe"], ("outlier_channel", "info", None), "row 11"),
        (np.zeros(7), ["safe", "safe"], ("all_zero", "info", None), "7 values"),
    ],
)
def test_each_flaw_gives_its_verdict_and_finding(values, verdicts, first, number):
    run = ns.scan({"block.fc.weight": values})
    assert list(run.verdicts.values()) == verdicts
    assert kinds(run)[0] == first
    assert number in run.findings[0].message
    assert run.findings[0].module == "block.fc"
    assert run.findings[0].advice


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_the_outlier_ratio_is_peak_over_median_peak_across_chunks(dtype, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 808)
    values = healthy(50, 70)
    values[:, 33] *= 100
    values[0, 0], values[1, 1] = np.nan, np.inf
    values = values.astype(dtype)
    peaks = np.nan_to_num(np.abs(values.astype(float)), posinf=0).max(axis=0)
    row = ns.scan({"w": values}).table.iloc[0]
    assert (row["outlier_channel"], row["outlier_ratio"]) == ("column 33", peaks.max() / np.median(peaks))


def test_a_mask_is_no_fault_unless_the_format_has_no_infinity():
    mask = np.triu(np.full((8, 8), -np.inf, np.float32), 1)
    assert ns.scan({"attn.bias": mask}, "fp16,e4m3").verdicts == {"fp16": "safe", "fp8_e4m3": "risky"}
    assert ns.scan({"attn_mask": -mask}).verdict == "unsafe"
    assert ns.scan({"w.grad": mask}).verdict == "unsafe"


def test_a_mask_filled_with_the_float32_minimum_overflows_even_bf16():
    run = ns.scan({"mask": np.float32([0, np.finfo(np.float32).min])}, "bf16")
    assert run.verdict == "unsafe"
    assert "finfo" in run.findings[0].advice


def test_one_massive_value_that_rounds_badly_is_not_called_an_underflow():
    values = np.random.default_rng(0).normal(size=1000).astype("f4")
    values[:2] = 4096 + 1.99, 1e-9  # just short of a tie, and one that does become zero
    run = ns.scan({"activation": values}, ["fp16"])
    assert run.table["excess_bits"][0] == pytest.approx(7.44 / 6.02, abs=0.02)
    assert (run.table["underflow"][0], run.verdict) == (1, "safe")
    assert ns.scan({"activation": values * 2.0**-27}, ["fp16"]).verdict == "risky"


def test_a_scalar_that_rounds_correctly_is_not_called_risky():
    run = ns.scan({"logit_scale": np.float32(257)}, "bf16")
    assert run.table["excess_bits"][0] > 1
    assert run.verdict == "safe"


def test_thresholds_can_be_set_and_are_checked():
    source = {"small": healthy(999, scale=4e-6), "large": np.float32([1e4])}
    assert ns.scan(source, "fp16").table["verdict"].tolist() == ["safe", "risky"]
    changed = ns.scan(source, "fp16", max_excess_bits=12, min_headroom_bits=3)
    assert changed.table["verdict"].tolist() == ["risky", "safe"]
    for bad in ({"max_excess_bits": -1}, {"min_headroom_bits": np.nan}, {"workers": 0}, {"formats": []}):
        with pytest.raises(ns.NumstabError):
            ns.scan(source, **bad)


def test_findings_come_worst_first():
    run = ns.scan({"a": np.zeros(2), "b": np.float32([4e4]), "c": np.float32([7e4]), "d": np.float32([1e9])}, "fp16")
    assert [finding.name for finding in run.findings] == ["d", "c", "b", "a"]


def test_a_module_is_scanned_with_its_ties_counted_once():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    run = ns.scan(model, "fp16")
    assert run.table["name"].tolist() == ["0.weight"]
    assert [(s.name, "tied to 0.weight" in s.reason) for s in run.skipped] == [("1.weight", True)]


def test_tensors_in_memory_are_read_in_any_layout_and_odd_ones_skipped():
    base = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    source = {"view": base.bfloat16().T[::2], "meta": torch.empty(2, device="meta"), "sparse": base.to_sparse()}
    run = ns.scan(source | {"ids": torch.arange(3), "none": np.zeros((0, 3)), "text": "hello"})
    oracle.check_rows(run.table, source["view"].double().numpy())
    assert [s.name for s in run.skipped] == ["meta", "sparse", "ids", "none"]


def test_progress_rises_to_one_and_raising_from_it_cancels():
    shares = []
    ns.scan({"a": healthy(10), "b": healthy(30)}, progress=lambda share, _: shares.append(share))
    assert shares == [0.25, 1.0]
    with pytest.raises(ZeroDivisionError):
        ns.scan({"a": healthy(10)}, progress=lambda *_: 1 / 0)


def test_memory_does_not_grow_with_a_tensor_that_must_be_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 18)
    np.save(tmp_path / "x.npy", np.asfortranarray(np.ones((2, 1 << 22), ">f4")))
    ns.scan({"warm": np.ones((20, 20), "f4")})
    tracemalloc.start()
    count = ns.scan(tmp_path / "x.npy", workers=2).table["count"][0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1 << 23
    assert peak < 4 << 20  # of 32 MiB


def test_scanning_a_torch_checkpoint_loads_neither_torch_nor_streamlit(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "m.pt")
    script = (
        "import sys, numstab_core as ns, numstab_core.cli.main; ns.scan(sys.argv[1]);"
        "print(sorted({'torch', 'streamlit'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.pt"], text=True) == "[]\n"


def test_distilgpt2_from_its_hub_id(hub_model):
    weights = load_file(f"{hub_model('distilbert/distilgpt2')}/model.safetensors")
    run = ns.scan("distilbert/distilgpt2", "fp16,bf16,e4m3")
    assert set(run.table["name"]) == set(weights)
    assert run.verdicts == {"fp16": "safe", "bf16": "safe", "fp8_e4m3": "risky"}
    for name in ("transformer.wpe.weight", "transformer.h.5.mlp.c_proj.weight", "transformer.ln_f.bias"):
        oracle.check_rows(run.table[run.table["name"] == name], weights[name])


def test_a_convolution_is_told_that_its_blocks_are_short():
    run = ns.scan(
        {"conv.weight": healthy(64, 64, 3, 3), "fc.weight": healthy(64, 64)}, ["int4:group64", "int4:channel"]
    )
    assert [(f.name, f.format) for f in run.findings if f.kind == "short_blocks"] == [("conv.weight", "int4:group64")]
