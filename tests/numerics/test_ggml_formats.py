"""llama.cpp's formats, held to the gguf library's decoders."""

import gguf
import numpy as np
import pytest

import numstab_core as ns
from numstab_core.numerics.ggml.grid import ggml_grid_of
from numstab_core.numerics.ggml.packing import packed
from numstab_core.numerics.scaled.targets import GGML_FORMATS

RANDOM = np.random.default_rng(0)
WEIGHTS = (RANDOM.standard_t(6, (24, 512)) * 0.03).astype(np.float32)
AWKWARD = np.stack(
    [
        np.zeros(512),
        np.full(512, 0.7),
        np.full(512, -3.0),
        1 + RANDOM.random(512),
        RANDOM.normal(size=512) * 1e-7,
        RANDOM.normal(size=512) * 3e4,
        np.where(np.arange(512) % 100, 1e-3, 50),
    ]
).astype(np.float32)


def decoded(matrix, name):
    grid = ggml_grid_of(matrix, GGML_FORMATS[name])
    return gguf.dequantize(packed(grid, grid.rounded(matrix)), gguf.GGMLQuantizationType[name])


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected, dtype=float).sum() / np.square(actual - expected, dtype=float).sum())


@pytest.mark.parametrize("name", GGML_FORMATS)
@pytest.mark.parametrize("matrix", [WEIGHTS, AWKWARD], ids=["weights", "awkward"])
def test_the_library_decodes_our_bytes_to_the_very_values_of_a_cast(name, matrix):
    assert np.array_equal(decoded(matrix, name), ns.cast(matrix, name.lower()))


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_constant_and_one_sided_blocks_keep_their_values(name):
    rounded = ns.cast(AWKWARD, name)
    assert not rounded[0].any()
    assert np.allclose(rounded[1:3], AWKWARD[1:3], rtol=0.01)
    assert decibels(AWKWARD[3], rounded[3]) > 15


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_for_scales_beats_the_librarys_own_encoder(name):
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind)
    assert decibels(WEIGHTS, ns.cast(WEIGHTS, name)) > decibels(WEIGHTS, theirs) + 0.2


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_a_scan_gives_the_error_and_the_size_of_the_packed_tensor(name):
    (row,) = ns.scan({"layer.weight": WEIGHTS}, name).table.itertuples()
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert row.sqnr_db == pytest.approx(decibels(WEIGHTS, decoded(WEIGHTS, name)), abs=1e-3)
    assert row.bytes_after == WEIGHTS.size // values * size


@pytest.mark.parametrize(
    ("name", "fallback"), [("Q3_K", "Q4_0"), ("Q4_K", "Q5_0"), ("Q5_K", "Q5_1"), ("Q6_K", "Q8_0"), ("IQ4_XS", "IQ4_NL")]
)
def test_rows_that_256_does_not_divide_get_what_llama_cpp_gives_them(name, fallback):
    assert np.array_equal(ns.cast(WEIGHTS[:, :96], name), decoded(WEIGHTS[:, :96], fallback))


def test_nan_and_infinity_stay_and_spoil_no_scale():
    damaged = WEIGHTS[:2, :40].copy()
    damaged[0, :2] = np.nan, -np.inf
    rounded = ns.cast(damaged, "Q8_0")
    assert np.array_equal(rounded[0, :2], [np.nan, -np.inf], equal_nan=True)
    assert decibels(damaged[:, 2:], rounded[:, 2:]) > 40


def test_values_past_an_fp16_scale_overflow():
    run = ns.scan({"layer.weight": WEIGHTS * 1e8}, "Q4_0")
    assert run.verdict == "unsafe"
    assert run.table["overflow"].item() == (abs(WEIGHTS * 1e8) > 8 * 65504).sum()


def test_the_name_of_a_mix_says_that_it_is_a_budget():
    with pytest.raises(ns.NumstabError, match="--size Q4_K_M"):
        ns.cast(WEIGHTS, "q4_k_m")


@pytest.mark.parametrize("name", ["Q4_K", "Q5_1"])
@pytest.mark.parametrize("shape", [(), (7,), (3, 100), (2, 3, 256), (4100, 256)])
def test_a_scan_of_any_shape_agrees_with_a_cast(name, shape):
    values = RANDOM.normal(size=shape)
    (row,) = ns.scan({"x": values}, name).table.itertuples()
    assert row.sqnr_db == pytest.approx(decibels(values, ns.cast(values, name)), abs=1e-3)
    assert row.sqnr_db > 20
