import copy

import pytest
import torch
import transformers

import numstab_core as ns
from tests.models.multimodal import ID, chat_batch, photos_in, saved
from tests.models.tiny import words


def test_a_vision_language_model_is_scored_on_its_text_and_writes_about_the_picture(tmp_path):
    model = saved(tmp_path / "model", "llava")
    other = saved(tmp_path / "other", "llava", lambda model: model.model.multi_modal_projector.linear_2.weight.mul_(-1))
    batches = [chat_batch(tmp_path / "model", "llava", [photo, "what"]) for photo in photos_in(tmp_path / "data", 2)]
    run = ns.diff(tmp_path / "model", tmp_path / "other", "what", data=tmp_path / "data")

    def text_rows(model):
        return torch.cat([model(**batch).logits[batch["input_ids"] != ID["<image>"]] for batch in batches]).double()

    log_p, log_q = text_rows(model).log_softmax(-1), text_rows(other).log_softmax(-1)
    assert run.details["output"]["kl"] == pytest.approx(float((log_p.exp() * (log_p - log_q)).sum(-1).mean()), rel=1e-4)
    length = batches[0]["input_ids"].shape[1]
    texts = [side.generate(**batches[0], max_new_tokens=24, do_sample=False)[0, length:] for side in (model, other)]
    parts_at = next(number for number, pair in enumerate(zip(*texts, strict=False), 1) if pair[0] != pair[1])
    assert run.details["output"]["metrics"]["greedy_parts_at"] == parts_at


def test_a_candidate_runs_with_its_own_processors_template(tmp_path):
    for name in ("model", "other"):
        saved(tmp_path / name, "gemma3")
    file = tmp_path / "other/chat_template.json"
    file.write_text(file.read_text().replace("<boi>", "<boi>!"))
    photos_in(tmp_path / "data", 1)
    assert ns.diff(tmp_path / "model", tmp_path / "other", data=tmp_path / "data").verdict != "safe"


def test_clip_is_judged_by_the_matches_that_change_over_all_batches(tmp_path):
    model = saved(tmp_path / "model", "clip")
    other = copy.deepcopy(model)
    saved(tmp_path / "other", "clip")
    other.visual_projection.weight += 0.1 * torch.randn(other.visual_projection.weight.shape)
    other.save_pretrained(tmp_path / "other")
    texts, photos = words(20), photos_in(tmp_path / "data", 12)
    run = ns.diff(tmp_path / "model", tmp_path / "other", texts, data=tmp_path / "data")

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    batch = processor(text=texts, images=photos, padding=True, return_tensors="pt")
    expected, actual = (side(**batch).logits_per_image / side.logit_scale.exp() for side in (model, other))
    for name, axis in (("changed_best_texts", 1), ("changed_best_pictures", 0)):
        lost = expected.amax(axis) - expected.gather(axis, actual.argmax(axis, keepdim=True)).flatten()
        assert 0 < run.details["output"]["metrics"][name] == pytest.approx(float((lost > 0.001).float().mean()))
    assert run.verdict == "unsafe"


def test_the_output_of_clip_that_is_ruined_is_named(tmp_path):
    saved(tmp_path, "clip", lambda model: model.text_model.encoder.layers[0].mlp.fc2.bias.add_(30_000))
    findings = " ".join(finding.message for finding in ns.trace(tmp_path).findings)
    assert "text_embeds" in findings
    assert "image_embeds" not in findings


def test_a_folder_that_was_quantised_on_text_alone_is_not_cleared_for_pictures(tmp_path):
    saved(tmp_path / "model", "llava")
    result = ns.quantize(tmp_path / "model", tmp_path / "out", "int8:channel", risky_kl=1, unsafe_kl=2)
    assert result.verdict == "risky"
    assert [check.name for check in result.checks if "text alone" in check.text] == ["Everything was read"]
