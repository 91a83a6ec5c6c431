"""A verdict does not hang on what an output is called."""

import pytest
import torch
import torch.nn.functional as F

import numstab_core as ns
from tests.models.failures import Chain

X = torch.randn(4, 32, 50, generator=torch.manual_seed(0))


def offset(wrap):
    """As GPT-2's logits are, which bf16 rounds at 55 dB, and by a quarter."""
    return Chain(head=lambda x: x - 100, wrap=wrap)


@pytest.mark.parametrize("wrap", [lambda z: z, lambda z: [z], lambda z: {"scores": z}, lambda z: (z * 0 + 1, z)])
def test_logits_by_any_name_get_the_same_verdict_and_blame_and_it_is_said(wrap):
    named, run = (ns.trace(offset(each), X, "bf16") for each in (lambda z: {"logits": z}, wrap))
    assert (named.verdict, run.verdict) == ("risky", "risky")
    assert run.details["output"]["kl"] == pytest.approx(named.details["output"]["kl"])
    assert [(f.kind, f.module) for f in run.findings] == [(named.findings[0].kind, "head"), ("read_as_logits", "")]
    assert "could be logits" in run.evidence
    assert not next(
        fix for fix in ns.plan(offset(wrap), X, "bf16").fixes if (fix.kind, fix.format) == ("cast", "bf16")
    ).met


def test_the_caller_can_say_what_it_is():
    runs = {
        kind: ns.trace(Chain(head=lambda x: x * 25), X, "bf16", output_kind=kind, risky_kl=1e-4)
        for kind in ("logits", "values")
    }
    assert [run.verdict for run in runs.values()] == ["risky", "safe"]
    assert not any("could be logits" in run.evidence for run in runs.values())
    assert ns.trace(offset(lambda z: {"logits": z}), X, "bf16", output_kind="values").details["output"]["kl"] is None
    scores = ns.trace(offset(lambda z: z[..., 0]), X, "bf16", output_kind="scores")
    assert "task_measure" in [finding.kind for finding in scores.findings]
    with pytest.raises(ns.NumstabError, match="output_kind must be one of logits, values"):
        ns.trace(offset(lambda z: z), X, output_kind="logit")


def test_a_metric_counts_by_how_far_it_moves_from_the_references_own():
    def centred_cosine(reference, candidate):
        return F.cosine_similarity(reference.add_(100).flatten(), candidate.add_(100).flatten(), 0)

    expected = float(centred_cosine(X - 100, (X.bfloat16() - 100).float()))
    runs = [
        ns.trace(offset(lambda z: z), X, "bf16", metric=centred_cosine, risky_metric=limit, risky_sqnr_db=10)
        for limit in (0.005, 0.05)
    ]
    assert runs[0].details["output"]["metrics"]["metric"] == pytest.approx(expected)
    assert [run.verdict for run in runs] == ["risky", "safe"]
    assert ns.trace(offset(lambda z: z), X, metric=lambda x, y: (-(x - y).abs().max()).sqrt()).verdict == "unsafe"
    with pytest.raises(ns.NumstabError, match="gives inf for the reference against itself"):
        ns.trace(offset(lambda z: z), X, metric=lambda x, y: 1 / (x - y).norm())
    with pytest.raises(ns.NumstabError, match="must give one number"):
        ns.trace(offset(lambda z: z), X, metric=torch.sub)


@pytest.mark.parametrize("wrap", [lambda z: z, lambda z: {"logits": z}])
def test_a_segmentations_classes_are_its_second_axis(wrap):
    x = torch.randn(40, 5, 1, 1, generator=torch.manual_seed(0)).expand(40, 5, 8, 8)  # nothing varies along a row
    p, q = ((x.to(dtype) - 100).double().log_softmax(1) for dtype in (torch.float32, torch.bfloat16))
    run = ns.trace(offset(wrap), x, "bf16")
    assert (run.verdict != "safe", run.details["output"]["kl"]) == (
        True,
        pytest.approx(float((p.exp() * (p - q)).sum(1).mean())),
    )
