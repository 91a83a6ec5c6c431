"""A ruined part of an output is named, traced and mended, however large the sound rest is."""

import copy
import math
import re

import pytest
import torch
from torch import nn

import numstab_core as ns
from tests.models.failures import Chain
from tests.rules.plans import fixed, plain_cast_passes


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def absorbed(x, offset=4000):
    return (x + offset) - offset


def slice_in(run):
    return next(finding.message for finding in run.findings if finding.kind == "slice")


def sqnr_about_the_mean(expected, found):
    return 10 * math.log10(expected.double().var(correction=0) / (expected.double() - found).square().mean())


LAYOUTS = {
    "a list": lambda large, small: [large, small],
    "columns": lambda large, small: torch.cat([large, small], -1),
    "columns first": lambda large, small: torch.cat([large, small], -1).T[None],
    "by position": lambda large, small: torch.cat([large, small], -1).view(-1, 8, 8),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch_size", [256, 8])
@pytest.mark.parametrize(("offset", "verdict"), [(0, "safe"), (8000, "unsafe")])
def test_scores_beside_large_values_are_judged_on_their_own(layout, batch_size, offset, verdict):
    model = Chain(detect=lambda x: LAYOUTS[layout](x * 300, absorbed(x, offset).sigmoid()))
    run = ns.trace(model, list(normal(256, 4).split(batch_size)))
    assert (run.verdict, run.details["output"]["sqnr_db"] > 50) == (verdict, True)


class Prices(nn.Module):
    """The rate is ruined, but the price's ordinary rounding is far larger."""

    def __init__(self):
        super().__init__()
        self.price = nn.Linear(4, 3)
        self.rate = Chain(offset=absorbed)

    def forward(self, x):
        return torch.cat([self.price(x) * 300, 0.05 + 0.01 * self.rate(x[:, :1])], -1)


def test_a_ruined_column_is_named_with_its_figure_and_traced_to_its_own_cause():
    torch.manual_seed(0)
    model, x = Prices().requires_grad_(False), normal(400, 4)
    run = ns.trace(model, list(x.split(50)), "bf16")
    expected = sqnr_about_the_mean(model(x)[:, 3], copy.deepcopy(model).bfloat16()(x.bfloat16())[:, 3])
    figure = re.search(r"column output\[:, 3\] has an SQNR of (\S+) dB", slice_in(run))
    assert float(figure[1]) == pytest.approx(expected, abs=0.1)
    assert (run.verdict, run.findings[0].module) == ("unsafe", "rate.offset")


@pytest.mark.parametrize("bad_batch", [0, 1, None], ids=["searched", "held out", "all"])
def test_a_plan_mends_a_ruined_slice(bad_batch):
    class OneRow(Prices):
        def forward(self, x):
            rate = self.rate(x[:, :1]) if bad_batch is None else self.gated(x)
            return torch.cat([self.price(x) * 300, 0.05 + 0.01 * rate], -1)

    torch.manual_seed(0)
    model, batches = OneRow().requires_grad_(False), list(normal(400, 4).split(50))
    model.gated = Chain(offset=lambda x: absorbed(x[:, :1], (x[:, 1:2] > 5) * x.new_tensor(4000)))
    if bad_batch is not None:
        batches[bad_batch][7, :2] = torch.tensor([2.5, 6])
    plan = ns.plan(model, batches, "bf16")
    x = torch.cat(batches)
    error = (fixed(plan, model)(x)[:, 3] - model(x)[:, 3]).abs().max()
    assert (plan.met, plan.fixes[0].format, float(error) < 0.001) == (True, "bf16", True)


@pytest.mark.parametrize("horizon", [1, 4, 24])
def test_a_level_is_no_signal(horizon):
    run = ns.trace(Chain(unscale=lambda x: x * 100 + 100_000), normal(64, horizon), "bf16")
    assert (run.verdict, run.details["output"]["sqnr_db"] > 50) == ("unsafe", True)


def test_nor_is_each_series_own_level():
    levels = torch.logspace(3, 6, 64)[:, None]
    model = Chain(unscale=lambda x: (1 + x / 1000) * levels.to(x.dtype))
    assert ns.trace(model, normal(64, 8), "bf16").verdict == "unsafe"


@pytest.mark.parametrize("large", [60, 2000])
def test_small_scalars_that_are_lost_are_not_diluted_by_large_ones(large):
    x = torch.tensor([[100.0 + i % 60, 0] for i in range(large)] + [[1 + i / 99, 4000] for i in range(10)])
    run = ns.trace(Chain(head=lambda x: absorbed(x[:, 0], x[:, 1])), list(x.split(35)), "bf16")
    assert (run.verdict, "like 9 other small values" in slice_in(run)) == ("unsafe", True)


HEALTHY = {
    "scalars that cross zero": lambda x: x.sum(-1),
    "a column that never varies": lambda x: torch.cat([x, x[:, :1] * 0 + 0.37], -1),
    "unlikely classes": lambda x: torch.cat([x, x.sigmoid() * 1e-9], -1),
    "a column that is seldom on": lambda x: (x - torch.arange(8).to(x.dtype) / 2).relu(),
    "probabilities": lambda x: (x * 4).softmax(-1),
    "a picture with a flat sky": lambda x: x.view(-1, 1, 50, 40) * ((torch.arange(50) > 9) + 1e-4)[:, None].to(x) + 2,
}


@pytest.mark.parametrize("case", HEALTHY)
def test_what_is_small_by_nature_raises_no_alarm(case):
    assert ns.trace(Chain(head=HEALTHY[case]), normal(2000, 8), "fp16").verdict == "safe"


def test_logits_that_may_be_independent_are_judged_by_their_decisions_too():
    model = Chain(tagger=lambda x: {"logits": x[:, 1:] * 0.25 + absorbed(x[:, :1], 2000)})
    x = normal(512, 13)
    run = ns.trace(model, x, "bf16")
    expected, found = model(x)["logits"], model(x.bfloat16())["logits"]
    flipped = ((expected > 0) != (found > 0)) & (expected.abs() > 0.1)
    share = float(flipped.sum() / ((expected > 0) | flipped).sum())
    assert (run.verdict, run.details["output"]["kl"] < 1e-4) == ("unsafe", True)
    assert run.details["output"]["metrics"]["changed_decisions"] == pytest.approx(share)
    assert ns.trace(model, x, "bf16", output_kind="logits").verdict == "safe"
    assert not plain_cast_passes(ns.plan(model, x, "bf16"))


@pytest.mark.parametrize("wrap", [lambda logits: logits, lambda logits: {"logits": logits}])
def test_the_logits_of_a_vocabulary_may_shift_together(wrap):
    table = normal(10_000)
    model = nn.Sequential(nn.Embedding(8, 1), Chain(head=lambda x: wrap(table + absorbed(x).float())))
    assert ns.trace(model, torch.arange(8)[None], "bf16").verdict == "safe"


def test_the_last_positions_of_a_long_text_are_not_averaged_away():
    def with_positions(x):
        return {"logits": x + (torch.arange(x.shape[1]).to(x.dtype).float()[:, None] * torch.arange(32)).sin() / 3}

    x = normal(1, 2200, 32)
    run = ns.trace(Chain(head=with_positions), x, output_kind="logits")
    start, stop = map(int, re.search(r"positions logits\[0, (\d+):(\d+)\]", slice_in(run)).groups())
    assert (run.verdict, run.details["output"]["kl"] < 0.005, start > 1900, stop > 2100) == ("risky", True, True, True)
    shorter = ns.trace(Chain(head=with_positions), x[:, :2048], output_kind="logits")
    assert (shorter.checks[4].status, shorter.findings[0].kind) == ("passed", "growth")


def test_one_example_s_indices_are_not_diluted():
    x = normal(300, 20, 4)
    x[17] += 8000
    run = ns.trace(Chain(head=lambda x: (x[:1], x.argmax(-1))), x)
    assert (run.verdict, run.details["output"]["metrics"]["changed_whole_numbers"] < 0.01) == ("unsafe", True)
    assert "example output.1[17]" in slice_in(run)


def test_labels_count_however_deep_they_lie():
    x = normal(256, 4)
    model = Chain(head=lambda x: [{"scores": x * 2, "labels": (x + 2000).argmax(-1)}])
    changed = float((model(x)[0]["labels"] != model(x.half())[0]["labels"]).float().mean())
    run = ns.trace(model, x, "fp16")
    assert (run.verdict, run.details["output"]["metrics"]["changed_whole_numbers"]) == ("unsafe", changed)


def test_an_output_is_not_passed_over_for_its_name():
    model = Chain(head=lambda x: {"logits": x, "hidden_states": absorbed(x, 30_000)})
    assert ns.trace(model, normal(64, 16)).verdict == "unsafe"


def test_a_loss_for_each_example_is_an_output():
    model = Chain(heads=lambda x: {"logits": x, "expected_loss": absorbed(x[:, 0])})
    assert ns.trace(model, normal(128, 8)).verdict == "unsafe"


@pytest.mark.parametrize(("offset", "verdict"), [(0, "safe"), (500, "unsafe")])
def test_huge_columns_excuse_no_error_in_a_small_one(offset, verdict):
    model = Chain(heads=lambda x: torch.cat([x[:, 1:] * 1e8, absorbed(x[:, :1], offset)], 1))
    assert ns.trace(model, normal(128, 8), "bf16").verdict == verdict


@pytest.mark.parametrize(("side", "is_safe"), [(6, False), (200, True)])
def test_a_box_is_held_against_its_own_size(side, is_safe):
    centres = torch.rand(4, 200, 2, generator=torch.manual_seed(0)) * 1920
    model = Chain(corners=lambda x: torch.cat([x - side / 2, x + side / 2], -1))
    assert bool((model(centres.bfloat16()) - model(centres)).abs().max() < side / 10) == is_safe
    assert (ns.trace(model, centres, "bf16").verdict == "safe") == is_safe
