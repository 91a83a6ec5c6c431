import numpy as np
import pytest
import transformers

import numstab_core as ns
from numstab_core.service.working import handlers
from tests.models import failures, tiny
from tests.pages.driving import (
    address_of,
    click,
    fill,
    go_to,
    opened,
    press,
    reloaded,
    settled,
    tab_of,
    table_with,
    text_of,
    tiny_gpt2,
    upload,
    visit,
)
from tests.service import stand_ins


def test_the_example_gives_advice_and_every_view_draws_the_chosen_recipe():
    app = press(visit("Model_run"), "Run")
    assert app.header[0].value == "Example transformer: Unsafe in fp16. Use bf16."
    assert "linear in layers.4.mlp.down reaches" in text_of(app)
    assert "Checks of autocast bf16" in [heading.value for heading in fill(app, variant="autocast bf16").subheader]
    for page in ("pages/Timeline.py", "pages/Op_types.py", "pages/Heatmaps.py", "app.py"):
        assert settled(app.switch_page(page)).get("plotly_chart")


def test_an_exhibit_runs_from_its_address():
    app = visit("Model_run", source="gallery:sum", variant="cast bf16")
    assert "of the rounded sums stall" in text_of(app)


def test_an_uploaded_config_and_weights_are_offered_a_run(tmp_path):
    files = {name: content for name, content in tiny_gpt2(tmp_path).items() if "token" not in name}
    app = press(upload(visit(), "open", files), "Try each recipe, and trace its ops")
    assert len(app.selectbox(key="variant").options) == 6 + 6  # recipes and formats, and the usual schemes
    assert "32 tokens" in text_of(app)


def test_a_cancelled_run_leaves_the_last_answer_under_its_own_name(tmp_path, stall):
    app = fill(visit("Model_run", source="gallery:sum"), run__kind="Id or folder", run__place=str(tmp_path / "second"))
    stall("answer")
    app = settled(click(click(app, "Run").run(), "Cancel"))
    assert app.info[0].value == "Cancelled: Running second."
    assert app.header[0].value.startswith("A sum that stalls: ")
    assert app.warning[0].value.startswith("Out of date")


def test_a_running_job_outlasts_a_reload_and_fills_the_form(tmp_path, stall):
    tiny_gpt2(tmp_path)
    app = fill(visit("Model_run"), run__kind="Id or folder", run__place=str(tmp_path), run__text="abc")
    gate = stall("answer")
    (job,) = tab_of(click(app, "Run").run()).jobs.values()
    again = opened("Model_run", **address_of(app)).run()
    assert again.text_area(key="run:text").value == "abc"
    gate.touch()
    assert tab_of(settled(again)).answer().token == job.token
    assert "Text: `abc`" in text_of(reloaded(again, "Model_run"))


def test_a_killed_worker_gives_a_message_and_the_next_request_works(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(handlers, "answer", stand_ins.killed)
        app = press(visit("Model_run"), "Run")
    assert "ran out of memory" in app.error[0].value
    assert "Unsafe in fp16" in press(app, "Run").header[0].value


def test_a_corrupt_picture_is_named_without_a_path_of_the_server(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    app = fill(visit("Model_run"), run__kind="Id or folder", run__place=str(tmp_path))
    message = press(upload(app, "run:data", {"cat.png": b"meow"}), "Run").error[0].value
    assert (message.startswith("cat.png cannot be read as a picture"), "/" in message) == (True, False)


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
        assert app.selectbox(key="switch").options == ["Run of r.numstab" if run.kind == "trace" else "r.numstab"]


def test_a_comparison_names_the_first_divergence_and_opens_its_error_map():
    app = press(visit("Compare"), "Compare the example")
    assert (
        app.header[0].value
        == "Faulty export against Example transformer: They first diverge at layers.3.attn.out.weight."
    )
    app.query_params["tensor"] = "layers.3.attn.out.weight"
    assert "Each cell shows the worst of 2 by 2 elements" in text_of(settled(app.switch_page("pages/Heatmaps.py")))


def test_the_compare_form_takes_paths_and_names_what_is_missing(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    app = visit("Compare")
    app.text_input(key="reference").set_value(str(tmp_path / "a.npy"))
    assert "The candidate is missing" in press(app, "Compare").error[0].value
    app = upload(app, "candidate", {"b.npy": (tmp_path / "a.npy").read_bytes()})
    assert "agrees to within rounding" in press(app, "Compare").header[0].value


def test_uploaded_data_serves_model_run_fix_and_stability(tmp_path):
    tiny.saved(tmp_path, transformers.LlamaForCausalLM, **tiny.FOR_TEXT)
    app = fill(visit("Model_run"), run__kind="Id or folder", run__place=str(tmp_path))
    app = press(upload(app, "run:data", {"prompts.txt": "\n".join(tiny.words(5)).encode()}), "Run")
    text = text_of(app).replace("\\", "")
    assert all(part in text for part in ("At its task: perplexity", "70 tokens says little", "Data: `prompts.txt`"))
    assert {"Worst inputs", "Error by position", "Tokens that moved most"} <= {each.value for each in app.subheader}
    assert set(table_with(app, "Input")["Input"]) < set(tiny.words(5))
    assert "Searched on 3 batches" in text_of(press(go_to(app, "Fix"), "Find a fix"))
    assert "Data: `prompts.txt`" in text_of(press(go_to(app, "Stability"), "Test it"))


def test_running_the_example_leaves_the_form_as_it_was(tmp_path):
    app = fill(visit("Model_run"), run__kind="Id or folder", run__place=str(tmp_path), run__text="my own")
    app = press(app, "Run the example")
    assert (app.header[0].value.startswith("Example transformer"), len(app.warning)) == (True, 0)
    assert (app.text_input(key="run:place").value, app.text_area(key="run:text").value) == (str(tmp_path), "my own")


@pytest.mark.parametrize(
    ("config", "files", "fields"),
    [
        ('{"is_encoder_decoder": true}', ["tokenizer.json"], {"run:text", "run:target"}),
        ("{}", ["tokenizer.json"], {"run:text"}),
        ('{"model_type": "resnet"}', ["preprocessor_config.json"], set()),
    ],
)
def test_the_form_has_only_the_fields_that_its_model_takes(config, files, fields, tmp_path):
    (tmp_path / "config.json").write_text(config)
    for name in files:
        (tmp_path / name).write_text("{}")
    app = fill(visit("Model_run"), run__kind="Id or folder", run__place=str(tmp_path))
    assert {field.key for field in (*app.text_area, *app.text_input)} - {"run:place"} == fields


def test_a_corrected_upload_takes_the_place_of_the_wrong_one_and_a_config_joins_it():
    def held(app):
        return set(tab_of(app).field_files["candidate"].upload.names)

    app = upload(upload(visit("Compare"), "candidate", {"wrong.npz": b"1"}), "candidate", {"right.npz": b"2"})
    assert held(app) == {"right.npz"}
    assert held(upload(app, "candidate", {"config.json": b"{}"})) == {"right.npz", "config.json"}
    for number in (1, 2):
        upload(app, "candidate", {f"m-0000{number}-of-00002.safetensors": b"3"})
    assert len(held(app)) == 2
