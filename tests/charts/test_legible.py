import numpy as np
import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.charts.parts.layer_axis import short_labels
from numstab_core.charts.tensors.error_map_chart import error_map_chart
from numstab_core.charts.tensors.heatmap import overview_grid
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.showing.shown_measures import MEASURES, with_peak_change
from numstab_core.results.showing.summaries import loss_statistics, without_exact_masks
from numstab_core.results.verdicts import Thresholds
from numstab_core.tensors.scanning.error_map import cast_pairs, error_map, ordinary_error

VALUES = np.random.default_rng(0).normal(size=(256, 384)).astype("f4")


def layers_of(run):
    return overview_grid(run.table, MEASURES["excess_bits"]).x_labels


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


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(("format", "peak", "strong"), [("fp16", 7e4, 1), ("bf16", 5, 0), ("int4:group64", 5, 0)])
def test_only_trouble_has_a_strong_colour(format, peak, strong, relative):
    values, target = VALUES.copy(), parse_target(format)
    values[3, 5] = peak
    tensor = open_source({"w": values}, ReadOptions()).tensor("w", None)
    found = error_map(cast_pairs(tensor, target), values.shape, target, relative=relative)
    bars, *marks = error_map_chart(found, "Error", ordinary_error(target, peak, relative)).data
    opacities = np.array([float(colour[:-1].rpartition(",")[2]) for colour in bars.marker.color])
    assert np.median(opacities) < 0.35
    assert (opacities == 1).sum() == strong or relative  # a subnormal truly has a large relative error
    assert [mark.name for mark in marks if mark.name] == ["overflow"] * strong


def test_an_exact_mask_does_not_dilute_a_mean():
    def mean(tensors):
        return loss_statistics(
            without_exact_masks(ns.scan(tensors, "bf16").table), MEASURES["bits_lost"], "role", Thresholds()
        )["mean"][0]

    assert mean({"attn.weight": VALUES, "attn.mask": np.tri(8, dtype="f4")}) == mean({"attn.weight": VALUES})


def test_growing_and_shrinking_are_both_a_change(tmp_path):
    for step in range(3):
        np.savez(tmp_path / f"step-{step}.npz", grows=VALUES * 8**step, shrinks=VALUES / 2**step, stays=VALUES)
    changes = with_peak_change(ns.scan(tmp_path, "bf16").table).groupby("name")["peak_change"].agg(list).to_dict()
    assert changes == {"grows": [1, 8, 64], "shrinks": [1, 2, 4], "stays": [1, 1, 1]}
