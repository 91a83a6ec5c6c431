import numpy as np
import pytest
import torch
import transformers

import numstab_core as ns
from tests.pages.driving import press, settled, text_of, visit


def test_the_example_is_fixed_and_its_plan_opens_again_as_text():
    app = press(visit("Fix"), "Fix the example")
    plan = app.session_state["plan"]
    assert plan.met
    assert app.code[0].value == plan.code.strip()
    assert press(app, "cast fp16").code[0].value.endswith("return model.to(DTYPE)")
    app = visit("Fix")
    app.file_uploader(key="plan_file").upload("plan.json", plan.to_json().encode())
    assert "was not verified here" in settled(app).warning[0].value


def test_a_fix_starts_from_the_text_and_the_upload_that_were_run(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=28, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    letters = {letter: index for index, letter in enumerate("#abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(letters, []).save_pretrained(tmp_path)
    app = visit("Model_run")
    for path in tmp_path.iterdir():
        app.file_uploader[0].upload(path.name, path.read_bytes())
    app.text_area[0].set_value("one\ntwo")
    app = press(settled(press(app, "Run").switch_page("pages/Fix.py")), "Fix what is open")
    assert "Searched on 4 batches" in text_of(app)
    assert "your text, then built-in sentences" in text_of(app)


@pytest.fixture
def dump(tmp_path):
    random = np.random.default_rng(0)
    sizes = {"a.weight": 1, "b.weight": 1e6}
    np.savez(tmp_path / "x.npz", **{n: random.normal(0, size, (100, 250)).astype("f4") for n, size in sizes.items()})
    return tmp_path / "x.npz"


def formats_in(app):
    return dict(app.dataframe[0].value[["name", "format"]].to_numpy())


def test_the_mix_follows_the_budget_and_the_pins(dump):
    app = visit("Trade_offs", source=dump, min_sqnr_db=50)
    assert "predicts harm to the output poorly" in text_of(app)
    assert formats_in(app) == {"a.weight": "fp16", "b.weight": "bf16"}
    assert "100 kB, 50.0% of today's size, with a weight SQNR of 58." in text_of(app)  # half at 55.6 dB, half far above
    app.text_area(key="pins").set_value("a.* = keep")
    assert "150 kB, 75.0%" in text_of(settled(app))
    app.text_area(key="pins").set_value("b.weight = fp16")
    assert "it overflows" in settled(app).error[0].value
    assert "No mix fits 20 kB" in text_of(visit("Trade_offs", source=dump, budget="size", size=10))


def test_the_converted_file_holds_the_mix_and_mxfp4_is_only_analysed(dump):
    app = press(visit("Trade_offs", source=dump, min_sqnr_db=50), "Convert to safetensors")
    written = ns.scan(app.session_state["converted"][1].file, ["fp32"]).table
    assert dict(written[["name", "dtype"]].to_numpy()) == formats_in(app)
    assert "but not write it" in visit("Trade_offs", source=dump, budget="one format", only="mxfp4").info[0].value


def test_a_model_that_can_be_run_is_weighed_at_its_output_and_measured():
    app = visit("Trade_offs", source="example:transformer")
    assert "an estimated KL" in text_of(app)
    assert "Measured by running the model: KL" in text_of(press(app, "Measure this mix"))
    assert 1e-3 / 3 < app.session_state["measured"][1].kl < 1e-3 * 3  # the budget


def test_saved_results_offer_the_formats_that_they_hold(dump):
    ns.scan(dump, ["bf16", "int8:channel"]).save(saved := dump.with_suffix(".numstab"))
    app = visit("Trade_offs", source=saved)
    assert set(formats_in(app).values()) == {"bf16"}


@pytest.mark.parametrize("page", [None, "Timeline", "Op_types", "Heatmaps"])
def test_every_view_draws_a_scaled_format(page, dump):
    app = visit(page, source=dump, formats="nvfp4", tensor="a.weight")
    assert list(app.session_state["view"][1].verdicts) == ["nvfp4"]
    assert app.get("plotly_chart")
