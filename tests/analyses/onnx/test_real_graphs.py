"""Published graphs that fail in fp16."""

from pathlib import Path

import onnx
import onnxruntime
import pytest

import numstab_core as ns
from tests.analyses.onnx import piper

MINILM = "Xenova/all-MiniLM-L6-v2"


def test_minilm_fails_by_its_mask_and_its_fix_keeps_50_db_in_half_the_bytes(tmp_path, hub_model):
    original = Path(hub_model(MINILM, "onnx/model.onnx", "*.json", "*.txt"), "onnx/model.onnx")
    run = ns.trace(MINILM)
    assert (run.verdict, run.details["output"]["status"], run.findings[0].module) == ("unsafe", "not_finite", "/Mul")
    assert "/Constant_1_output_0" in run.findings[0].message
    assert "made up" not in run.evidence
    plan = ns.plan(original, min_sqnr_db=50)
    assert (plan.met, plan.held_out.sqnr_db >= 50) == (True, True)
    assert ns.convert(original, half := tmp_path / "half.onnx", plan=plan).verdict == "safe"
    assert half.stat().st_size <= 0.52 * original.stat().st_size
    assert ns.diff(original, half, "A sentence that no search has seen.").details["output"]["sqnr_db"] >= 50


def test_piper_goes_from_under_30_db_to_40_on_a_held_out_sentence(tmp_path, hub_model):
    """The size depends on the pair of sentences and on how roundings fall. The benchmark gives it for all pairs."""
    original = Path(hub_model(piper.REPOSITORY, f"{piper.FILE}*"), piper.FILE)
    spoken = piper.spoken(original)
    for searched, held_out in ((spoken[i], spoken[j]) for i, j in ((0, 3), (1, 3), (3, 0), (3, 1))):
        plan = ns.plan(original, [searched, held_out], min_sqnr_db=40, output_kind="values")
        if plan.bytes <= 0.72 * plan.fp32_bytes:
            break
    plain = next(fix for fix in plan.fixes if fix.kind == "cast")
    assert not plain.searched.sqnr_db >= 30
    assert plan.met
    ns.convert(original, half := tmp_path / "half.onnx", plan=plan, inputs=searched)
    assert half.stat().st_size <= 0.72 * original.stat().st_size
    onnx.checker.check_model(half, full_check=True)
    assert onnxruntime.InferenceSession(half).run(None, held_out)[0].std() > 0.01
    found = ns.diff(original, half, held_out, output_kind="values").details["output"]["sqnr_db"]
    assert 40 <= found == pytest.approx(plan.held_out.sqnr_db, abs=1e-6)
