import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.numerics.formats import FORMATS, parse_format
from tests import oracle


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", oracle.DTYPES)
def test_the_table_agrees_with_ml_dtypes(name):
    format, info = FORMATS[name], ml_dtypes.finfo(oracle.DTYPES[name])
    assert (format.bits, format.precision, format.largest) == (info.bits, info.nmant + 1, float(info.max))
    assert (format.smallest_normal, format.smallest) == (float(info.smallest_normal), float(info.smallest_subnormal))


@pytest.mark.parametrize("format", oracle.FORMATS)
@pytest.mark.parametrize("source", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_pattern_and_its_neighbours_round_as_in_ml_dtypes(source, format):
    values = oracle.all_patterns(source)
    exact = oracle.as_float64(values)
    assert_same(ns.cast(values, format), oracle.rounded(exact, format))
    with np.errstate(all="ignore"):
        ties = (exact[1:] + exact[:-1]) / 2
        for x in (ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)):
            assert_same(ns.cast(x, format), oracle.rounded(x, format))


@given(st.lists(st.floats() | st.floats(width=32), min_size=1), st.sampled_from(oracle.FORMATS))
def test_any_float64_rounds_as_in_ml_dtypes(values, format):
    assert_same(ns.cast(np.array(values), format), oracle.rounded(np.array(values), format))


def test_float64_is_rounded_once():
    assert ns.cast(1 + 2**-8 + 2**-30, "bf16") == 1.0078125


@pytest.mark.parametrize(
    ("value", "format", "ieee", "saturated"),
    [
        (65519.0, "fp16", 65504, 65504),
        (-65520.0, "fp16", -np.inf, -65504),
        (464.0, "fp8_e4m3", 448, 448),
        (465.0, "fp8_e4m3", np.nan, 448),
        (np.inf, "fp8_e5m2", np.inf, 57344),
        (np.nan, "fp8_e4m3", np.nan, np.nan),
        (np.finfo(np.float32).min, "bf16", -np.inf, -(2 - 2**-7) * 2.0**127),
    ],
)
def test_overflow_follows_the_setting(value, format, ieee, saturated):
    np.testing.assert_array_equal([ns.cast(value, format), ns.cast(value, format, "saturate")], [ieee, saturated])


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 2), (2, 3, 4, 5)])
def test_any_rank_and_layout_is_kept(shape):
    x = np.asarray(np.random.default_rng(0).normal(size=shape), ">f4").T
    result = ns.cast(x, "half")
    assert (result.shape, result.dtype) == (x.shape, np.float32)
    np.testing.assert_array_equal(result, x.astype(np.float16))


def test_torch_tensors_and_integers_are_taken():
    assert ns.cast(torch.tensor([17.0], dtype=torch.bfloat16, requires_grad=True), "e4m3").tolist() == [16]
    assert ns.cast([2049, 2051], "fp16").tolist() == [2048, 2052]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("float16", "fp16"), (" BF16 ", "bf16"), ("torch.float8_e4m3fn", "fp8_e4m3"), ("FP8-E5M2", "fp8_e5m2")],
)
def test_usual_spellings_are_accepted(spelling, name):
    assert parse_format(spelling).name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((1.0, "fp17"), "Choose from fp32"), ((1.0, "fp16", "wrap"), "saturate"), (([1j], "fp16"), "real numbers")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ns.NumstabError, match=message):
        ns.cast(*arguments)
