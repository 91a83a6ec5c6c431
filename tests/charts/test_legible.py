import numpy as np
import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.charts.parts.layer_axis import short_labels
from numstab_core.charts.tensors.error_map_chart import error_map_chart
from numstab_core.charts.tensors.heatmap import heatmap_grid
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.bulk import bulk_rms
from numstab_core.results.showing.shown_measures import MEASURES, with_peak_change
from numstab_core.tensors.scanning.error_map import cast_pairs, error_map, ordinary_errors

VALUES = np.random.default_rng(0).normal(size=(256, 384)).astype("f4")


def layers_of(run):
    return heatmap_grid(run.table, MEASURES["excess_bits"]).y_labels


def test_a_tensor_named_after_its_layer_stays_in_it():
    assert layers_of(ns.scan({name: np.ones(2) for name in ("h.0", "h.1", "h.1.mlp")})) == ["h.0", "h.1"]


def test_a_module_that_has_only_a_number_gets_its_class(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.GELU()), torch.ones(1, 2)
    with ns.record(model, tmp_path / "t.numstab", every=1) as recorder:
        recorder.step(model(x).sum())
    for run in (ns.trace(model, x), ns.load(tmp_path / "t.numstab")):
        assert layers_of(run)[:2] == ["0 (Linear)", "1 (GELU)"]


def test_long_labels_keep_what_tells_them_apart():
    names = [f"module.clip.{tower}_model.encoder.layers.{n}" for tower in ("text", "vision") for n in (0, 1)]
    labels = short_labels(names, 22)
    assert (len(set(labels)), max(map(len, labels))) == (4, 22)


def drawn_error_map(values, format, relative=False):
    """The opacity of each cell, and the names of the marks."""
    target = parse_target(format)
    tensor = open_source({"w": values}, ReadOptions()).tensor("w", None)
    found = error_map(cast_pairs(tensor, target), values.shape, target, relative=relative)
    ordinary = ordinary_errors(found, target, bulk_rms(ns.scan({"w": values}, format).table)[0], relative)
    bars, *marks = error_map_chart(found, "Error", ordinary).data
    opacities = np.array([float(colour[:-1].rpartition(",")[2]) for colour in bars.marker.color])
    return opacities, [mark.name for mark in marks if mark.name]


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(("format", "peak", "strong"), [("fp16", 7e4, 1), ("bf16", 9e4, 0), ("int4:group64", 4, 0)])
def test_only_trouble_has_a_strong_colour(format, peak, strong, relative):
    values = VALUES.copy()
    values[3, 5] = peak
    opacities, marks = drawn_error_map(values, format, relative)
    assert np.median(opacities) < 0.45
    assert (opacities == 1).sum() == strong or relative  # a subnormal truly has a large relative error
    assert marks == ["overflow"] * strong


def test_values_that_an_outlier_turns_into_zero_have_a_strong_colour():
    values = VALUES.copy()
    values[3, 5] = 9e4
    opacities, marks = drawn_error_map(values, "int8:tensor")
    assert ((opacities < 1).sum(), marks) == (1, ["underflow"])


def test_an_exact_mask_is_not_drawn():
    table = ns.scan({"attn.weight": VALUES, "attn.mask": np.tri(8, dtype="f4")}, "bf16").table
    assert MEASURES["bits_lost"].rows(table)["name"].tolist() == ["attn.weight"]


def test_growing_and_shrinking_are_both_a_change(tmp_path):
    for step in range(3):
        np.savez(tmp_path / f"step-{step}.npz", grows=VALUES * 8**step, shrinks=VALUES / 2**step, stays=VALUES)
    changes = with_peak_change(ns.scan(tmp_path, "bf16").table).groupby("name")["peak_change"].agg(list).to_dict()
    assert changes == {"grows": [1, 8, 64], "shrinks": [1, 2, 4], "stays": [1, 1, 1]}
