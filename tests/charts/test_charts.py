import dataclasses

import numpy as np
import pandas as pd
import pytest
from plotly.colors import sample_colorscale, unlabel_rgb

import numstab_core as ns
from numstab_core.charts.model_map import model_map
from numstab_core.charts.parts.cells import colour_axis
from numstab_core.charts.parts.layer_axis import split_name
from numstab_core.charts.tensors import distributions, heatmap, timeline
from numstab_core.charts.tensors.exponents import exponent_histogram, format_ranges
from numstab_core.charts.training.curves_chart import curves_chart
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.showing.shown_measures import MEASURES, with_peak_change


@pytest.fixture(scope="module")
def run():
    random = np.random.default_rng(0)
    source = {f"h.{i}.experts.{j}.w": random.normal(size=64).astype("f4") for i in range(60) for j in range(30)}
    source["h.41.experts.7.w"][3] = np.nan
    source["h.9.experts.2.w"][3] = 1e6
    source["h.20.experts.0.w"] *= 1e-8
    return ns.scan(source)


def marked(points):
    return {(row.name, row.mark) for row in points[points["format"] == "fp16"].itertuples() if row.mark}


@pytest.mark.parametrize("measure", [MEASURES[key] for key in ("excess_bits", "sqnr_db", "overflow", "peak")])
def test_pooling_keeps_every_problem_in_view(run, measure):
    expected = {("h.41.experts.7.w", "nan"), ("h.9.experts.2.w", "overflow"), ("h.20.experts.0.w", "unsafe")}
    cells, points = (
        heatmap.heatmap_grid(run.table, measure).cells,
        timeline.timeline_points(run.table, measure, run.thresholds),
    )
    assert len(cells) == 2 * 30
    assert len(points) == 2 * timeline.MOST_PLACES
    assert marked(cells) == marked(points) == expected
    worst = "max" if measure.higher_is_worse else "min"
    assert cells["value"].agg(worst) == points["y"].agg(worst) == measure.of(run.table).agg(worst)


def test_the_threshold_lies_one_bit_past_plain_rounding(run):
    points = timeline.timeline_points(run.table, MEASURES["bits_lost"], run.thresholds)
    assert points.groupby("format")["limit"].max().to_dict() == pytest.approx(
        {"fp16": 24 - 73.66 / 6.02 + 1, "bf16": 24 - 55.6 / 6.02 + 1}
    )


@pytest.mark.parametrize("key", ["excess_bits", "sqnr_db", "peak", "max_abs_error"])
def test_in_any_measure_the_strongest_cells_are_those_in_trouble(run, key):
    figure = heatmap.heatmap(run.table, ["fp16", "bf16"], MEASURES[key])
    for bars in (trace for trace in figure.data if trace.type == "bar"):
        is_opaque = [colour.endswith(",1.00)") for colour in bars.marker.color]
        assert is_opaque == (run.table["verdict"][list(bars.customdata)] != "safe").tolist()


def test_a_cell_has_the_colour_that_the_bar_shows_for_its_value():
    colours, axis = colour_axis(pd.Series([2, 3, 7, 12, -np.inf, np.inf, np.nan]), "")
    scale = [[place, "rgb({},{},{})".format(*unlabel_rgb(colour))] for place, colour in axis["colorscale"]]
    expected = sample_colorscale(scale, [0, 0.1, 0.5, 1, 0, 1, 1])
    assert (axis["cmin"], axis["cmax"]) == (2, 12)
    np.testing.assert_allclose(list(map(unlabel_rgb, colours)), list(map(unlabel_rgb, expected)), atol=1)


def test_a_mark_lies_past_the_limit_and_worse_is_up():
    random = np.random.default_rng(0)
    tensors = {f"h.{i}.w": random.standard_t(2 + 9 * i, size=(64, 256)).astype("f4") for i in range(4)}
    run = ns.scan(tensors | {"h.4.w": tensors["h.3.w"] * 1e-6}, "fp16,fp8_e4m3:channel,int8:channel")
    points = timeline.timeline_points(run.table, MEASURES["sqnr_db"], run.thresholds)
    assert 0 < (points["mark"] != "").sum() < len(points)
    assert (~points["mark"].isin(["", "outliers"])).tolist() == (points["y"] < points["limit"]).tolist()
    assert timeline.timeline(run.table, MEASURES["sqnr_db"], run.thresholds).layout.yaxis.autorange == "reversed"


@pytest.mark.parametrize("values", [np.zeros(3), np.full(3, np.nan), np.ones(3)])
@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
def test_tensors_with_nothing_to_measure_draw_and_their_names_stay_text(values, measure):
    run = ns.scan({"<b>x</b><a href='y'>": values}, "fp16")
    run = dataclasses.replace(run, table=with_peak_change(run.table))
    row, arguments = run.table.iloc[0], (measure, run.thresholds)
    for figure in (
        heatmap.heatmap(run.table, ["fp16"], measure),
        model_map(run.table, measure, "<a href='y'>"),
        timeline.timeline(run.table, *arguments),
        distributions.group_chart(run.table, measure, "role", run.thresholds),
        exponent_histogram(row["first_exponent"], row["exponents"], ["fp16"]),
    ):
        assert "<a href" not in str(figure.to_dict())


def test_the_ranges_of_fp16():
    assert format_ranges(FORMATS["fp16"], -30, 20) == {
        "becomes zero": (-30, -25),
        "subnormal": (-25, -14),
        "normal": (-14, np.log2(65504)),
        "overflows": (np.log2(65504), 20),
    }


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("model.layers.12.mlp.fc1.weight", ("model.layers.12", "mlp.fc1.weight")),
        ("encoder.stages.2.layers.5.layer.0.weight", ("encoder.stages.2.layers.5", "layer.0.weight")),
        ("lm_head.weight", ("lm_head", "weight")),
        ("lm_head.weight.grad", ("lm_head", "weight.grad")),
        ("logits", ("logits", "values")),
    ],
)
def test_names_split_into_layer_and_component(name, parts):
    assert split_name(name) == parts


def test_a_constant_learning_rate_is_not_drawn_as_zero():
    figure = curves_chart(pd.DataFrame({"step": [0, 1], "learning_rate": 2e-5, "skipped": False}))
    assert figure.layout.yaxis.range == (0, 4e-5)
