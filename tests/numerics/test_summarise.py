"""The compiled passes, through the scan, against the oracle."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.numerics.summarise import summarise
from numstab_core.tensors.parallel import chunks
from tests import oracle

NARROW = [dtype for name, dtype in oracle.DTYPES.items() if name != "fp32"]


def check(values):
    oracle.check_rows(ns.scan({"x": values}, oracle.FORMATS).table, values)


def normal(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_bit_pattern_of_a_narrow_source(dtype):
    patterns = oracle.all_patterns(dtype)
    check(patterns)
    check(np.resize(patterns, 200_001))  # large enough to be counted by pattern


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_pattern_in_float32_with_each_binade_judged_alone(dtype):
    """Apart, so that large values cannot hide a wrong error in small ones."""
    values = oracle.all_patterns(dtype).astype(np.float32)
    parts = {str(i): part for i, part in enumerate(values.reshape(256, -1))}
    table = ns.scan(parts, oracle.FORMATS).table
    for name, rows in table.groupby("name"):
        oracle.check_rows(rows, parts[name])


@pytest.mark.parametrize("scale", [1e-43, 1e-30, 1e-7, 0.02, 300, 3e4, 1e29, 5e37])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_any_magnitude(dtype, scale):
    check((normal(10_007) * scale).astype(dtype))


@pytest.mark.parametrize("scale", [1e-320, 1e-200, 1e200, 3e307])
def test_float64_whose_squares_do_not_fit_float64(scale):
    check(normal(70_001) * scale)


@pytest.mark.parametrize(("dtype", "mean", "spread"), [(np.float32, 1e6, 0.1), (np.float64, 1e9, 1e-1)])
def test_a_large_mean_with_a_small_spread(dtype, mean, spread):
    values = (mean + spread * normal(100_003)).astype(dtype)
    std = ns.scan({"x": values}).table["std"][0]
    assert std == pytest.approx((values.astype(np.float64) - mean).std(), rel=1e-7)


def test_a_tiny_error_beside_a_large_exact_value_is_not_lost():
    assert ns.scan({"x": np.array([1, 1e-30], np.float32)}, "fp16").table["sqnr_db"][0] == pytest.approx(600)


@pytest.mark.parametrize("format", oracle.FORMATS[1:])
def test_values_on_and_beside_each_edge(format):
    spec = parse_formats(format)[0]
    step = 2.0 ** (np.floor(np.log2(spec.largest)) + 1 - spec.precision)
    for edge in np.float32([spec.smallest / 2, spec.smallest_normal, spec.largest, spec.largest + step / 2]):
        check(np.array([np.nextafter(edge, np.float32(0)), edge, -np.nextafter(edge, np.float32(np.inf))]))


@settings(max_examples=150)
@given(st.sampled_from([16, 32, 64]), st.data())
def test_any_values(width, data):
    check(np.array(data.draw(st.lists(st.floats(width=width), min_size=1, max_size=40)), f"f{width // 8}"))


@settings(max_examples=40)
@given(st.integers(1, 9000), st.integers(-140, 90), st.integers(0, 60), st.floats(0, 1), st.integers(0, 99))
def test_blocks_of_any_range_with_special_values(size, exponent, spread, special_share, seed):
    random = np.random.default_rng(seed)
    values = np.ldexp(random.normal(size=size), exponent - random.integers(0, spread + 1, size)).astype(np.float32)
    special = random.random(size) < special_share**4
    values[special] = random.choice([0, -0.0, np.nan, np.inf, -np.inf], special.sum())
    check(values)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_chunks_merge_into_the_whole_for_any_number_of_workers(dtype, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4096)
    values = (normal(30_000) * np.logspace(-6, 4, 30_000) + 3).astype(dtype)
    values[:5000], values[-1] = np.nan, -np.inf
    one, many = (ns.scan({"x": values}, oracle.FORMATS, workers=workers).table for workers in (1, 5))
    oracle.check_rows(many, values)
    assert one.equals(many)


def test_partial_results_can_travel_and_merge_in_any_order():
    values, formats = np.float32([1, 2, 3, 1e5, 1e-9, 6]), parse_formats("fp16")
    a, b, c = (pickle.loads(pickle.dumps(summarise(part, formats))) for part in np.split(values, 3))
    merged = (c + a) + b
    assert (merged.damage[0].overflow, merged.damage[0].underflow) == (1, 1)
    assert merged.values.mean == pytest.approx(values.astype(float).mean())
    assert merged.values.deviation.root_mean(6) == pytest.approx(values.astype(float).std())
