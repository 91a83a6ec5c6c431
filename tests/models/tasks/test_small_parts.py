"""A ruined part of an output is not hidden by a sound part that is larger, or by lying deep."""

import pytest
import torch
from torch import nn

import numstab_core as ns

X = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def scores(x, offset):
    return ((x + offset) - offset).sigmoid()


LAYOUTS = {
    "a list": lambda large, small: [large, small],
    "columns": lambda large, small: torch.cat([large, small], -1),
    "columns first": lambda large, small: torch.cat([large, small], -1).T[None],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("offset", "verdict"), [(0, "safe"), (8000, "unsafe")])
def test_scores_beside_large_values_are_judged_on_their_own(layout, offset, verdict):
    run = ns.trace(Returning(lambda x: LAYOUTS[layout](x * 300, scores(x, offset))), X, "fp16", output_kind="values")
    parts = [(scores(X, offset), scores(X.half(), offset))] + [(X * 300, X.half() * 300)] * (layout == "a list")
    error = max(float((found - exact).norm() / exact.norm()) for exact, found in parts)
    assert run.details["output"]["sqnr_db"] > 50
    assert (run.verdict, run.details["output"]["metrics"]["worst_error"]) == (verdict, pytest.approx(error, rel=1e-3))


def test_unlikely_classes_may_be_lost():
    model = Returning(lambda x: torch.cat([x * 300, x.sigmoid() * 1e-9], -1))
    assert ns.trace(model, X, "fp16", output_kind="values").verdict == "safe"


def test_labels_count_however_deep_they_lie():
    model = Returning(lambda x: [{"scores": x * 2, "labels": (x + 2000).argmax(-1)}])
    changed = float((model(X)[0]["labels"] != model(X.half())[0]["labels"]).float().mean())
    run = ns.trace(model, X, "fp16")
    assert (run.verdict, run.details["output"]["metrics"]["changed_whole_numbers"]) == ("unsafe", changed)
