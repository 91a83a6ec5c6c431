import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import numstab_core as ns
from tests.gguf_files import tiny_models
from tests.models import tiny
from tests.pages.driving import (
    EXAMPLE,
    address_of,
    click,
    fill,
    go_to,
    opened,
    press,
    settled,
    tab_of,
    text_of,
    tiny_gpt2,
    visit,
)


@pytest.fixture
def dump(tmp_path):
    random = np.random.default_rng(0)
    sizes = {"a.weight": 1, "b.weight": 1e6}
    np.savez(tmp_path / "x.npz", **{n: random.normal(0, size, (100, 250)).astype("f4") for n, size in sizes.items()})
    return tmp_path / "x.npz"


OWN = "my own loader"


def formats_in(app):
    formats = dict(app.dataframe[0].value[["Name", "Format"]].to_numpy())
    return {name: format for name, format in formats.items() if name != "everything else"}


def converted_file(app):
    (file,) = tab_of(app).service.access.paths(tab_of(app).answer().converted.file)
    return file


def test_the_mix_follows_the_budget_and_the_pins(dump):
    app = visit("Trade_offs", source=dump, runtime=OWN, min_sqnr_db=50)
    assert "predicts harm to the output poorly" in text_of(app)
    assert formats_in(app) == {"a.weight": "fp16", "b.weight": "bf16"}
    assert "101 kB, from 200 kB, with a weight SQNR of 58." in text_of(app)  # half at 55.6 dB, half far above
    assert "151 kB" in text_of(fill(app, pins="a.* = keep"))
    app = visit("Trade_offs", source=dump, budget="size", mb=0.02)
    assert "No mix meets 20 kB" in text_of(app)
    assert next(button for button in app.button if button.label == "Convert to safetensors").disabled


def test_a_runtime_offers_only_the_formats_that_are_written_for_it(dump):
    app = visit("Trade_offs", source=dump, pins="a.weight = fp8_e4m3:channel")
    assert (app.get_by_key("runtime").options, app.multiselect(key="mix").options) == (
        ["plain PyTorch", OWN],
        ["fp16", "bf16"],
    )
    assert "is not written for plain PyTorch" in app.error[0].value


@pytest.mark.parametrize(("runtime", "megabytes"), [("plain PyTorch", 0.5), (OWN, 0.35)])
def test_the_file_is_within_the_budget_with_its_tied_weights_and_integers(runtime, megabytes, tmp_path):
    tied, other = torch.randn(2, 200, 250).clone().unbind()
    torch.save(
        {
            "embed.weight": (tied := tied.clone()),
            "head.weight": tied,
            "fc.weight": other.clone(),
            "ids": torch.arange(10_000),
        },
        path := tmp_path / "m.pt",
    )
    app = press(
        visit("Trade_offs", source=path, runtime=runtime, budget="size", mb=megabytes), "Convert to safetensors"
    )
    size = converted_file(app).stat().st_size
    assert (
        0.99 * app.dataframe[0].value["Bytes"].sum() < size <= app.dataframe[0].value["Bytes"].sum() <= 1e6 * megabytes
    )


def test_a_model_s_folder_is_written_as_the_table_has_it_and_within_the_budget(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    tiny.saved(tmp_path, transformers.LlamaForCausalLM, **tiny.FOR_TEXT | sizes)
    choices = {"basis": "weights", "budget": "size", "pins": "model.embed_tokens.weight = fp8_e4m3:channel"}
    budget = 0.35 * (tmp_path / "model.safetensors").stat().st_size
    app = press(visit("Trade_offs", source=tmp_path, runtime=OWN, mb=budget / 1e6, **choices), "Convert to safetensors")
    types = {
        "fp8_e4m3:channel": torch.float8_e4m3fn,
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "keep": torch.float32,
    }
    written = load_file(converted_file(app))
    assert {name: written[name].dtype for name in formats_in(app)} == {
        name: types[format] for name, format in formats_in(app).items()
    }
    assert written["model.embed_tokens.weight"].dtype == torch.float8_e4m3fn
    assert converted_file(app).stat().st_size <= budget


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ("b.weight = fp16", "it overflows"),
        ("c.weight = fp16", "No tensor is called c.weight"),
        ("a.weight fp16", "name or a pattern, then"),
        ("a.weight = fp17", "fp17"),
        ("b.* = fp16", "puts nothing in fp16"),
        ("a.* = fp16\na.* = bf16", "has no effect"),
    ],
)
def test_a_pin_that_cannot_hold_says_so_beside_the_table_of_names(dump, pins, message):
    app = visit("Trade_offs", source=dump, runtime=OWN, min_sqnr_db=50, pins=pins)
    assert [message in error.value for error in app.error] == [True]
    assert set(formats_in(app)) == {"a.weight", "b.weight"}


def test_the_placeholder_is_a_valid_pin(dump):
    app = visit("Trade_offs", source=dump, runtime=OWN, min_sqnr_db=50)
    app = fill(app, pins=app.text_area(key="pins").placeholder)
    assert (len(app.error), "keep" in formats_in(app).values()) == (0, True)


def test_pins_and_prompts_stay_with_their_model(tmp_path):
    tiny_gpt2(tmp_path)
    app = fill(visit("Trade_offs", source=EXAMPLE), pins="lm_head.weight = keep", weigh__text="MINE")
    assert app.warning[0].value.startswith("Out of date")
    first = tab_of(press(app, "Run on these inputs")).answer().token
    assert ("Text: `MINE`" in text_of(app), app.text_area(key="pins").value) == (True, "lm_head.weight = keep")
    go_to(app, "Training").text_input(key="typed").set_value(str(tmp_path))
    app = go_to(press(app, "Open"), "Trade_offs")
    assert [app.text_area(key=key).value for key in ("pins", "weigh:text")] == ["", ""]
    assert (len(app.error), len(app.warning), "an estimated KL" in text_of(app)) == (0, 0, True)
    assert fill(app, switch=first).text_area(key="weigh:text").value == "MINE"


def test_a_cancelled_weighing_shows_no_weight_error_in_its_place_and_can_be_done_again(stall):
    app = visit("Trade_offs", source=EXAMPLE, basis="weights")
    gate = stall("follow_up")
    app.get_by_key("basis").set_value("output").run()
    assert "Measure this mix" not in [button.label for button in app.button]
    app = settled(click(app, "Cancel"))
    assert app.info[0].value == "Cancelled: Estimating each tensor's harm in Example transformer."
    assert "weight SQNR" not in text_of(app)
    assert not tab_of(opened("Trade_offs", **address_of(app)).run()).jobs  # a reload does not start it again
    gate.touch()
    assert "an estimated KL" in text_of(press(app, "Run the model"))


def test_the_converted_file_holds_the_mix(dump):
    app = press(visit("Trade_offs", source=dump, runtime=OWN, min_sqnr_db=50), "Convert to safetensors")
    written = ns.scan(tab_of(app).service.access.paths(tab_of(app).answer().converted.file), ["fp32"]).table
    assert dict(written[["name", "dtype"]].to_numpy()) == formats_in(app)


def test_a_model_that_can_be_run_is_weighed_at_its_output_and_measured():
    app = visit("Trade_offs", source="example:transformer", runtime=OWN, max_kl=1e-3)
    assert "an estimated KL" in text_of(app)
    assert "all arithmetic in fp32: KL" in text_of(press(app, "Measure this mix"))
    assert 1e-3 / 3 < tab_of(app).answer().measured_mixes[0][1].kl < 1e-3 * 3  # the budget
    assert "Load it in fp32, since running the model in fp16 is unsafe" in text_of(app)


def test_a_model_that_overflows_as_it_is_stored_is_not_left_as_it_is(tmp_path):
    tiny_models.overflowing(tmp_path).half().save_pretrained(tmp_path)
    app = visit("Trade_offs", source=str(tmp_path), runtime="plain PyTorch")
    assert set(formats_in(app).values()) == {"bf16"}
    app = settled(app.get_by_key("mix").set_value(["fp16"]).run())
    assert "running the model in fp16 is unsafe" in text_of(app)


def test_saved_results_offer_the_formats_that_they_hold(dump):
    ns.scan(dump, ["bf16", "int8:channel"]).save(saved := dump.with_suffix(".numstab"))
    app = visit("Trade_offs", source=saved)
    assert set(formats_in(app).values()) == {"bf16"}


@pytest.mark.parametrize("page", ["Timeline", "Op_types", "Heatmaps"])
def test_every_view_draws_a_scaled_format(page, dump):
    app = visit(page, source=dump, formats="nvfp4", tensor="a.weight")
    assert list(app.session_state["view"][1].run.verdicts) == ["nvfp4"]
    assert app.get("plotly_chart")
