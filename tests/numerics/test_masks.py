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


@pytest.mark.parametrize("name", ["scores", "attn_mask", "h"])
def test_a_fill_that_partly_overflows_still_masks_but_a_cast_that_overflows_does_not(name):
    def verdicts(candidate):
        (tracker := ns.PrecisionTracker(alerts=False)).track(name, reference, candidate)
        return {ns.compare({name: reference}, {name: candidate}).verdict, tracker.to_run().verdict}

    reference = np.float32([0, 1, *[np.finfo("f4").min] * 2])
    assert verdicts(np.float16([0, 1, -65504, -np.inf])) == {"safe"}
    assert verdicts(np.float16([0, 1, -np.inf, -np.inf])) == {ns.scan({name: reference}, "fp16").verdict} == {"unsafe"}


@pytest.mark.parametrize(
    ("name", "reference", "candidate"),
    [
        ("scores", np.where(np.arange(64) < 32, -np.inf, np.linspace(-1e4, -2e4, 64)), np.linspace(-1e4, -2e4, 64)),
        ("fc.weight.grad", [1, 2, -np.inf], [1, 2, -9500]),
        ("fc.weight.grad", [1, 2, -np.inf], [1, 2, np.finfo("f4").min]),
        ("fc.weight", [1, 2, -1e35], [1, 2, -9500]),
    ],
)
def test_a_large_negative_value_does_not_pass_for_the_references_mask(name, reference, candidate):
    assert ns.compare({name: np.float32(reference)}, {name: np.float32(candidate)}).verdict == "unsafe"


def test_an_output_may_be_masked_throughout_beside_others(scores):
    assert ns.trace(Chain(both=lambda x: (x, x.masked_fill(x < 100, -np.inf))), scores).verdict == "safe"


def test_kl_judges_a_logit_that_only_the_reference_masks(scores):
    def run(open_at):
        def logits(x):
            x = torch.cat([x[:, :5], torch.full_like(x[:, 5:], open_at)], 1)
            return {"logits": masked(x, -np.inf) if x.dtype == torch.float32 else x}

        return ns.trace(Chain(head=logits), scores)

    assert [run(-20).verdict, run(2).verdict] == ["safe", "unsafe"]
