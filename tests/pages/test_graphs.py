"""The pages, with an uploaded ONNX graph."""

import onnx
import onnxruntime
import pytest

from numstab_core.service.viewing import quantised_search
from numstab_core.ui.state.tab import Slot
from tests.analyses.onnx.building import attention, evaluated, normal, rms_norm, sqnr, written
from tests.pages.driving import fill, go_to, press, reloaded, tab_of, text_of, upload, visit


def test_from_an_uploaded_graph_to_a_file_that_works(tmp_path):
    path = rms_norm(tmp_path / "model.onnx", 300)
    app = upload(visit(), "open", {"model.onnx": path.read_bytes()})
    assert "could not be run" not in text_of(app)
    for page in ("Trade_offs", "Model_run"):
        app = go_to(app, page)
    app = press(fill(app, run__axis__batch=7), "Run")
    assert app.header[0].value == "model.onnx: Unsafe in fp16. Use bf16. That is on made-up inputs."
    assert "Around the blamed node" in [heading.value for heading in app.subheader]
    assert "Gradients too" not in [box.label for box in app.checkbox]
    assert ("x [7, 16]" in tab_of(app).answer().runs["cast fp16"].evidence, "Mul in square" in text_of(app)) == (
        True,
        True,
    )
    for page in ("Timeline", "Heatmaps", "Op_types", "Trade_offs", "Fix"):
        app = go_to(app, page)
    app = reloaded(press(press(app, "Find a fix"), "Write the fp16 model"), "Fix")
    assert "The written file is safe" in text_of(app)
    (file,) = tab_of(app).service.access.paths(tab_of(app).answer(Slot.PLAN).written_fix.file)
    onnx.checker.check_model(file)
    assert sqnr(*(evaluated(each, {"x": normal(4, 16)})[0] for each in (path, file))) > 50


def test_trade_offs_gives_the_written_files_sqnr_even_if_the_output_could_be_logits(tmp_path):
    text = "g (float[batch, 64] x) => (float[batch, 10] y) { hidden = MatMul(x, first) y = MatMul(hidden, second) }"
    path = written(tmp_path / "model.onnx", text, first=normal(64, 256) / 8, second=normal(256, 10, seed=1) / 50)
    app = go_to(upload(visit(), "open", {"model.onnx": path.read_bytes()}), "Trade_offs")
    app = reloaded(press(app, "Quantise and measure"), "Trade_offs")
    answer = tab_of(app).answer()
    (model,) = answer.quantised_models
    assert model.result.held_out.kl is not None
    (file,) = tab_of(app).service.access.paths(model.file)
    x = {"x": normal(64, 64)}
    real_db = sqnr(*(onnxruntime.InferenceSession(each).run(None, x)[0] for each in (path, file)))
    search = quantised_search(answer, model.settings)
    assert search.mixes.costs.shown(search.correction * model.result.estimate) == pytest.approx(real_db, abs=3)
    assert f"{model.result.held_out.sqnr_db:.1f} dB" in text_of(app)


def test_two_graphs_are_compared(tmp_path):
    (path, _), (other, _) = attention(tmp_path / "a.onnx"), attention(tmp_path / "b.onnx", fill=-1)
    app = fill(visit("Compare"), compared="Two models", diff__kind="Id or folder", diff__place=str(path))
    app = press(upload(app, "candidate", {"b.onnx": other.read_bytes()}), "Run both")
    assert "They first diverge at mask" in app.header[0].value


def test_the_stability_suite_says_that_it_takes_no_graph(tmp_path):
    app = visit("Stability", source=rms_norm(tmp_path / "model.onnx", 1))
    assert "needs a torch model" in press(app, "Test it").error[0].value
