"""Published graphs in fp16 and in 8 bits."""

import pydoc_data.topics
from pathlib import Path

import onnx
import onnxruntime
import transformers

import numstab_core as ns
from tests.analyses.onnx import piper
from tests.analyses.onnx.building import sqnr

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


def test_minilm_keeps_28_db_in_25_mb_on_other_texts_in_a_plain_session(tmp_path, hub_model):
    folder = hub_model(MINILM, "onnx/model.onnx", "*.json", "*.txt")
    original, out = Path(folder, "onnx/model.onnx"), tmp_path / "int8.onnx"
    result = ns.quantize(original, out, size="25MB")
    assert (result.met, result.verdict, out.stat().st_size <= 25e6) == (True, "safe", True)
    texts = [" ".join(topic.split()[10:35]) for topic in list(pydoc_data.topics.topics.values())[:16]]
    batch = dict(transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="np"))
    outputs = (onnxruntime.InferenceSession(path).run(None, batch)[0] for path in (original, out))
    assert sqnr(*(output[batch["attention_mask"] > 0] for output in outputs)) >= 28


def test_pipers_plan_on_eight_sentences_holds_on_nine_of_ten_others(tmp_path, hub_model):
    original = Path(hub_model(piper.REPOSITORY, f"{piper.FILE}*"), piper.FILE)
    spoken = piper.spoken(original)
    plan = ns.plan(original, spoken[:8], min_sqnr_db=40, output_kind="values")
    plain = next(fix for fix in plan.fixes if fix.kind == "cast")
    assert not plain.searched.sqnr_db >= 30
    assert plan.met
    ns.convert(original, half := tmp_path / "half.onnx", plan=plan, inputs=spoken[0])
    assert half.stat().st_size <= 0.9 * original.stat().st_size
    onnx.checker.check_model(half, full_check=True)
    assert onnxruntime.InferenceSession(half).run(None, spoken[8])[0].std() > 0.01
    assert sum(decibels >= 40 for decibels in piper.each_sqnr(original, half, spoken[8:])) >= 9
