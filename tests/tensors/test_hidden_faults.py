"""Faults that the figures of whole floating-point tensors do not show."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import numstab_core as ns
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.stored.stored_table import judge_tensors
from numstab_core.tensors.parallel import chunks

WEIGHT = np.random.default_rng(0).normal(size=(90, 70)).astype("f4")


@pytest.mark.parametrize(("part", "name"), [(np.s_[41], "row 41"), (np.s_[:, 69], "column 69")])
@pytest.mark.parametrize("chunk_bytes", [256, 1000, 1 << 24])
def test_a_flushed_slice_is_named_however_the_tensor_is_cut(monkeypatch, part, name, chunk_bytes):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    weight = WEIGHT.copy()
    weight[part] *= 1e-10
    run = ns.scan({"fc.weight": weight})
    assert run.verdicts == {"fp16": "risky", "bf16": "safe"}
    assert f"{name} has an SQNR of 0.0 dB" in run.findings[0].message
    assert judge_tensors(run, Thresholds(max_excess_bits=3)).table["verdict"].tolist() == ["risky", "safe"]
    assert name in ns.compare({"fc.weight": weight}, {"fc.weight": weight.astype("f2")}).findings[0].message


def test_a_decayed_filter_and_gains_near_one_are_no_faults():
    filters = WEIGHT[:, :63].reshape(90, 7, 3, 3).copy()
    filters[5] *= 1e-10
    assert ns.scan({"conv.weight": filters, "norm.weight": 1 + WEIGHT[0] * 1e-4}).verdict == "safe"


def test_integers_that_differ_are_found_and_counters_are_not():
    reference = {"fc.weight": WEIGHT, "labels": np.arange(9), "step": np.array(1)}
    assert (
        ns.compare(reference, reference | {"labels": np.arange(9, dtype="i4"), "step": np.array(2)}).verdict == "safe"
    )
    run = ns.compare(reference, reference | {"labels": np.arange(9).clip(0, 6)})
    assert (run.verdict, "in 2 places" in run.findings[0].message) == ("risky", True)


def test_weights_cannot_clear_a_candidate_that_rounds_its_activations(tmp_path):
    weights = {"fc.weight": WEIGHT}
    assert ns.compare(weights, weights | {"fc.input_scale": np.float32([0.1])}).verdict == "risky"
    save_file(weights, tmp_path / "model.safetensors")
    settings = {"quant_method": "compressed-tensors", "config_groups": {"a": {"input_activations": {"num_bits": 8}}}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert (ns.compare(weights, tmp_path).verdict, ns.compare(tmp_path, tmp_path).verdict) == ("risky", "safe")


@pytest.mark.parametrize("format", ["int8:channel", "int8:tensor", "int4:group64"])
@pytest.mark.parametrize("side", [64, 256, 1024])
def test_a_larger_outlier_never_improves_a_verdict(format, side):
    values = np.random.default_rng(0).normal(0, 0.02, (side, side)).astype("f4")
    ranks = []
    for outlier in (0.02, 1, 3, 10, 30, 300, 9e4):
        values[3, 4] = outlier
        ranks.append(["safe", "risky", "unsafe"].index(ns.scan({"fc.weight": values}, format).verdict))
    assert ranks == sorted(ranks)
    assert ranks[-1] > 0  # the outlier's whole row or group has become zero


@pytest.mark.parametrize("floats", [[1e9] * 100, [(1.0, 1e9)] * 50, np.full((5, 20), 1e9).tolist()])
def test_python_floats_beside_arrays_are_measured(floats):
    run = ns.scan({"fc.weight": WEIGHT, "table": floats})
    assert run.verdicts["fp16"] == "unsafe"
    assert run.coverage.measured == WEIGHT.size + 100
