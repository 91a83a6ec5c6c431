import ml_dtypes
import numpy as np
import pytest

import numstab_core as ns
from numstab_core.numerics.scaled import scaling
from numstab_core.numerics.scaled.targets import GGML_FORMATS, OFFERED_FORMATS, parse_target
from numstab_core.tensors.parallel import chunks
from tests.scaled_oracle import quantised

SCALED = [*(name for name in OFFERED_FORMATS[8:] if name not in GGML_FORMATS), "mxfp8_e5m2"]


def heavy_tailed(shape, size=1.0):
    random = np.random.default_rng(0)
    x = random.standard_t(3, shape) * size * 2.0 ** random.integers(-14, 3, (*shape[:-1], 1))
    x.flat[5:40] = 0
    return x.astype(np.float32)


def check_row(row, x, y):
    x = x.astype(np.float64)
    error = np.abs(x - y)
    assert row["sqnr_db"] == pytest.approx(10 * np.log10(np.sum(x**2) / np.sum(error**2)), abs=1e-4)
    assert (row["overflow"], row["underflow"]) == (0, np.sum((y == 0) & (x != 0)))
    assert row["max_abs_error"] == pytest.approx(error.max(), rel=1e-6)
    assert row["max_rel_error"] == pytest.approx((error[x != 0] / np.abs(x[x != 0])).max(), rel=1e-6)


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize(("shape", "size"), [((2, 3, 200), 1), ((77,), 1e-25), ((30, 5), 1e34)])
def test_casts_and_scans_match_the_reference_with_partial_blocks(format, shape, size):
    x = heavy_tailed(shape, size)
    y = quantised(x, format)
    np.testing.assert_array_equal(ns.cast(x, format), y)
    check_row(ns.scan({"x": x}, [format]).table.iloc[0], x, y)


@pytest.mark.parametrize("format", ["fp8_e4m3:tensor", "int8:channel", "int4:group64", "nvfp4"])
@pytest.mark.parametrize("shape", [(9, 150), (3, 1001), (2500,)])
def test_chunks_and_pieces_that_cut_through_blocks_change_nothing(format, shape, monkeypatch):
    scaling.expected_db(parse_target(format), shape)
    monkeypatch.setattr(scaling, "_PIECE", 256)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1400)
    x = heavy_tailed(shape).astype(ml_dtypes.bfloat16)
    y = quantised(x.astype(np.float32), format)
    check_row(ns.scan({"x": x}, [format]).table.iloc[0], x, y)
    peak = float(np.abs(x).max())
    part = scaling.rounded_range(lambda a, b: x.ravel()[a:b], shape, parse_target(format), peak, 333, 1234)
    np.testing.assert_array_equal(part, y.ravel()[333:1234])


def test_float64_sources_match_gfloat_and_overflow_only_beyond_every_scale():
    x = np.random.default_rng(0).normal(size=(2, 40))
    np.testing.assert_array_equal(ns.cast(x, "mxfp6_e3m2"), quantised(x, "mxfp6_e3m2"))
    assert ns.scan({"x": np.array([1e300, 1.0])}, "mxfp4,int8:tensor,nvfp4").table["overflow"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("format", ["int8:channel", "mxfp4", "nvfp4", "mxfp8:up"])
def test_nan_and_infinity_spoil_no_scale_and_extremes_stay_finite(format):
    x = np.float32([np.nan, -np.inf, 3, -1.5, 0])
    np.testing.assert_array_equal(ns.cast(x, format), [np.nan, -np.inf, *quantised(x[2:], format)])
    assert np.isfinite(ns.cast(np.float32([3.4e38, 1e-45]), format)).all()
    table = ns.scan({"x": x, "zeros": np.zeros(3), "nan": x[:1]}, [format]).table.set_index("name")
    assert table["verdict"].to_dict() == {"x": "unsafe", "zeros": "safe", "nan": "unsafe"}


@pytest.mark.parametrize(
    ("format", "size"),
    [
        ("fp8:tensor", 1000 + 4),
        ("int8:channel", 1000 + 40),
        ("int4:group64", 500 + 80),
        ("mxfp6_e2m3", 750 + 40),
        ("nvfp4", 500 + 70 + 4),
    ],
)
def test_sizes_include_the_scales(format, size):
    assert ns.scan({"x": np.ones((10, 100))}, [format]).table["bytes_after"].item() == size


def test_outliers_are_told_from_a_format_that_is_coarse_for_any_tensor():
    x = np.random.default_rng(1).normal(0, 0.02, (256, 512)).astype(np.float32)
    healthy = ns.scan({"w": x}, SCALED)
    assert {finding.kind for finding in healthy.findings} == {"coarse"}
    assert healthy.table["excess_bits"].max() < 0.25
    x[:, 7] *= 100
    run = ns.scan({"w": x}, "int8:channel,mxfp8:up")
    kinds = {(finding.format, finding.kind) for finding in run.findings if finding.severity == "risky"}
    assert kinds == {("int8:channel", "outliers"), ("mxfp8:up", "coarse")}


def test_a_convolutions_channels_are_its_filters():
    x = heavy_tailed((6, 4, 3, 3))
    np.testing.assert_array_equal(
        ns.cast(x, "int8:channel").reshape(6, -1), quantised(x.reshape(6, -1), "int8:channel")
    )


@pytest.mark.parametrize("name", ["int8", "fp16:channel", "int4:group48", "nvfp4:up", "mxfp4:", "fp8:block0"])
def test_an_unknown_scaled_format_is_refused_with_the_choices(name):
    with pytest.raises(ns.NumstabError, match=":channel"):
        ns.cast([1.0], name)
