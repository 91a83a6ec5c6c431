import numpy as np
import pytest

import numstab_core as ns
from tests.pages.driving import EXAMPLE, click, fill, go_to, press, settled, tab_of, text_of, tiny_gpt2, visit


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
    assert "150 kB, 75.0%" in text_of(fill(app, pins="a.* = keep"))
    assert "No mix fits 20 kB" in text_of(visit("Trade_offs", source=dump, budget="size", size=10))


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
    app = visit("Trade_offs", source=dump, min_sqnr_db=50, pins=pins)
    assert [message in error.value for error in app.error] == [True]
    assert set(formats_in(app)) == {"a.weight", "b.weight"}


def test_the_placeholder_is_a_valid_pin(dump):
    app = visit("Trade_offs", source=dump, min_sqnr_db=50)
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
    gate.touch()
    assert "an estimated KL" in text_of(press(app, "Run the model"))


def test_the_converted_file_holds_the_mix_and_mxfp4_is_only_analysed(dump):
    app = press(visit("Trade_offs", source=dump, min_sqnr_db=50), "Convert to safetensors")
    written = ns.scan(tab_of(app).service.access.paths(tab_of(app).answer().converted.file), ["fp32"]).table
    assert dict(written[["name", "dtype"]].to_numpy()) == formats_in(app)
    assert "but not write it" in visit("Trade_offs", source=dump, budget="one format", only="mxfp4").info[0].value


def test_a_model_that_can_be_run_is_weighed_at_its_output_and_measured():
    app = visit("Trade_offs", source="example:transformer")
    assert "an estimated KL" in text_of(app)
    assert "all arithmetic in fp32: KL" in text_of(press(app, "Measure this mix"))
    assert 1e-3 / 3 < tab_of(app).answer().measured_mixes[0][1].kl < 1e-3 * 3  # the budget
    assert "in fp16. Running the model in it is unsafe" in app.warning[0].value


def test_saved_results_offer_the_formats_that_they_hold(dump):
    ns.scan(dump, ["bf16", "int8:channel"]).save(saved := dump.with_suffix(".numstab"))
    app = visit("Trade_offs", source=saved)
    assert set(formats_in(app).values()) == {"bf16"}


@pytest.mark.parametrize("page", [None, "Timeline", "Op_types", "Heatmaps"])
def test_every_view_draws_a_scaled_format(page, dump):
    app = visit(page, source=dump, formats="nvfp4", tensor="a.weight")
    assert list(app.session_state["view"][1].run.verdicts) == ["nvfp4"]
    assert app.get("plotly_chart")
