"""Graphs in 8 and 4 bits. A plain InferenceSession and NumPy say what each written file and each trace should give."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

import numstab_core as ns
from numstab_core.cli.main import app
from tests.analyses.onnx.building import exported, normal, sqnr, written

MLP = """g (int64[batch, tokens] ids) => (float[batch, tokens, 64] y) {
    embed = Gather(table, ids)
    up = MatMul(embed, up_weight)
    active = Relu(up)
    down = MatMul(active, down_weight)
    y = Add(down, embed)
}"""
TOKENS = [{"ids": np.random.default_rng(seed).integers(0, 200, (1, 48))} for seed in range(16)]
PICTURES = [{"x": normal(1, 8, 12, 12, seed=seed)} for seed in range(16)]


def mlp(path, outlier=1.0):
    """With an `outlier`, one input channel of `up` is that much larger, and its weights that much smaller."""
    table, up = normal(200, 64), normal(64, 128, seed=1) / 8
    table[:, 3] *= outlier
    up[3] /= outlier
    text = MLP if outlier == 1 else MLP.replace("Add(down, embed)", "Identity(down)")
    return written(path, text, table=table, up_weight=up, down_weight=normal(128, 64, seed=2) / 8)


def convolutions(path, opset=21, dead_channels=False):
    text = """g (float[1, 8, 12, 12] x) => (float[1, 8, 24, 24] y) {
        first = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        active = Relu(first)
        each = Conv<pads = [1, 1, 1, 1], group = 32>(active, w2)
        sum = Add(each, active)
        wide = Conv<dilations = [2, 2], pads = [2, 2, 2, 2]>(sum, w3)
        y = ConvTranspose<strides = [2, 2]>(wide, w4)
    }"""
    w1, b1 = normal(32, 8, 3, 3) / 8, normal(32) / 4
    if dead_channels:
        w1[:3] *= 1e-9
        b1[:3] = 2.5
    others = {"w2": normal(32, 1, 3, 3) / 3, "w3": normal(16, 32, 3, 3) / 16, "w4": normal(16, 8, 2, 2) / 4}
    model = onnx.load(written(path, text, w1=w1, b1=b1, **others))
    model.ClearField("opset_import")
    model.opset_import.add(version=opset)
    onnx.save(model, path)
    return path


def measured_db(original, quantised, batches):
    outputs = (
        [onnxruntime.InferenceSession(path).run(None, batch)[0] for batch in batches] for path in (original, quantised)
    )
    return sqnr(*map(np.concatenate, outputs))


def ops_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def to_int8(rows):
    step = abs(rows).max(-1, keepdims=True) / 127.5
    return np.rint(rows / step).clip(-128, 127) * step


def test_a_trace_splits_each_nodes_share_between_its_weights_and_its_inputs(tmp_path):
    path = mlp(tmp_path / "m.onnx", outlier=40)
    table, up, down = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    x = table[TOKENS[0]["ids"]]
    hidden = np.maximum(x @ up, 0)
    alone = {
        ("up", "weights_share"): np.maximum(x @ to_int8(up.T).T, 0) @ down,
        ("up", "inputs_share"): np.maximum(to_int8(x) @ up, 0) @ down,
        ("down", "weights_share"): hidden @ to_int8(down.T).T,
        ("down", "inputs_share"): to_int8(hidden) @ down,
    }
    harms = {key: np.square(output - hidden @ down).sum() for key, output in alone.items()}
    together = to_int8(np.maximum(to_int8(x) @ to_int8(up.T).T, 0)) @ to_int8(down.T).T

    run = ns.trace(path, TOKENS[0], "W8A8", output_kind="values")
    assert run.details["output"]["sqnr_db"] == pytest.approx(sqnr(hidden @ down, together), abs=0.05)
    rows = run.table.set_index("module")
    for (node, side), harm in harms.items():
        assert rows.loc[node, side] == pytest.approx(harm / sum(harms.values()), rel=0.02)
    assert (run.findings[0].module, run.findings[0].kind) == ("up", "outlier_channels")
    kept = ns.trace(path, TOKENS[0], "W8A8", keep="up", output_kind="values")
    expected = sqnr(hidden @ down, to_int8(hidden) @ to_int8(down.T).T)
    assert kept.details["output"]["sqnr_db"] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("format", ["W4A16", "FP8", "nvfp4", "MXFP4", "int8:tensor", "tf32"])
def test_an_export_gives_the_same_error_as_its_torch_model(tmp_path, format):
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(32, 32, 3), torch.nn.GELU(), torch.nn.Linear(64, 64), torch.nn.Flatten(0, 1)
    model, x = torch.nn.Sequential(*layers, torch.nn.Linear(64, 64)), torch.randn(2, 32, 66)
    path, feeds = exported(tmp_path / "m.onnx", model, (x,))
    of_graph, of_module = (ns.trace(*subject, format, output_kind="values") for subject in ((path, feeds), (model, x)))
    assert of_graph.details["output"]["sqnr_db"] == pytest.approx(of_module.details["output"]["sqnr_db"], abs=0.3)
    assert of_graph.verdict == of_module.verdict


@pytest.mark.parametrize(
    ("format", "op", "least_db", "most_bytes"),
    [
        ("int8:channel", "MatMulInteger", 33, 0.31),
        ("int8:group32", "MatMulNBits", 38, 0.32),
        ("W8A16", "MatMulNBits", 40, 0.31),
        ("int4:group32", "MatMulNBits", 16, 0.2),
        ("int4:group16:asym", "MatMulNBits", 18, 0.25),
        ("int4:channel", "MatMul", 14, 0.19),
    ],
)
def test_convert_writes_what_onnxruntime_runs_with_the_stated_error(tmp_path, format, op, least_db, most_bytes):
    path, out = mlp(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    conversion = ns.convert(path, out, format, inputs=TOKENS)
    assert least_db < measured_db(path, out, TOKENS) == pytest.approx(conversion.output.sqnr_db, abs=0.01)
    assert op in ops_in(out)
    assert out.stat().st_size == conversion.bytes_after < most_bytes * path.stat().st_size
    onnx.checker.check_model(out, full_check=True)


@pytest.mark.parametrize("opset", [9, 11, 21])
def test_convolutions_run_on_integer_kernels_and_a_dead_channel_keeps_its_bias(tmp_path, opset):
    path, out = convolutions(tmp_path / "c.onnx", opset, dead_channels=True), tmp_path / "out.onnx"
    ns.convert(path, out, "int8:channel", inputs=PICTURES)
    assert measured_db(path, out, PICTURES) > 27
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(out, options)
    assert [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node].count("QLinearConv") == 3


@pytest.mark.parametrize("build", [mlp, convolutions])
def test_no_pair_of_products_can_saturate_on_a_processor_without_vnni(tmp_path, build):
    batches = TOKENS if build is mlp else PICTURES
    ns.quantize(build(tmp_path / "m.onnx"), out := tmp_path / "out.onnx", "int8:channel", inputs=batches)
    graph = onnx.load(out).graph
    read_by_kernels = {
        name for node in graph.node if node.op_type in ("MatMulInteger", "DequantizeLinear") for name in node.input
    }
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name in read_by_kernels]
    weights = [array.astype(int) for array in arrays if array.dtype == np.int8 and array.ndim > 1]
    assert len(weights) >= 2
    assert all(abs(codes).max() > 32 and 2 * 255 * abs(codes).max() < 2**15 for codes in weights)


@pytest.mark.parametrize("format", ["int8:channel", "int8:group32", "int4:group32"])
def test_error_feedback_does_better_than_nearest_on_smooth_pictures(tmp_path, format):
    path = convolutions(tmp_path / "c.onnx")
    smooth = [{"x": normal(1, 8, 12, 12, seed=seed).cumsum(2).cumsum(3) / 8} for seed in range(40)]
    for rounding in ("gptq", "nearest"):
        ns.quantize(
            path, tmp_path / f"{rounding}.onnx", format, rounding=rounding, activations="fp32", inputs=smooth[:32]
        )
    with_feedback, nearest = (measured_db(path, tmp_path / f"{name}.onnx", smooth[32:]) for name in ("gptq", "nearest"))
    assert with_feedback > nearest + 1


def test_an_outlier_channel_is_moved_into_the_weights(tmp_path):
    path = mlp(tmp_path / "m.onnx", outlier=40)
    ns.convert(path, nearest := tmp_path / "nearest.onnx", {"embed": "keep", "*": "int8:channel"}, inputs=TOKENS)
    result = ns.quantize(path, out := tmp_path / "out.onnx", "int8:channel", keep="embed", inputs=TOKENS[:12])
    assert measured_db(path, out, TOKENS[12:]) > measured_db(path, nearest, TOKENS[12:]) + 4
    assert result.fp32_nodes == ("embed",)


def test_a_large_token_does_not_blur_the_others_in_its_batch(tmp_path):
    path = written(tmp_path / "m.onnx", "g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    ns.convert(path, out := tmp_path / "out.onnx", "int8:channel", inputs={"x": normal(8, 64)})
    x = normal(8, 64, seed=1) * np.float32([1e4, 0, 1, 1, 1, 1, 1, 1])[:, None]
    (y,) = onnxruntime.InferenceSession(out).run(None, {"x": x})
    assert (sqnr(x[2:] @ normal(64, 64), y[2:]) > 30, y[1].any()) == (True, False)


@pytest.mark.parametrize("size", [25_000, 30_000, 40_000])
def test_a_size_is_kept_and_nearly_used(tmp_path, size):
    result = ns.quantize(mlp(tmp_path / "m.onnx"), out := tmp_path / "out.onnx", size=size, inputs=TOKENS)
    assert result.met
    assert 0.75 * size < result.bytes == out.stat().st_size <= size


def test_an_sqnr_is_met_on_the_held_out_inputs_in_a_plain_session(tmp_path):
    path, sizes = mlp(tmp_path / "m.onnx"), []
    for limit in (15, 30, 45):
        result = ns.quantize(path, out := tmp_path / f"{limit}.onnx", min_sqnr_db=limit, inputs=TOKENS)
        assert result.met
        assert limit <= measured_db(path, out, TOKENS[3::4]) == pytest.approx(result.held_out.sqnr_db, abs=0.01)
        sizes.append(result.bytes)
    assert sizes[0] < sizes[1] < sizes[2]


def test_asking_for_speed_trades_error_for_the_faster_kernel(tmp_path, monkeypatch):
    def time_by_kernels(exporter, file, batches, scratch):
        ops = [node.op_type for node in onnx.load(file).graph.node]
        return 0.7 * ops.count("MatMulNBits") + 0.2 * ops.count("MatMulInteger") + 0.5 * ops.count("MatMul")

    monkeypatch.setattr("numstab_core.exporters.onnx.onnx_exporter.OnnxExporter.time_of", time_by_kernels)
    path = mlp(tmp_path / "m.onnx")
    exact = ns.quantize(path, tmp_path / "exact.onnx", size=42_000, inputs=TOKENS)
    assert exact.time == pytest.approx(1.4)
    for name, budget in {"size": 42_000, "min_sqnr_db": 15}.items():
        fast = ns.quantize(path, tmp_path / f"{name}.onnx", max_time=0.5, inputs=TOKENS, **{name: budget})
        assert (fast.met, fast.time) == (True, pytest.approx(0.4))
    assert not ns.quantize(path, tmp_path / "too_fast.onnx", size=42_000, max_time=0.1, inputs=TOKENS).met


def test_one_format_throughout_is_taken_where_every_mix_breaks_the_chain_of_integers(tmp_path, monkeypatch):
    def time_by_chain(exporter, file, batches, scratch):
        graph = onnx.load(file).graph
        has_floats = "table" in {tensor.name for tensor in graph.initializer}
        return 1.1 if has_floats or [node.op_type for node in graph.node].count("MatMulInteger") < 2 else 0.5

    monkeypatch.setattr("numstab_core.exporters.onnx.onnx_exporter.OnnxExporter.time_of", time_by_chain)
    result = ns.quantize(mlp(tmp_path / "m.onnx"), tmp_path / "q.onnx", max_time=0.9, inputs=TOKENS)
    assert (result.met, result.time, set(result.formats.values())) == (True, 0.5, {"int8:channel"})


SHARED = """g (int64[1, 48] ids, bool take) => (float[1, 48, 200] y, int64[1, 48, 1] labels) {
    embed = Gather(table, ids)
    hidden = If(take) <
        then_branch = first () => (float[1, 48, 64] one) { one = MatMul(embed, w) },
        else_branch = second () => (float[1, 48, 64] two) { other = MatMul(embed, w) two = Relu(other) }
    >
    turned = Transpose(table)
    y = MatMul(hidden, turned)
    scores = Softmax(y)
    labels = ArgMax<axis = -1>(scores)
}"""


def test_weights_that_branches_and_a_head_share_leave_the_file_and_an_idle_branch_is_not_cleared(tmp_path):
    path = written(tmp_path / "m.onnx", SHARED, table=normal(200, 64) / 8, w=normal(64, 64))
    both = [batch | {"take": np.array(index % 2 == 0)} for index, batch in enumerate(TOKENS)]
    ns.quantize(path, out := tmp_path / "both.onnx", "int8:group32", inputs=both)
    assert measured_db(path, out, both) > 33
    assert not {"table", "w"} & {tensor.name for tensor in onnx.load(out).graph.initializer}
    result = ns.quantize(path, tmp_path / "one.onnx", "int8:group32", inputs=both[::2])
    assert result.verdict != "safe"
    assert any("no input entered" in check.text for check in result.checks)


@pytest.mark.parametrize("format", ["int8:channel", "int8:group32"])
def test_a_gemm_keeps_its_factors_and_its_bias(tmp_path, format):
    text = "g (float[8, 64] x) => (float[8, 32] y) { y = Gemm<transB = 1, alpha = 0.5, beta = 3.0>(x, w, b) }"
    path = written(tmp_path / "m.onnx", text, w=normal(32, 64), b=normal(32))
    ns.convert(path, out := tmp_path / "out.onnx", format, inputs={"x": normal(8, 64)})
    assert measured_db(path, out, [{"x": normal(8, 64, seed=5)}]) > 33


def test_a_graph_that_draws_random_numbers_is_measured_on_the_same_draws(tmp_path):
    text = "g (float[8, 64] x) => (float[8, 64] y) { n = RandomNormalLike(x) s = Add(x, n) y = MatMul(s, w) }"
    path = written(tmp_path / "m.onnx", text, w=normal(64, 64))
    assert ns.convert(path, tmp_path / "out.onnx", "int8:channel", inputs={"x": normal(8, 64)}).output.sqnr_db > 33


def test_scales_that_were_fixed_on_made_up_inputs_are_not_safe(tmp_path):
    result = ns.quantize(convolutions(tmp_path / "c.onnx"), tmp_path / "out.onnx", "int8:channel")
    assert (result.verdict, result.held_out.sqnr_db > 27) == ("risky", True)
    assert any("made-up" in check.text for check in result.checks if check.status == "open")


def test_the_command_gives_the_time_and_the_nodes_that_it_left_out(tmp_path):
    arguments = ["quantize", str(mlp(tmp_path / "m.onnx")), str(tmp_path / "out.onnx"), "--min-sqnr-db", "20"]
    result = json.loads(CliRunner().invoke(app, [*arguments, "--keep", "down", "--json"]).stdout)
    assert (result["met"], result["runtime"], result["fp32_nodes"]) == (True, "onnxruntime", ["down"])
    assert result["time"] > 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.onnx", {"formats": "nvfp4"}, "cannot be written in nvfp4"),
        ("out.onnx", {"formats": "Q4_K"}, "cannot be written in Q4_K"),
        ("out.onnx", {"formats": "int8:channel", "activations": "fp8_e4m3:token"}, "in their own way"),
        ("out.onnx", {"formats": "int8:channel", "keep": "*"}, "left to quantise"),
        ("out.onnx", {"size": 1000}, "No mix of these formats fits"),
        ("out", {"size": 30_000}, "as an .onnx file"),
        ("out", {"size": 30_000, "max_time": 0.5}, "max_time is for an ONNX graph"),
    ],
)
def test_what_cannot_be_written_is_refused_and_leaves_nothing(tmp_path, name, options, message):
    with pytest.raises(ns.NumstabError, match=message):
        ns.quantize(mlp(tmp_path / "m.onnx"), tmp_path / name, inputs=TOKENS, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
