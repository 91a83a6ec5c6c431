"""A verdict or a plan says what it could not make sure of."""

import pytest
import torch
from torch import nn

import numstab_core as ns
from numstab_core.analyses.plan import module_search
from numstab_core.backends.torch import memory, torch_model
from tests.analyses.onnx.building import normal, rms_norm, written
from tests.models.failures import Chain

BATCHES = [torch.from_numpy(normal(8, 16, seed=seed)) for seed in range(2)]


def silently_zero():
    """The square of 1e20 is infinite in fp32 and in bf16, so both give zero, where the true result is near 1."""
    return Chain(norm=lambda x: (x := x * 1e20) * x.pow(2).mean(-1, keepdim=True).rsqrt() + 1)


@pytest.fixture
def no_room_for_fp64(monkeypatch):
    def forecast(label, model, batches, effort):
        if effort.reference.name == "fp64":
            raise ns.NumstabError("It does not fit.")
        return memory.checked_forecast(label, model, batches, effort)

    monkeypatch.setattr(torch_model, "checked_forecast", forecast)


def test_a_reference_that_overflows_holds_a_trace_at_risky_if_fp64_does_not_fit(no_room_for_fp64):
    run = ns.trace(silently_zero(), BATCHES, "bf16")
    assert (run.verdict, run.findings[0].module, run.findings[0].op) == ("risky", "norm", "pow")
    assert run.findings[0].message.endswith("Checking that in fp64 failed: It does not fit.")


def test_a_plan_is_verified_against_fp64_if_fp32_overflows():
    wrong = ns.plan(silently_zero(), BATCHES, "bf16")
    harmless = ns.plan(Chain(gate=lambda x: 1 / (1 + (x * 0 + 100).exp()) + x), BATCHES, "bf16")
    assert (wrong.met, wrong.held_out.sqnr_db < 10, harmless.held_out.sqnr_db > 40) == (False, True, True)
    assert all("so the fixes were verified against fp64" in each.evidence for each in (wrong, harmless))


def test_no_fix_passes_against_a_reference_that_overflows_if_fp64_does_not_fit(no_room_for_fp64):
    found = ns.plan(silently_zero(), BATCHES, "bf16")
    assert not any(fix.met for fix in found.fixes)
    assert "overflows in the fp32 reference too" in found.evidence


@pytest.mark.parametrize(("runs", "words"), [(1, "ran out of runs"), (40, "nothing that the search then took back")])
def test_a_search_that_runs_out_of_runs_does_not_claim_to_have_tried_everything(runs, words, monkeypatch):
    monkeypatch.setattr(module_search, "_IN_ASKED_FORMAT", module_search._RunLimits(0, 0, runs))
    torch.manual_seed(0)
    found = ns.plan(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), BATCHES, min_sqnr_db=120)
    assert (found.met, words in found.evidence) == (False, True)


@pytest.mark.parametrize(("batches", "is_said"), [(2, True), (4, True), (8, False)])
def test_a_plan_says_when_few_inputs_were_held_out(batches, is_said):
    torch.manual_seed(0)
    found = ns.plan(torch.nn.Linear(16, 16), list(torch.randn(batches, 4, 16)), output_kind="values")
    assert (found.met, "may fail on the next input" in found.evidence) == (True, is_said)


def test_a_safe_graph_is_not_told_to_change(tmp_path):
    path = written(tmp_path / "m.onnx", "g (float[8, 16] x) => (float[8, 16] y) { y = Tanh(x) }")
    run = ns.trace(path, {"x": normal(8, 16)})
    assert (run.verdict, [finding.advice.endswith("needs no fix.") for finding in run.findings]) == ("safe", [True])


@pytest.mark.parametrize("analysis", [ns.trace, ns.plan])
def test_an_empty_batch_is_named(analysis, tmp_path):
    with pytest.raises(ns.NumstabError, match=r"In batch 2, x is empty: its shape is \[0, 16\]"):
        analysis(rms_norm(tmp_path / "m.onnx", 1), [{"x": normal(2, 16)}, {"x": normal(0, 16)}])
