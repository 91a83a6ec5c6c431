import json

import pytest
import transformers

import numstab_core as ns
from tests.models import tiny
from tests.pages.driving import fill, go_to, press, reloaded, text_of, visit


@pytest.fixture
def llama(tmp_path):
    tiny.saved(tmp_path / "llama", transformers.LlamaForCausalLM, **tiny.FOR_TEXT | {"initializer_range": 0.1})
    return tmp_path / "llama"


def form_for(kind, folder):
    return fill(
        visit("Compare"), compared=kind, diff__kind="Id or folder", diff__place=str(folder), diff__text="abc def"
    )


def test_two_models_are_run_and_the_form_comes_back_after_a_reload(llama, tmp_path):
    ns.convert(llama, tmp_path / "port", "fp32")
    config = json.loads((llama / "config.json").read_text())
    (tmp_path / "port/config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    app = reloaded(press(fill(form_for("Two models", llama), candidate=str(tmp_path / "port")), "Run both"), "Compare")
    assert "They first diverge at model.layers.0.mlp.act_fn" in text_of(app).replace("`", "")
    assert "Out of date" not in text_of(app)
    for page in ("Timeline", "Op_types", "Heatmaps", None):
        assert "port against llama" in text_of(go_to(app, page))


@pytest.mark.parametrize("way", ["attention", "batched", "cached"])
def test_a_model_agrees_with_itself(llama, way):
    app = press(fill(form_for("One model, two ways", llama), diff__itself=way), "Run both")
    assert "The candidate is safe. Only rounding sets them apart." in text_of(app)
