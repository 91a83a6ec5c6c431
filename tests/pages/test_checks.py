import io
import json

import numpy as np
import pytest

from numstab_core.examples.gradient_presets import PRESETS
from numstab_core.ui.forms.opening import EXAMPLE
from tests.pages.driving import press, settled, text_of, visit


def checked(app):
    return press(app, "Check the gradient")


@pytest.mark.parametrize("preset", PRESETS)
def test_each_layer_passes_and_each_known_bug_fails(preset):
    app = checked(visit("Gradient_check", preset=preset))
    assert app.header[1].value.endswith("is wrong." if preset.startswith("Bug") else "is right.")
    assert len(app.get("plotly_chart")) == 4


def test_a_typed_expression_with_typed_numbers_and_a_dump():
    app = visit("Gradient_check")
    settled(app.text_input(key="expression").set_value("sum(t**2, dim=0)") and app)
    settled(app.selectbox(key="t:kind").select("typed") and app)
    app.text_area(key="t:typed").set_value("1 2 3")
    np.save(dump := io.BytesIO(), [2.0, 4.0, 7.0])
    app.file_uploader(key="t:dump").upload("grad.npy", dump.getvalue())
    failures = checked(app).dataframe[1].value
    assert failures.to_numpy().tolist() == [["[2]", 7, pytest.approx(6)]]
    app.text_area(key="t:typed").set_value("1,5; 2")
    assert "Input t" in checked(app).error[0].value
    app.text_area(key="t:typed").set_value("1 2 3")
    app.text_input(key="expression").set_value("t ^ 2")
    assert checked(app).code[0].value == "t ^ 2\n^^^^^"


def test_a_tensor_of_the_open_file_and_loaded_settings():
    app = visit("Gradient_check", preset="GELU", source=EXAMPLE)
    settled(app.selectbox(key="x:kind").select("from the open file") and app)
    app.selectbox(key="x:tensor").select("norm.weight")
    app.file_uploader(key="settings_file").upload("s.json", json.dumps({"elements": 9}).encode())
    assert checked(settled(app)).dataframe[0].value["checked"].tolist() == [9]


def test_the_stability_page_shows_the_score_the_grid_and_the_advice_once():
    app = visit("Stability")
    app.radio(key="stability:mode").set_value("quick")
    app.number_input(key="stability:overflow_threshold").set_value(1e3)
    app.text_input(key="stability_place").set_value(EXAMPLE)
    app = press(app, "Test it")
    assert app.header[0].value.startswith("The model fails activations")
    assert json.loads(app.get("plotly_chart")[0].proto.spec)["data"][0]["x"][-1] == "random 5"
    assert text_of(app).count("Normalise before this layer") == 1
    assert "layers.4.mlp.down" in app.dataframe[0].value["module"].tolist()
