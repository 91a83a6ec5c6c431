"""The verdict is over all batches, and the blame is of the worst."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import numstab_core as ns
from tests.models.failures import Chain


@pytest.fixture
def batches():
    return list(torch.randn(100, 4, 16, generator=torch.manual_seed(0)))


def widening():
    torch.manual_seed(0)
    return Chain(grow=lambda x: x * 1000, norm=nn.LayerNorm(16), head=nn.Linear(16, 4))


def test_one_batch_in_a_hundred_that_overflows_is_found_shown_and_blamed(batches):
    batches[61] *= 50
    run = ns.trace(widening(), batches)
    data = run.details["data"]
    assert (run.verdict, run.findings[0].kind, run.findings[0].module) == ("unsafe", "overflow", "grow")
    assert (data["batches"], data["failed"], [each["number"] for each in data["blamed"]]) == (100, 1, [62])


@pytest.mark.parametrize(("peak", "verdict"), [(20.0, "safe"), (50.0, "risky")])
def test_a_peak_counts_though_its_batch_has_the_least_error(batches, peak, verdict):
    batches[61] = torch.eye(4, 16) * peak
    run = ns.trace(widening(), batches)
    assert (run.verdict, run.table["peak"].max()) == (verdict, pytest.approx(1000 * peak, 1e-3))
    assert (62 in [each["number"] for each in run.details["data"]["blamed"]]) == (verdict == "risky")


def test_a_masks_fill_on_other_batches_is_no_peak(batches):
    model = Chain(hide=lambda x: x.masked_fill(x > 3, torch.finfo(x.dtype).min), soft=nn.Softmax(-1))
    run = ns.trace(model, batches)
    assert (run.verdict, run.table["peak"].max() < 10) == ("safe", True)


def test_the_mean_and_its_standard_error_are_those_of_the_batches_and_the_worst_are_traced(batches):
    model, batches = Chain(head=lambda x: {"logits": x + 40}), [batch[None] for batch in batches]
    p, q = (
        model(torch.cat(batches).to(dtype))["logits"].double().log_softmax(-1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    kl = F.kl_div(q, p, reduction="none", log_target=True).sum(-1).numpy()
    details = ns.trace(model, batches, "bf16", output_kind="logits").details
    assert details["output"]["kl"] == pytest.approx(kl.mean(), 1e-5)
    assert details["data"]["errors"]["kl"] == pytest.approx(stats.sem(kl.mean(1)), 1e-4)
    assert [each["number"] for each in details["data"]["blamed"]] == (np.argsort(-kl.mean(1))[:3] + 1).tolist()
    assert details["data"]["by_position"]["mean"] == pytest.approx(kl.mean(0), 1e-4)
    assert details["data"]["by_position"]["highest"] == pytest.approx(kl.max(0), 1e-4)
    assert details["data"]["thin"] == []
    near = ns.trace(model, batches, "bf16", risky_kl=kl.mean() + stats.sem(kl.mean(1)))
    assert (near.verdict, "too close to its limit" in near.details["data"]["thin"][0]) == ("risky", True)
    assert "8 tokens says little" in ns.trace(model, batches[:2], "bf16").details["data"]["thin"][0]


def test_a_first_verdict_comes_after_one_batch_and_firms_up(batches):
    batches[50] *= 50
    said = []
    ns.trace(widening(), batches, progress=lambda share, text: said.append(text))
    so_far = [text for text in said if text.startswith("So far")]
    assert so_far[0] == "So far, on 1 of 100 inputs, there is no verdict"
    assert so_far[-1].startswith("So far, on 100 of 100 inputs, the output is unsafe")


def test_a_plan_searches_the_batch_that_overflows_and_verifies_on_all(batches):
    batches[31] *= 50
    model = widening()
    plan = ns.plan(model, batches)
    assert (plan.met, plan.fixes[0].kind == "cast", plan.fixes[0].format) == (True, False, "fp16")
    assert "Searched on 51 batches" in plan.evidence
    exec(plan.code, namespace := {})  # noqa: S102
    torch.testing.assert_close(
        namespace["apply"](widening())(batches[31]).float(), model(batches[31]), atol=0.03, rtol=0
    )


@pytest.mark.parametrize(("ruined", "width"), [(range(1, 100), 16), ([61], 16), (range(1, 100), 1)], ids=str)
def test_large_outputs_do_not_hide_the_ruin_of_small_ones(batches, ruined, width):
    batches = [batch[:1, :width] * (1e-6 if index in ruined else 1e3) for index, batch in enumerate(batches)]
    run = ns.trace(Chain(shrink=lambda x: x * 1e-3), batches)
    assert (run.details["output"]["sqnr_db"] > 50, run.details["output"]["metrics"]["worst_error"] >= 1) == (True, True)
    assert (run.verdict, run.findings[0].kind) == ("unsafe", "underflow")


def test_the_batch_that_the_model_refuses_is_named(batches):
    batches[61] = torch.ones(4, 3)
    with pytest.raises(ns.NumstabError, match="fails on input 62 of these 100"):
        ns.trace(widening(), batches)
