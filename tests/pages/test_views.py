import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import numstab_core as ns
from numstab_core.examples.example_checkpoints import example_weights
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.ui.views import widgets
from tests.pages.driving import EXAMPLE, figure, fill, press, settled, table_with, text_of, visit


@pytest.mark.parametrize("page", ["Timeline", "Op_types", "Heatmaps"])
def test_with_nothing_open_a_page_offers_the_example(page):
    app = press(visit(page), "Open the example")
    assert figure(app)["data"]
    assert len(app.dataframe[0].value) > 3


@pytest.fixture(scope="module")
def example_file(tmp_path_factory):
    """The example's weights, with no model to run."""
    np.savez(path := tmp_path_factory.mktemp("example") / "example.npz", **example_weights())
    return path


@pytest.mark.parametrize(
    ("page", "key"), [("Timeline", "timeline_measure"), ("Op_types", "loss_measure"), ("Heatmaps", "heatmap_measure")]
)
def test_a_model_that_can_be_run_opens_on_harm_and_gives_the_output_s_verdict(page, key):
    app = visit(page, source=EXAMPLE)
    assert app.header[0].value.endswith("of Example transformer")
    assert app.selectbox(key=key).value == "harm"
    assert "**Overall:** Unsafe in fp16. Use bf16" in text_of(app)
    assert visit(page, source=EXAMPLE, **{key: "Underflow"}).selectbox(key=key).value == "underflow_percent"


def test_the_opening_sentence_names_the_worst_fault_and_not_the_first(tmp_path):
    np.savez(path := tmp_path / "x.npz", **{"a.weight": np.float32([4e4]), "b.weight": np.float32([7e4])})
    assert "**`b.weight` is unsafe in fp16.** It has 1 value beyond" in text_of(visit("Timeline", source=path))


def test_over_steps_the_timeline_opens_on_what_changes(tmp_path):
    values = np.random.default_rng(0).normal(size=(8, 8)).astype("f4")
    for step in (1, 2, 3):
        np.savez(tmp_path / f"step-{step}.npz", **{"attn.q.weight": values * 8 ** (step - 1), "mlp.up.weight": values})
    app = visit("Timeline", source=tmp_path, formats="bf16")
    assert "`attn.q.weight` changes most: it grows 64-fold." in text_of(app)
    assert set(table_with(app, "Name")["Name"]) == {"attn.q.weight"}


def test_the_timeline_marks_a_problem_in_each_measure(example_file):
    app = visit("Timeline", source=example_file, formats="fp16")
    assert "`layers.1.attn.out.weight` is risky in fp16" in text_of(app)
    assert {"limit", "fp16", "underflow"} == {trace["name"] for trace in figure(app)["data"]}
    for measure in ("excess_bits", "sqnr_db", "headroom_bits", "overflow", "peak"):
        settled(app.selectbox(key="timeline_measure").set_value(measure) and app)
        assert MEASURES[measure].label in figure(app)["layout"]["yaxis"]["title"]["text"]
        assert table_with(app, "Name").columns[3] == MEASURES[measure].title


def test_checkpoints_of_one_run_are_drawn_along_steps(tmp_path):
    for step in (1000, 2000):
        np.savez(tmp_path / f"step-{step}.npz", w=np.float32([step * 33.0]) * (step / 2000))
    app = visit("Timeline", source=tmp_path, formats="fp16")
    assert figure(app)["layout"]["xaxis"]["title"]["text"] == "Step"
    assert "`w` is unsafe in fp16 from step 2,000" in text_of(app)
    assert "No tensor is risky" in text_of(
        visit("Timeline", source=tmp_path, formats="fp16", along="layers", step=1000)
    )


def test_op_types_show_the_statistics_of_the_chosen_format(example_file):
    statistics = visit("Op_types", source=example_file, shown="bf16", loss_measure="Bits lost").dataframe[0].value
    statistics = statistics.set_index("Op type")
    losses = []
    for name, x in example_weights().items():
        if "norm" in name:
            x = x.astype(float)
            losses.append(
                24 - 10 * np.log10(np.sum(x**2) / np.sum((x - x.astype("bfloat16").astype(float)) ** 2)) / 6.02
            )
    assert statistics.loc["norm", ["Tensors", "Mean", "Highest", "Standard deviation"]].tolist() == pytest.approx(
        [13, np.mean(losses), max(losses), np.std(losses)]
    )


def test_a_link_opens_a_tensor_zoomed_to_its_elements():
    name = "layers.4.mlp.down.weight"
    app = visit("Heatmaps", source=EXAMPLE, tensor=name, tensor_format="bf16", rows="7", columns="3:4")
    value = example_weights()[name][7, 3]
    (elements,) = (frame.value for frame in app.dataframe if "Before" in frame.value)
    assert elements[["Index", "Before", "After"]].to_numpy().tolist() == [
        ["[7, 3]", value, float(value.astype("bfloat16"))]
    ]
    assert "is not a range" in visit("Heatmaps", source=EXAMPLE, tensor=name, rows="a-b").error[0].value


def test_a_vector_that_overflows_a_format_it_is_spared_is_not_called_safe(tmp_path):
    np.savez(path := tmp_path / "m.npz", **{"norm.weight": np.float32([1, 600]), "fc.weight": np.eye(4, dtype="f4")})
    for name, is_judged in (("norm.weight", False), ("fc.weight", True)):
        text = text_of(visit("Heatmaps", source=path, formats="fp8_e4m3", tensor=name))
        assert (" safe]" in text, "not judged]" in text) == (is_judged, not is_judged)


def test_saved_results_show_the_histogram_and_say_why_there_is_no_map(tmp_path):
    ns.scan({"w": np.float32([1, 3])}).save(tmp_path / "r.numstab")
    app = visit("Heatmaps", source=tmp_path / "r.numstab", tensor="w")
    assert "needs the values themselves" in text_of(app)
    assert len(app.get("plotly_chart")) == 2


def test_a_training_checkpoint_says_that_only_its_optimizer_does_not_fit(tmp_path):
    values = np.random.default_rng(0).normal(size=4096).astype("f4")
    state = {"optimizer.state.0.exp_avg_sq": values**2 * 1e-8, "optimizer.state.0.step": np.float32(1)}
    state |= {f"optimizer.state.{n}.step": np.float32(1) for n in (1, 2)}  # exact, which lowers the group's mean
    np.savez(path := tmp_path / "x.npz", **state, **{"model.attn.q.weight": values})
    headline = "Unsafe in fp16, but only for the optimizer's state."
    assert headline in text_of(visit(source=path, formats="fp16"))
    assert "optimizer stands out.** Of its 1 tensor, 1 is risky or unsafe" in text_of(
        visit("Op_types", source=path, by="role")
    )
    app = visit("Heatmaps", source=path, formats="fp16")
    assert app.dataframe[0].value["Name"].tolist() == ["model.attn.q.weight"]
    assert "Not drawn: 1 risky or unsafe tensor, with the role optimizer." in text_of(app)
    assert len(fill(app, role="all").dataframe[0].value) == 2


def test_exact_masks_do_not_dilute_the_means(tmp_path):
    values = np.random.default_rng(0).normal(size=(64, 64)).astype("f4")
    np.savez(tmp_path / "a.npz", **{"h.0.attn.q.weight": values})
    np.savez(tmp_path / "b.npz", **{"h.0.attn.q.weight": values, "h.0.attn.mask": np.tril(np.ones((8, 8), "f4"))})
    alone, with_mask = (visit("Op_types", source=tmp_path / f"{name}.npz").dataframe[0].value for name in "ab")
    assert alone.equals(with_mask)


def test_a_history_opens_with_the_operation_that_broke_it():
    assert "hidden stops being finite at step 4, in exp." in text_of(visit("Tensor_history", source="example:history"))


def test_among_very_many_tensors_one_is_found_by_a_part_of_its_name(tmp_path):
    np.savez(path := tmp_path / "x.npz", **{f"experts.{n}.w": np.float32([n]) for n in range(2001)})
    app = visit("Heatmaps", source=path, tensor="experts.2000.w")
    assert "`experts.2000.w` · fp32" in text_of(app)
    assert "`experts.77.w` · fp32" in text_of(settled(app.text_input(key="tensor").set_value("S.77.") and app))
    assert "No tensor has that" in text_of(settled(app.text_input(key="tensor").set_value("router") and app))


@pytest.mark.parametrize("page", ["Timeline", "Heatmaps"])
def test_a_tensor_that_no_tool_puts_in_8_bits_is_out_of_the_way(page, example_file):
    verdicts = table_with(visit(page, source=example_file, formats="fp8_e4m3"), "Name").set_index("Name")["Verdict"]
    assert ("norm.weight" in verdicts, verdicts["lm_head.weight"]) == (False, "risky")


@pytest.fixture
def healthy_file(tmp_path):
    random = np.random.default_rng(0)
    shapes = {
        "embed.weight": (99, 64),
        "h.0.attn.weight": (64, 64),
        "h.0.mlp.weight": (256, 64),
        "h.0.mlp.bias": (256,),
    }
    np.savez(
        path := tmp_path / "m.npz", **{name: random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    )
    return path


@pytest.mark.parametrize(
    ("page", "key"), [("Timeline", "timeline_measure"), ("Op_types", "loss_measure"), ("Heatmaps", "heatmap_measure")]
)
def test_a_view_opens_on_16_bits_and_a_format_in_trouble_brings_the_measure_that_it_fails_by(page, key, healthy_file):
    app = visit(page, source=healthy_file)
    assert (app.get_by_key("shown").value, app.selectbox(key=key).value) == (["fp16", "bf16"], "max_abs_error")
    assert fill(app, shown=["fp16", "int4:group64"]).selectbox(key=key).value == "sqnr_db"


def test_op_types_say_so_when_none_stands_out_and_name_one_that_does(healthy_file, tmp_path):
    assert "No op type stands out in bf16." in text_of(visit("Op_types", source=healthy_file))
    tensors = dict(np.load(healthy_file))
    np.savez(path := tmp_path / "faulty.npz", **tensors | {"h.0.attn.weight": tensors["h.0.attn.weight"] * 1e5})
    assert "In fp16, attention stands out." in text_of(visit("Op_types", source=path))


def test_the_download_of_all_rows_does_not_call_safe_what_was_not_judged(healthy_file, monkeypatch):
    downloads = {}
    monkeypatch.setattr(widgets, "download", lambda label, make, *_: downloads.update({label: make}))
    visit(source=healthy_file, formats="int8:channel")
    rows = pd.read_csv(io.StringIO(downloads["All rows as CSV"]())).set_index("name")
    assert rows["verdict"][["h.0.mlp.weight", "h.0.mlp.bias"]].tolist() == ["safe", "not judged"]


def test_a_nan_in_a_later_step_comes_before_what_changes_and_blames_no_format(tmp_path):
    for step, value in ((1, 1.0), (2, np.nan)):
        np.savez(tmp_path / f"step-{step}.npz", **{"fc.weight": np.float32([[1, value], [2, 3]])})
    text = text_of(visit("Timeline", source=tmp_path))
    assert text.index("`fc.weight` is unsafe in every format from step 2") < text.index("No tensor changes much")


@pytest.fixture(scope="module")
def overflowing_llama(tmp_path_factory):
    """Its weights fit fp16, and a product of its activations does not. It has no tokenizer."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=384, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    model.model.layers[1].mlp.down_proj.weight *= 1e5
    model.model.layers[1].mlp.up_proj.weight *= 1e3
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    assert model.half()(torch.arange(32)[None]).logits.isnan().any()
    return folder


@pytest.mark.parametrize("page", ["Timeline", "Heatmaps"])
def test_a_layer_that_overflows_only_when_it_runs_leads_the_view(page, overflowing_llama):
    app = visit(page, source=overflowing_llama)
    assert "**`model.layers.1.mlp.down_proj` is unsafe in fp16 when it runs.**" in text_of(app)
    assert "That is on made-up inputs." in text_of(app).replace("\\", "")
    assert table_with(app, "Name")["Name"].iloc[0] == "model.layers.1.mlp.down_proj.weight"


def test_a_tokenizer_of_bytes_needs_no_vocabulary(overflowing_llama, tmp_path):
    shutil.copytree(overflowing_llama, folder := tmp_path / "llama")
    transformers.ByT5Tokenizer().save_pretrained(folder)
    assert "no tokenizer" not in ns.trace(folder, "Hello").evidence
