"""Many small tensors are measured together, and each must come out as it does alone."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import numstab_core as ns
from numstab_core.tensors.parallel import chunks
from numstab_core.tensors.scanning import stacks

FORMATS = "fp32,fp16,bf16,fp8_e4m3,int8:channel,int4:group16,int4:group16:asym,fp8_e4m3:tensor,mxfp4,nvfp4"


def experts(shape, dtype):
    random = np.random.default_rng(0)
    values = [random.standard_t(3, shape) * 10.0 ** (index - 12) for index in range(18)]
    values += [np.zeros(shape), np.ones(shape), np.full(shape, 1e-42), np.full(shape, 3e38)]
    values += [np.where(random.random(shape) < 0.5, odd, 0.0) for odd in (np.nan, -np.inf, 2.0)]
    with np.errstate(over="ignore"):
        return {f"experts.{index}.weight": np.asarray(each).astype(dtype) for index, each in enumerate(values)}


def assert_as_alone(source, monkeypatch):
    together = ns.scan(source, FORMATS)
    monkeypatch.setattr(stacks, "_FEWEST", 10**9)
    alone = ns.scan(source, FORMATS)
    logarithms = ["sqnr_db", "bits", "bits_lost", "excess_bits", "headroom_bits"]
    for columns, atol in ((logarithms, 1e-9), (together.table.columns.drop(logarithms), 0)):
        pd.testing.assert_frame_equal(together.table[columns], alone.table[columns], rtol=1e-9, atol=atol)
    assert (together.findings, together.verdicts) == (alone.findings, alone.verdicts)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(17, 40), (3, 16, 300), (5,)])
def test_a_stack_from_a_file(shape, dtype, tmp_path, monkeypatch):
    save_file(experts(shape, dtype) | {"other": np.ones(3, dtype)}, tmp_path / "x.safetensors")
    assert_as_alone(tmp_path / "x.safetensors", monkeypatch)


def test_a_stack_of_views_with_offsets_and_strides(tmp_path, monkeypatch):
    whole = torch.randn(40, 20, 20, generator=torch.manual_seed(0))
    torch.save({f"{i}.weight": part.T if i % 3 else part for i, part in enumerate(whole)}, tmp_path / "x.pt")
    table = ns.scan(tmp_path / "x.pt", "fp16").table
    assert table["outlier_channel"].str.len().all()
    np.testing.assert_array_equal(table["max"], whole.amax((1, 2)))
    assert_as_alone(tmp_path / "x.pt", monkeypatch)


def test_chunks_that_cut_through_a_stack_change_nothing(monkeypatch):
    whole = ns.scan(tensors := experts((17, 40), np.float32), "fp16,int8:channel").table
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 3000)
    pd.testing.assert_frame_equal(ns.scan(tensors, "fp16,int8:channel").table, whole, check_exact=True)


def test_the_ordinary_members_are_measured_in_the_stack(monkeypatch):
    monkeypatch.setattr("numstab_core.tensors.scanning.tensor_rows.summarise_chunk", lambda *_: pytest.fail("alone"))
    values = np.random.default_rng(0).standard_normal((20, 32, 32), np.float32)
    table = ns.scan({f"{index}.weight": each for index, each in enumerate(values)}, "fp16").table
    exact, rounded = values.astype(np.float64), values.astype(np.float16)
    expected = 10 * np.log10(np.square(exact).sum((1, 2)) / np.square(exact - rounded).sum((1, 2)))
    np.testing.assert_allclose(table["sqnr_db"], expected, atol=1e-4)
