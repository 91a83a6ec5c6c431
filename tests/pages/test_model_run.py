import numpy as np
import pytest
import torch
import transformers

import numstab_core as ns
from tests.models import failures
from tests.pages.driving import press, settled, text_of, visit


def test_the_example_gives_a_grid_and_every_view_draws_the_chosen_cell():
    app = press(visit("Model_run"), "Run the example")
    assert app.header[0].value == "The model is unsafe in fp16 under cast."
    assert "linear in layers.4.mlp.down reaches" in text_of(app)
    assert press(app, "autocast bf16").header[0].value == "The model is safe in bf16 under autocast."
    for page in ("pages/Timeline.py", "pages/Op_types.py", "pages/Heatmaps.py", "app.py"):
        assert settled(app.switch_page(page)).get("plotly_chart")


def test_an_exhibit_runs_from_its_address():
    app = visit("Model_run", source="gallery:sum", variant="cast bf16")
    assert "of the rounded sums stall" in text_of(app)


def test_an_uploaded_config_and_weights_are_offered_a_run(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=60, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    app = visit()
    for path in tmp_path.iterdir():
        app.file_uploader[0].upload(path.name, path.read_bytes())
    app = press(settled(app), "Run it, to check its activations too")
    assert len(app.selectbox(key="variant").options) == 6
    assert "32 tokens" in text_of(app)


def test_the_dashboard_runs_no_script():
    app = visit("Model_run", source=f"run:{failures.__file__}:rope_positions")
    assert "runs no code of yours" in app.error[0].value


@pytest.mark.parametrize("page", [None, "Model_run", "Timeline", "Op_types", "Heatmaps", "Compare"])
def test_saved_traces_and_trackers_open_on_every_page(page, tmp_path):
    tracker = ns.PrecisionTracker()
    for step in range(2):
        tracker.track("x", np.ones(3), np.ones(3) + step)
    runs = [ns.trace(*case()) for case in (failures.mask_minus_1e9_raises, failures.log_of_softmax)]
    for run in (*runs, tracker.to_run()):
        run.save(tmp_path / "r.numstab")
        app = visit(page, source=tmp_path / "r.numstab")
        assert app.selectbox(key="switch").options == ["Run of Chain" if run.kind == "trace" else run.source]


def test_a_comparison_names_the_first_divergence_and_opens_its_error_map():
    app = press(visit("Compare"), "Compare the example")
    assert app.header[0].value == "They first part at layers.3.attn.out.weight."
    app.query_params["tensor"] = "layers.3.attn.out.weight"
    assert "Each cell shows the worst of 2 by 2 elements" in text_of(settled(app.switch_page("pages/Heatmaps.py")))


def test_the_compare_form_takes_paths_and_names_what_is_missing(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    app = visit("Compare")
    app.text_input(key="reference").set_value(str(tmp_path / "a.npy"))
    assert "The candidate is missing" in press(app, "Compare").error[0].value
    app.file_uploader[1].upload("b.npy", (tmp_path / "a.npy").read_bytes())
    assert "agrees to within rounding" in press(app, "Compare").header[0].value
