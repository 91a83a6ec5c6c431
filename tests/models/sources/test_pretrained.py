"""Real models, against plain runs of transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import numstab_core as ns

SOURCE = "translate English to German: The house is wonderful and the weather is nice today."
TARGET = "Das Haus ist wunderbar und das Wetter ist heute schön."


def plain_sqnr(kind, folder, inputs, dtype, cast=True):
    with torch.no_grad():
        model = kind.from_pretrained(folder, dtype=torch.float32)
        x = model(**inputs).logits.double()
        model = model.to(dtype) if cast else kind.from_pretrained(folder, dtype=dtype)
        return float(10 * (x.square().sum() / (x - model(**inputs).logits).square().sum()).log10())


def test_flan_t5_is_silently_damaged_by_a_cast_and_fine_when_loaded(hub_model):
    folder = hub_model("google/flan-t5-small")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(SOURCE, text_target=TARGET, return_tensors="pt")
    runs = {r: ns.trace("google/flan-t5-small", SOURCE, "fp16", r, target=TARGET) for r in ("cast", "load", "autocast")}
    assert [run.verdict for run in runs.values()] == ["unsafe", "safe", "unsafe"]
    for recipe in ("cast", "autocast"):
        assert [(f.kind, f.module) for f in runs[recipe].findings[:2]] == [
            ("overflow", f"encoder.block.{block}.layer.1.DenseReluDense.wo") for block in (6, 7)
        ]
    for recipe in ("cast", "load"):
        expected = plain_sqnr(transformers.T5ForConditionalGeneration, folder, inputs, torch.float16, recipe == "cast")
        assert runs[recipe].details["output"]["sqnr_db"] == pytest.approx(expected, abs=3)  # CPUs differ in fp16


def test_t5_small_has_no_overflow_in_a_padded_batch(hub_model):
    run = ns.trace(hub_model("google-t5/t5-small"), [SOURCE, "translate English to French: Yes."])
    assert (run.verdict, run.table["overflow"].sum()) == ("safe", 0)
    assert run.details["output"]["sqnr_db"] > 60


def test_distilgpt2_in_bf16_is_the_fault_of_its_head(hub_model):
    folder, text = (
        hub_model("distilbert/distilgpt2"),
        "Rounding errors can accumulate in deep neural networks, they say.",
    )
    run = ns.trace(folder, text, "bf16")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    assert run.findings[0].module == "lm_head"
    assert run.table.query("module == 'lm_head'")["share"].sum() > 0.9
    expected = plain_sqnr(transformers.GPT2LMHeadModel, folder, inputs, torch.bfloat16)
    assert run.details["output"]["sqnr_db"] == pytest.approx(expected, abs=2)


@pytest.fixture
def tiny(tmp_path):
    def save(kind, config):
        torch.manual_seed(0)
        kind(config).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def test_an_encoder_without_a_tokenizer_runs_on_random_ids_and_says_so(tiny):
    folder = tiny(transformers.BertModel, transformers.BertConfig(vocab_size=50, **SMALL))
    run = ns.trace(folder, recipe="load", backward=True)
    assert (run.verdict, run.details["output"]["kl"]) == ("safe", None)
    assert "random token ids" in run.evidence
    with pytest.raises(ns.NumstabError, match="no tokenizer files"):
        ns.trace(folder, "Some text")


def test_a_vision_model_takes_an_image_or_a_tensor(tiny, tmp_path):
    folder = tiny(transformers.ViTForImageClassification, transformers.ViTConfig(image_size=32, **SMALL))
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    Image.linear_gradient("L").save(tmp_path / "grey.png")
    np.save(tmp_path / "bright.npy", np.full((3, 32, 32), 1e6, np.float32))
    assert ns.trace(folder, image=tmp_path / "grey.png").verdict == "safe"
    assert ns.trace(folder, image=tmp_path / "bright.npy").findings[0].kind == "overflow"
    with pytest.raises(ns.NumstabError, match=r"^config\.json cannot be read as a picture"):
        ns.trace(folder, image=folder / "config.json")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "trap.Config"}}, "never runs a model's own code"),
        ({"num_hidden_layers": 2}, "weights do not fit its config"),
        ({"hidden_size": 2**20}, r"parameters\. Running it takes at least [\d.]+ TB"),
        ({"num_hidden_layers": 10**9}, "limit"),
        ({"hidden_size": 15}, "cannot be built"),
    ],
)
def test_a_model_that_cannot_be_built_says_why_and_runs_no_code(tiny, changes, cause):
    folder = tiny(transformers.BertModel, transformers.BertConfig(vocab_size=50, **SMALL))
    (folder / "trap.py").write_text(f"open({str(folder / 'sprung')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    with pytest.raises(ns.NumstabError, match=cause):
        ns.trace(folder)
    assert not (folder / "sprung").exists()


def test_a_model_whose_head_cannot_be_built_is_never_safe(tiny):
    folder = tiny(transformers.BertForSequenceClassification, transformers.BertConfig(vocab_size=50, **SMALL))
    config = folder / "config.json"
    config.write_text(config.read_text().replace("BertForSequenceClassification", "BertForMyTask"))
    run = ns.trace(folder)
    assert (run.verdict, run.coverage.values - run.coverage.measured) == ("risky", 16 * 2 + 2)
    assert "no class BertForMyTask" in run.findings[0].message
    with pytest.raises(ns.NumstabError, match="no class BertForMyTask"):
        ns.plan(folder)


def test_text_that_does_not_fit_and_an_unreachable_hub(tiny, hub_model, monkeypatch):
    folder = tiny(transformers.GPT2LMHeadModel, transformers.GPT2Config(n_positions=8, n_embd=8, n_layer=1, n_head=1))
    shutil.copy(f"{hub_model('distilbert/distilgpt2')}/tokenizer.json", folder)
    with pytest.raises(ns.NumstabError, match="has 9 tokens, and the limit for this model is 8"):
        ns.trace(folder, " a" * 9)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ns.NumstabError, match="could not be fetched"):
        ns.trace("some/model")
