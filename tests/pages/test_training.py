import json

import numpy as np
import pytest
import torch

import numstab_core as ns
from numstab_core.examples.training_run import example_run
from numstab_core.results.showing.export import to_json
from tests.pages.driving import press, settled, text_of, visit
from tests.training.loops import Net, kinds, train

PAGES = [None, "Timeline", "Op_types", "Heatmaps", "Training", "Tensor_history"]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "example.numstab"
    example_run("example:training", lambda *_: None).save(path)
    return path


def test_the_example_really_goes_wrong_and_is_warned_of_first(example):
    run = ns.load(example)
    failure, curves = kinds(run)["non_finite"], run.details["curves"]
    assert np.isfinite(curves["loss"][: failure.step]).all()
    assert min(curves["loss"]) < curves["loss"][0] / 4
    assert kinds(run)["headroom_running_out"].step < 1.5 * failure.step
    assert json.loads(to_json(run))["curves"]["loss"][failure.step] == "NaN"


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("Curves", "First NaN"),
        ("Layers", "Click one"),
        ("Lost updates", "rounded away is"),
        ("Loss scale", "No loss scale can help"),
    ],
)
def test_each_view_draws_the_example(example, view, expected):
    app = visit("Training", source=example, training_view=view)
    assert app.header[0].value.startswith("example.numstab: The run breaks at step")
    assert expected in text_of(app)
    assert app.get("plotly_chart")


@pytest.mark.parametrize("page", PAGES)
def test_every_page_takes_a_recording_an_empty_one_and_a_trainer_state(page, example, tmp_path):
    ns.record(Net(), tmp_path / "empty.numstab").close()
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": NaN}]}')
    for source in (example, *tmp_path.iterdir()):
        app = visit(page, source=source)
        assert (len(app.error), app.selectbox(key="switch").options) == (0, [source.name])


def test_the_page_follows_a_file_that_grows(tmp_path):
    model, _ = train(tmp_path / "t.numstab", 2)
    app = visit("Training", source=tmp_path / "t.numstab")
    assert app.header[0].value.startswith("t.numstab: Nothing goes wrong up to step 1.")
    train(tmp_path / "t.numstab", 3, model)
    while "step 1." in settled(app).header[0].value:
        assert app.toggle(key="follow").value
    assert app.header[0].value.startswith("t.numstab: Nothing goes wrong up to step 4.")


def test_uploaded_gradients_and_a_backward_trace_give_a_scale(tmp_path):
    np.savez(tmp_path / "g.npz", **{"fc.weight.grad": np.full((4, 4), 2.0**-20)})
    app = visit("Training", source=tmp_path / "g.npz", power=36)
    assert "2^6 to 2^35 are safe" in text_of(app)
    assert "the gradients overflow" in text_of(app)
    ns.trace(Net(), torch.ones(2, 8), backward=True).save(tmp_path / "t.numstab")
    assert "Use a loss scale" in text_of(visit("Training", source=tmp_path / "t.numstab"))


def test_the_history_example_shows_its_operations_and_differences():
    app = press(visit("Tensor_history"), "Open the example")
    tables = [frame.value for frame in app.dataframe]
    assert next(t for t in tables if "Operation" in t)["Operation"].tolist()[-2:] == ["exp", "divide"]
    assert any("SQNR (dB)" in table for table in tables)
