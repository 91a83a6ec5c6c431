"""Adapters, and configs that need more than a plain JSON reader."""

import json
import sys

import numpy as np
import peft
import pytest
import torch
import transformers

import numstab_core as ns
from tests.models.tiny import FOR_TEXT, SMALL, saved, tokenizer


@pytest.mark.parametrize("recipe", ["cast", "load"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_is_put_on_its_base(tmp_path, monkeypatch, recipe, options):
    monkeypatch.setattr("numstab_core.backends.torch.weights.lazy_tensors.FEWEST_LAZY_ELEMENTS", 0)
    saved(tmp_path / "base", transformers.LlamaForCausalLM, **FOR_TEXT)
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for trained in (parameter for parameter in tuned.parameters() if parameter.requires_grad):
        trained.data += 0.1 * torch.randn_like(trained)
    tuned.save_pretrained(tmp_path / "adapter")
    ids = tokenizer()("some words", return_tensors="pt").input_ids
    run = ns.trace(tmp_path / "adapter", "some words", recipe=recipe)
    with torch.no_grad():
        assert run.details["output"]["perplexity"]["reference"] == pytest.approx(
            float(tuned(ids, labels=ids).loss.exp()), 1e-4
        )
    assert (run.verdict, run.table["module"].str.contains("lora_B").any()) == ("safe", True)


def test_an_adapter_brings_its_own_head(tmp_path):
    saved(tmp_path / "base", transformers.BertModel, **FOR_TEXT)
    base = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        peak = float(tuned(**tokenizer()("some words", return_tensors="pt")).logits.abs().max())
    last = ns.trace(tmp_path / "adapter", "some words").table.iloc[-1]
    assert (last["shape"], last["peak"]) == ([1, 5], pytest.approx(peak, 0.02))


@pytest.mark.parametrize(
    ("file", "settings", "library"),
    [
        ("adapter_config.json", {"base_model_name_or_path": "BASE", "peft_type": "LORA"}, "peft"),
        ("config.json", {"architecture": "resnet18", "pretrained_cfg": {}}, "timm"),
        ("config.json", {"model_type": "detr", "backbone": "resnet50", "use_timm_backbone": True}, "timm"),
    ],
)
def test_a_missing_library_gives_the_command_that_installs_it(tmp_path, monkeypatch, file, settings, library):
    saved(tmp_path / "base", transformers.BertModel, **FOR_TEXT)
    (tmp_path / file).write_text(json.dumps(settings).replace("BASE", str(tmp_path / "base")))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ns.NumstabError, match=f"Run `pip install {library}`"):
        ns.trace(tmp_path)


def test_mamba_2_spells_infinity_as_an_object(tmp_path):
    settings = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8}
    saved(tmp_path, transformers.Mamba2ForCausalLM, **settings, num_hidden_layers=2, vocab_size=FOR_TEXT["vocab_size"])
    assert '"__float__": "Infinity"' in (tmp_path / "config.json").read_text()
    assert ns.trace(tmp_path, "some words").verdict == "safe"


def test_attention_runs_fused_as_it_is_loaded_and_the_blame_looks_inside(tmp_path):
    def large_scores(model):
        for layer in (model.encoder.layer[0].attention.self.query, model.encoder.layer[0].attention.self.key):
            layer.weight *= 0.001
            layer.bias += 128  # so each score is 16 * 128**2 / sqrt(16), past fp16's largest value

    saved(tmp_path, transformers.BertModel, large_scores, **FOR_TEXT)
    run = ns.trace(tmp_path, "some words")
    assert "overflow" not in [finding.kind for finding in run.findings]
    assert "scores reach 65,5" in next(f.message for f in run.findings if f.kind == "fused_attention")
    assert "queries or keys of fused attention" in run.findings[0].message
    model = transformers.BertModel.from_pretrained(tmp_path, attn_implementation="eager")
    assert ns.trace(model, tokenizer()("some words", return_tensors="pt")).findings[0].kind == "overflow"


def test_a_config_may_give_a_size_for_each_stage():
    config = transformers.SwinConfig(image_size=16, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2)
    assert ns.trace(transformers.SwinModel(config).eval(), torch.randn(1, 3, 16, 16)).verdict == "safe"


def test_a_model_of_two_media_asks_for_arrays_and_takes_them(tmp_path):
    saved(tmp_path, transformers.CLIPModel, text_config=FOR_TEXT, vision_config=SMALL | {"image_size": 32})
    with pytest.raises(ns.NumstabError, match=r"cannot make the inputs of a CLIPModel.*\.npz"):
        ns.trace(tmp_path)
    np.savez(tmp_path / "pair.npz", input_ids=np.ones((2, 5), "u2"), pixel_values=np.ones((2, 3, 32, 32), "f4"))
    assert ns.trace(tmp_path, data=tmp_path / "pair.npz").details["data"]["batches"] == 2
