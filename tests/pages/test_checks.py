import io
import json

import numpy as np
import pytest

from numstab_core.examples.gradient_presets import PRESETS
from tests.pages.driving import EXAMPLE, fill, go_to, press, reloaded, text_of, upload, visit


def checked(app):
    return press(app, "Check the gradient")


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def with_a_wrong_dump():
    app = fill(visit("Gradient_check"), expression="sum(t**2, dim=0)", input__t__kind="typed", input__t__typed="1 2 3")
    return upload(fill(app, input__t__whose="uploaded"), "input:t:dump", {"grad.npy": npy([2.0, 4.0, 7.0])})


@pytest.mark.parametrize("preset", PRESETS)
def test_each_layer_passes_and_each_known_bug_fails(preset):
    app = checked(visit("Gradient_check", preset=preset))
    assert app.header[0].value.endswith(" wrong." if preset.startswith("Bug") else " right.")
    assert len(app.get("plotly_chart")) == (2 if "NaN" in preset else 4)  # of NaN, two would be empty


def test_the_wrong_elements_come_first_and_a_bad_form_keeps_the_last_answer():
    app = checked(with_a_wrong_dump())
    assert app.dataframe[0].value.to_numpy().tolist() == [["[2]", 7, pytest.approx(6)]]
    kinds = [element.type for element in app.main]
    assert kinds.index(app.dataframe[0].type) < kinds.index("plotly_chart")
    assert "Input t" in checked(fill(app, input__t__typed="1,5; 2")).error[0].value
    assert checked(fill(app, input__t__typed="1 2 3", expression="t ^ 2")).code[0].value == "t ^ 2\n^^^^^"
    assert app.header[0].value.endswith("The uploaded gradient of t is wrong.")
    assert app.warning[0].value.startswith("Out of date")


def test_an_uploaded_gradient_outlasts_a_visit_to_home_and_a_reload():
    app = go_to(go_to(checked(with_a_wrong_dump()), None), "Gradient_check")
    for tab in (app, reloaded(app, "Gradient_check")):
        assert not tab.warning
        assert checked(tab).header[0].value.endswith("The uploaded gradient of t is wrong.")
        assert "Gradient of t: `grad.npy`" in text_of(tab)


def test_an_upload_overrides_no_typed_gradient_and_goes_with_its_preset():
    app = checked(fill(with_a_wrong_dump(), input__t__whose="typed", input__t__gradient="2 * t * upstream"))
    assert app.header[0].value.endswith("The typed gradient of t is right.")
    app = upload(fill(app, preset="GELU", input__x__whose="uploaded"), "input:x:dump", {"g.npy": npy(np.ones((8, 16)))})
    app = checked(fill(app, preset="RMS norm"))
    assert app.header[0].value.endswith("Autograd's gradient of x and weight is right.")
    assert "No file has been uploaded" in checked(fill(app, input__x__whose="uploaded")).error[0].value


def test_uploaded_inputs_are_matched_by_name_and_may_be_integers():
    logits, target = np.float64([[1, 2, 3], [0, 0, 1]]), np.int32([2, 0])
    np.savez(both := io.BytesIO(), other=np.ones(2), target=target)
    app = upload(visit("Gradient_check", preset="Cross-entropy"), "gradient inputs", {"batch.npz": both.getvalue()})
    app = upload(app, "gradient inputs", {"x.npy": npy(logits)})
    assert "No input uses `other`." in text_of(app)
    by_hand = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(3)[target]) / 2
    app = upload(fill(app, input__x__whose="uploaded"), "input:x:dump", {"dx.npy": npy(by_hand)})
    assert checked(app).header[0].value.endswith("The uploaded gradient of x is right.")


def test_a_damaged_input_is_named_and_spoils_no_later_one():
    app = upload(visit("Gradient_check", preset="GELU"), "gradient inputs", {"y.npy": npy(np.ones(9))[:-8]})
    assert app.error[0].value.startswith("y.npy")
    app = checked(upload(app, "gradient inputs", {"x.npy": npy(np.ones(3))}))
    assert app.dataframe[0].value["Checked"].tolist() == [3]


def test_a_tensor_of_the_open_file_and_loaded_settings():
    app = visit("Gradient_check", preset="GELU", source=EXAMPLE)
    app = fill(app, input__x__kind="from the open file", input__x__tensor="norm.weight")
    app = upload(app, "settings_file", {"s.json": json.dumps({"elements": 9}).encode()})
    assert checked(app).dataframe[0].value["Checked"].tolist() == [9]


def test_the_stability_example_is_flawed():
    assert (
        press(visit("Stability"), "Test it").header[0].value.startswith("Deep network without norms: The model fails")
    )


def test_stability_uses_the_form_s_settings_and_its_result_outlasts_a_reload_and_a_failure():
    app = visit("Stability", source=EXAMPLE)
    app = press(fill(app, stability__mode="quick", stability__overflow_threshold=1e3), "Test it")
    app = reloaded(app, "Stability")
    assert (app.radio(key="stability:mode").value, len(app.warning)) == ("quick", 0)
    app = press(fill(app, stability__kind="Id or folder", stability__place="/no/such/model"), "Test it")
    assert "does not exist" in app.error[0].value
    assert app.header[0].value.startswith("Example transformer: The model fails on activations")
    assert json.loads(app.get("plotly_chart")[0].proto.spec)["data"][0]["x"][-1] == "random 5"
    assert text_of(app).count("Normalise before this layer") == 1
    assert "layers.4.mlp.down" in app.dataframe[0].value["Module"].tolist()
