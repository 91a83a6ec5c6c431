"""Each task's measures, against the same model run by plain torch in both types."""

import copy
import itertools
import json
import math

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from scipy.optimize import linear_sum_assignment

import numstab_core as ns
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.engine.precision import expand_recipe
from numstab_core.models.tasks.speech import word_error
from tests.models.tiny import FOR_TEXT, SMALL, lines, saved, tokenizer, words


def both(model, batches):
    """Its outputs in fp32 and in bf16. A CPU's own kernels would sum in another order, and tip other near ties."""
    low = copy.deepcopy(model).bfloat16()
    with UnderPrecision(expand_recipe("cast", "bf16"), torch.device("cpu")).watching(low):
        narrow = [
            low(**{k: v.bfloat16() if v.is_floating_point() else v for k, v in batch.items()}) for batch in batches
        ]
    return [model(**batch) for batch in batches], narrow


def encoded(texts, seconds=None):
    return [
        dict(tokenizer()(*pair, return_tensors="pt"))
        for pair in zip(texts, seconds or [None] * len(texts), strict=True)
    ]


def output_of(folder, data):
    run = ns.trace(folder, format="bf16", data=data)
    return run, run.details["output"]


def test_generation_goes_through_the_chat_template_and_gives_perplexity_the_tail_and_the_tokens(tmp_path):
    saved(folder := tmp_path / "model", transformers.LlamaForCausalLM, **FOR_TEXT, eos_token_id=None)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}[CLS]{{ m.content }}[SEP]{% endfor %}[MASK]")
    model, texts = transformers.LlamaForCausalLM.from_pretrained(folder).requires_grad_(False), words(8)
    ids = [
        tokenizer()(f"[CLS]{text}[SEP][MASK]", add_special_tokens=False, return_tensors="pt").input_ids
        for text in texts
    ]
    sides = both(model, [{"input_ids": each, "labels": each} for each in ids])
    p, q = (torch.cat([output.logits[0] for output in side]).double().log_softmax(-1) for side in sides)
    kl = F.kl_div(q, p, reduction="none", log_target=True).sum(-1)
    run, output = output_of(folder, lines(tmp_path / "prompts.txt", texts))
    assert (output["tokens"], output["kl_p99"]) == (len(kl), pytest.approx(float(kl.quantile(0.99)), 1e-3))
    perplexities = [math.exp(np.mean([float(each.loss) for each in side])) for side in sides]
    assert list(output["perplexity"].values()) == pytest.approx(perplexities, 1e-4)
    moved, (batch, place) = run.details["data"]["moved"][0], divmod(int(kl.argmax()), ids[0].shape[1])
    assert (moved["batch"], moved["position"]) == (batch + 1, place + 1)
    assert moved["context"].endswith(tokenizer().decode(ids[batch][0, place]).removeprefix("##"))
    assert moved["reference"] == tokenizer().decode([int(p[kl.argmax()].argmax())])
    written = model.generate(ids[0], max_new_tokens=24, do_sample=False)[0, ids[0].shape[1] :]
    assert run.details["generated"]["reference"] == tokenizer().decode(written, skip_special_tokens=True)
    assert "chat template" in run.evidence


def test_greedy_text_parts_at_the_first_token_that_the_format_chooses_otherwise(tmp_path):
    def near_tie(model):  # 1 + 2**-10 is 1 in bf16, and a tie goes to the first
        model.lm_head.weight[:] = 0
        model.model.norm.weight[1:] = 0
        model.lm_head.weight[[10, 11, 12, 13], 0] = torch.tensor([1, 1 + 2**-10, -1, -1 - 2**-10])

    saved(tmp_path, transformers.LlamaForCausalLM, near_tie, **FOR_TEXT, eos_token_id=None)
    assert ns.trace(tmp_path, "abc", "bf16").details["output"]["metrics"]["greedy_parts_at"] == 1


@pytest.mark.parametrize("kind", [transformers.BertForSequenceClassification, transformers.BertForTokenClassification])
def test_changed_labels_count_though_the_kl_is_small(tmp_path, kind):
    def undecided(model):
        model.classifier.weight *= 0.01
        model.classifier.bias += 2

    model, texts = saved(tmp_path / "model", kind, undecided, **FOR_TEXT, num_labels=9), words(60)
    x, y = (torch.cat([output.logits.argmax(-1).flatten() for output in side]) for side in both(model, encoded(texts)))
    run, output = output_of(tmp_path / "model", lines(tmp_path / "texts.txt", texts))
    assert output["metrics"] == {"changed_labels": pytest.approx(float((x != y).double().mean()))}
    assert (output["kl"] < 1e-4, run.verdict != "safe", run.findings[0].kind) == (True, True, "task_measure")


@pytest.mark.parametrize(
    ("mode", "pool"),
    [("cls_token", lambda h: h[0]), ("mean_tokens", lambda h: h.mean(0)), ("max_tokens", lambda h: h.amax(0))],
)
def test_embeddings_are_pooled_as_their_own_config_says(tmp_path, mode, pool):
    model, texts = saved(folder := tmp_path / "model", transformers.BertModel, **FOR_TEXT), words(40, length=8)
    steps = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in (("", "Transformer"), ("1_Pooling", "Pooling"))
    ]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_lasttoken": False})
    )
    x, y = (
        F.normalize(torch.stack([pool(o.last_hidden_state[0].double()) for o in side]))
        for side in both(model, encoded(texts))
    )
    nearest = [(each @ each.T).fill_diagonal_(-1).argmax(1) for each in (x, y)]
    cosines, changed = (x * y).sum(1), (nearest[0] != nearest[1]).double().mean()
    expected = {"cosine": cosines.mean(), "lowest_cosine": cosines.min(), "changed_neighbours": changed}
    found = output_of(folder, lines(tmp_path / "texts.txt", texts))[1]["metrics"]
    assert [found[name] for name in expected] == pytest.approx(list(map(float, expected.values())))
    (folder / "modules.json").write_text(json.dumps([*steps, {"path": "2_Dense", "type": "models.Dense"}]))
    assert "Dense step was not measured" in ns.trace(folder, "abc").findings[0].message


def test_a_rerankers_scores_that_collapse_are_not_safe_at_any_sqnr_and_a_plan_mends_them(tmp_path):
    def crowded(model):
        model.classifier.weight *= 0.3
        model.classifier.bias -= 11

    settings = FOR_TEXT | {"initializer_range": 0.2, "num_labels": 1}
    model = saved(folder := tmp_path / "model", transformers.BertForSequenceClassification, crowded, **settings)
    queries, passages = words(50), words(50, 1)
    x, y = ([float(output.logits) for output in side] for side in both(model, encoded(queries, passages)))
    signs = [np.sign((x[i] - x[j]) * (y[i] - y[j])) for i, j in itertools.combinations(range(50), 2)]
    data = lines(tmp_path / "pairs.csv", ["Query,Passage", *map(",".join, zip(queries, passages, strict=True))])
    run, output = output_of(folder, data)
    expected = [1 - signs.count(-1) / len(signs), signs.count(0) / len(signs), len(set(y)), 50]
    assert list(output["metrics"].values())[:4] == pytest.approx(expected)
    assert (output["sqnr_db"] > 45, run.verdict, run.checks[-1].status) == (True, "unsafe", "failed")
    plan = ns.plan(folder, format="bf16", data=data)
    cast = next(fix for fix in plan.fixes if (fix.kind, fix.format) == ("cast", "bf16"))
    assert (plan.met, cast.met, "now equal" in str(cast.searched)) == (True, False, True)


def test_question_answering_counts_changed_spans_and_needs_pairs(tmp_path):
    def undecided(model):
        model.qa_outputs.weight *= 0.02
        model.qa_outputs.bias += 4

    model = saved(folder := tmp_path / "model", transformers.BertForQuestionAnswering, undecided, **FOR_TEXT)
    questions, contexts = words(30, length=2), words(30, 1)

    def span(output):
        start, end = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        return max(itertools.combinations_with_replacement(range(len(start)), 2), key=lambda s: start[s[0]] + end[s[1]])

    changed = np.mean([span(x) != span(y) for x, y in zip(*both(model, encoded(questions, contexts)), strict=True)])
    run, output = output_of(
        folder, lines(tmp_path / "pairs.txt", map("\t".join, zip(questions, contexts, strict=True)))
    )
    assert (output["metrics"], run.verdict != "safe") == ({"changed_spans": pytest.approx(changed)}, True)
    assert ns.trace(folder, [("who", "abc did"), ("when", "at ten it was")]).details["output"]["tokens"] == 4
    with pytest.raises(ns.NumstabError, match="this model takes a pair"):
        ns.trace(folder, "who")


@pytest.mark.parametrize(
    ("heard", "edits"),
    [("The cat sat, on the mat!", 0), ("the cat on the mat", 1), ("a cat sat down on mat", 3), ("", 6)],
)
def test_word_error_is_the_edit_distance_over_the_references_words(heard, edits):
    assert word_error(["the cat sat on the mat", "go on"], [heard, "go on"])["word_error"].value == edits / 8


def test_whisper_transcribes_the_built_in_speech_from_a_stereo_file_at_another_rate(hub_model, tmp_path):
    samples, rate = soundfile.read(ns.__path__[0] + "/models/inputs/speech/2_numbers.ogg")
    soundfile.write(tmp_path / "clip.flac", np.repeat(samples, 3)[:, None].repeat(2, 1), 3 * rate)
    run = ns.trace(hub_model("openai/whisper-tiny"), data=tmp_path)
    assert (run.verdict, run.details["output"]["metrics"]) == ("safe", {"word_error": 0})
    assert "in the morning" in run.details["generated"]["reference"]


def test_ctc_is_traced_without_the_weight_that_only_training_uses(tmp_path):
    settings = SMALL | {
        "conv_dim": [8] * 7,
        "num_conv_pos_embedding_groups": 2,
        "vocab_size": 6,
        "initializer_range": 0.2,
    }
    model = saved(
        folder := tmp_path / "model", transformers.Wav2Vec2ForCTC, lambda m: m.lm_head.bias.add_(30), **settings
    )
    model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if "masked_spec" not in k})
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(["<pad>", "|", *"ABCD"])}))
    (letters := transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")).save_pretrained(folder)
    (extractor := transformers.Wav2Vec2FeatureExtractor()).save_pretrained(folder)
    noise = np.random.default_rng(0).uniform(-1, 1, 64_000).astype("f4")
    soundfile.write(tmp_path / "noise.wav", noise, 16_000, "FLOAT")
    sides = both(model, [dict(extractor(noise, sampling_rate=16_000, return_tensors="pt"))])
    expected = word_error(*(letters.batch_decode(output.logits.argmax(-1)) for (output,) in sides))["word_error"].value
    run, output = output_of(folder, tmp_path / "noise.wav")
    assert output["metrics"]["word_error"] == expected > 0
    assert [(entry.name, entry.unread) for entry in run.skipped] == [("wav2vec2.masked_spec_embed", 0)]


def test_detection_matches_boxes_and_counts_the_lost_and_the_new(tmp_path):
    def sure_but_fragile(model):
        model.vit.embeddings.detection_tokens.normal_()
        last = model.class_labels_classifier.layers[-1]
        last.weight *= 0.3
        last.bias += torch.tensor([250, 250, 240]) - model(torch.zeros(1, 3, 32, 32)).logits[0].mean(0)

    settings = SMALL | {"image_size": [32, 32], "num_labels": 2, "num_detection_tokens": 60, "initializer_range": 0.25}
    model = saved(folder := tmp_path / "model", transformers.YolosForObjectDetection, sure_but_fragile, **settings)
    (processor := transformers.YolosImageProcessorPil(size={"height": 32, "width": 32})).save_pretrained(folder)
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    picture.save(tmp_path / "noise.png")
    sides = both(model, [{"pixel_values": processor(picture, return_tensors="pt").pixel_values}])
    wide = [type(o)(logits=o.logits.float(), pred_boxes=o.pred_boxes.float()) for (o,) in sides]

    def overlaps(shown, other):
        a, b = (processor.post_process_object_detection(*each)[0] for each in ((shown, 0.5), (other, 0.45)))
        x, y = a["boxes"][:, None], b["boxes"][None]
        shared = (x[..., 2:].minimum(y[..., 2:]) - x[..., :2].maximum(y[..., :2])).clamp(0).prod(-1)
        iou = shared / (sum((z[..., 2:] - z[..., :2]).prod(-1) for z in (x, y)) - shared)
        iou = (iou * (iou >= 0.5) * (a["labels"][:, None] == b["labels"])).numpy()
        matched = iou[linear_sum_assignment(-iou)]
        return matched[matched > 0], len(iou)

    (kept, boxes), (known, shown) = overlaps(*wide), overlaps(*wide[::-1])
    run, output = output_of(folder, tmp_path / "noise.png")
    expected = {"boxes": boxes, "lost_boxes": 1 - len(kept) / boxes, "new_boxes": 1 - len(known) / shown}
    expected["box_iou"] = kept.mean()
    assert {name: output["metrics"][name] for name in expected} == pytest.approx(expected, abs=0.05)
    assert (expected["lost_boxes"] > 0.05, run.verdict != "safe") == (True, True)
