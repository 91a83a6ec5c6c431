"""Every analysis draws the line between a mask and a fault in the same place."""

import numpy as np
import pytest
import torch

import numstab_core as ns
from tests.models.failures import Chain

FILLS = [-1e4, -3e4, -1e9, -1e30, "finfo", -np.inf]
HIDDEN = torch.arange(8) >= 5


def masked(values, fill):
    return values.masked_fill(HIDDEN, torch.finfo(values.dtype).min if fill == "finfo" else fill)


def decibels(reference, candidate):
    x, y = (values[:, ~HIDDEN].double() for values in (reference, candidate))
    return float(10 * (x.square().sum() / (x - y).square().sum()).log10())


@pytest.fixture
def scores():
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("fill", FILLS)
def test_any_fill_is_left_out_of_any_comparison(scores, fill):
    reference, candidate = masked(scores, fill), masked(scores.bfloat16(), fill)
    trace = ns.trace(Chain(mask=lambda x: masked(x, fill)), scores, "bf16")
    found = (
        ns.compare({"scores": reference}, {"scores": candidate}).table["sqnr_db"][0],
        ns.PrecisionTracker().track("scores", reference, candidate).sqnr_db,
        trace.details["output"]["sqnr_db"],
    )
    assert found == pytest.approx([decibels(reference, candidate)] * 3)


@pytest.mark.parametrize("fill", FILLS)
def test_no_fill_hides_an_unsteady_loss_from_the_stability_suite(scores, fill):
    def report(last):
        model = Chain(steep=lambda x: 1 / (x - scores + 2e-3 * scores.sign()) / 500, last=last)
        return ns.check_stability(model, scores).tests["loss"].metrics["coefficient_of_variation"]

    assert report(lambda x: masked(x, fill)) == pytest.approx(report(lambda x: x[:, ~HIDDEN]))


@pytest.mark.parametrize("fill", ["finfo", -np.inf])
def test_a_choice_that_only_the_reference_masks_is_a_fault(scores, fill):
    model = Chain(mask=lambda x: masked(x, fill) if x.dtype == torch.float32 else x + 0)
    assert ns.trace(model, scores).verdict == "unsafe"
    assert ns.compare({"scores": masked(scores, fill)}, {"scores": scores.half()}).verdict == "unsafe"


def test_an_output_of_nothing_but_minus_infinity_is_no_mask(scores):
    model = Chain(log=lambda x: (0 * x).log())
    assert (ns.trace(model, scores).verdict, ns.check_stability(model, scores).tests["forward"].passed) == (
        "unsafe",
        False,
    )
    assert ns.trace(model, scores).findings[0].op == "log"


def test_large_negative_values_are_no_fill_where_gradients_cannot_tell(scores):
    model = Chain(sink=lambda x: -x.abs() * 2e4 - 3.1e4, host=lambda x: torch.tensor(x.numpy()).clamp(min=-6e4))
    run = ns.trace(model, scores)
    assert (run.findings[0].kind, run.findings[0].module) == ("overflow", "sink")


def test_a_fill_that_overflows_masks_in_a_run_but_is_an_overflow_in_a_cast():
    reference, candidate = np.float32([0, np.finfo("f4").min]), np.float16([0, -np.inf])
    assert ns.compare({"hidden_states": reference}, {"hidden_states": candidate}).verdict == "safe"
    assert (
        ns.compare({"mask": reference}, {"mask": candidate}).verdict
        == ns.scan({"mask": reference}, "fp16").verdict
        == "unsafe"
    )
