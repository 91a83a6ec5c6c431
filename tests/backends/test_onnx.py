"""Node by node, a graph gives what onnxruntime gives for it whole, and stays within its folder and its limits."""

import numpy as np
import onnx
import onnxruntime
import pytest

import numstab_core as ns
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.backends.onnx.running import interpreter
from numstab_core.backends.onnx.running.interpreter import GraphRuntime, Interpreter
from numstab_core.engine.precision import expand_recipe
from numstab_core.exporters.onnx.graph_writer import check_is_accepted, model_proto, save_model
from tests.analyses.onnx.building import evaluated, normal, rms_norm, sqnr, written

HEAD = "g (float[3, 4] x) => (float[n, m] y)"
GRAPHS = {
    "if": """{ h = MatMul(x, w)  total = ReduceSum<keepdims=0>(h)  zero = Constant<value_float=0.0>()
        positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (float[n, m] out) { same = Tanh(h)  out = MatMul(same, w) },
                          else_branch = b () => (float[n, m] out) { same = Exp(h)  out = Identity(same) }> }""",
    "loop": """{ trips = Constant<value_int=3>()
        last, rows = Loop(trips, "", x) <body = b (int64 i, bool go, float[3, 4] h)
            => (bool on, float[3, 4] next, float[3, 4] row) {
            on = Identity(go)  product = MatMul(h, w)  next = Tanh(product)  row = Add(next, x) }>
        flat = Flatten(rows)  total = ReduceSum<keepdims=0>(last)  y = Add(flat, total) }""",
    "scan": """{ start = Constant<value_floats=[1.0, 2.0, 3.0]>()
        last, y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[1],
            body = b (float[3] state, float[3] item) => (float[3] next, float[3] out) {
                next = Add(state, item)  out = Mul(next, next) }> }""",
    "sequence": """{ parts = SplitToSequence(x)  empty = SequenceEmpty()  h = Exp(x)  one = SequenceInsert(empty, h)
        first = Constant<value_int=0>()  row = SequenceAt(parts, first)  both = SequenceInsert(one, row)
        joined = ConcatFromSequence<axis=0>(both)  y = MatMul(joined, w) }""",
    "fills and casts": """{ shape = Shape(x)  ones = ConstantOfShape<value=float[1]{1.5}>(shape)  whole = Cast<to=7>(x)
        back = Cast<to=1>(whole)  wide = Cast<to=11>(x)  again = CastLike(wide, x)  y = Sum(ones, back, again) }""",
    "resize": """{ scales = Constant<value_floats=[1.0, 2.0]>()  y = Resize<mode="linear">(x, "", scales) }""",
    "an output that is read again": "{ y = MatMul(x, w)  unused = Exp(y) }",
}


def write_graph(graph, cast_plan, path):
    save_model(model_proto(graph, cast_plan), path)
    check_is_accepted(path, graph)


def outputs(graph, x, precision=None):
    walk = Interpreter(GraphRuntime(graph), {"x": x}, precision and cast_plan_for(graph, precision))
    list(walk)
    return walk.outputs["y"]


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_graph_runs_as_in_onnxruntime_and_its_written_cast_as_it_was_tried(tmp_path, name, sign):
    path, x = written(tmp_path / "model.onnx", HEAD + GRAPHS[name], w=normal(4, 4)), sign * normal(3, 4, seed=1)
    graph, (expected,) = read_graph(path, "model"), onnxruntime.InferenceSession(path).run(None, {"x": x})
    np.testing.assert_allclose(outputs(graph, x), expected, rtol=1e-5)
    write_graph(graph, cast_plan_for(graph, cast := expand_recipe("cast", "fp16")), half := tmp_path / "half.onnx")
    onnx.checker.check_model(half, full_check=True)
    tried = outputs(graph, x, cast)
    np.testing.assert_array_equal(outputs(read_graph(half, "half"), x, expand_recipe("load", "fp16")), tried)
    assert 45 < sqnr(expected, tried) < 85
    assert sqnr(expected, onnxruntime.InferenceSession(half).run(None, {"x": x})[0]) > 45
    assert ns.trace(path, x, output_kind="values").details["output"]["sqnr_db"] == pytest.approx(sqnr(expected, tried))


def test_elementwise_nodes_are_rounded_to_the_bit_as_in_real_fp16(tmp_path):
    text = HEAD + "{ a = Mul(x, x)  b = Add(a, c)  d = Div(x, b)  y = Sqrt(b) }"
    graph = read_graph(written(tmp_path / "model.onnx", text, c=np.float32(0.1)), "model")
    write_graph(graph, cast_plan_for(graph, cast := expand_recipe("cast", "fp16")), tmp_path / "half.onnx")
    x = normal(3, 4) * np.float32([1e-4, 1, 100, 300])
    np.testing.assert_array_equal(outputs(graph, x, cast), evaluated(tmp_path / "half.onnx", {"x": x})[0])


def test_nodes_out_of_order_without_names_and_in_functions_are_run(tmp_path):
    model = onnx.load(
        written(
            tmp_path / "m.onnx",
            HEAD
            + """{ y = Neg(h)  h = my.twice(x) }
        <domain: "my", opset_import: ["": 21]> twice (a) => (b) { b = Add(a, a) }""",
        )
    )
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, tmp_path / "m.onnx")
    np.testing.assert_array_equal(outputs(read_graph(tmp_path / "m.onnx", "m"), normal(3, 4)), -2 * normal(3, 4))


def test_external_data_is_read_from_the_folder_and_from_nowhere_else(tmp_path):
    (folder := tmp_path / "model").mkdir()
    model, x = onnx.load(whole := rms_norm(tmp_path / "whole.onnx", 1)), normal(3, 16)
    onnx.save(model, path := folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=64)
    np.testing.assert_array_equal(outputs(read_graph(path, "m"), x), outputs(read_graph(whole, "m"), x))
    (folder / "m.data").rename(tmp_path / "m.data")
    with pytest.raises(ns.NumstabError, match=r"m\.data is missing"):
        ns.trace(path)
    path.write_bytes(model.SerializeToString())
    for place in ("../m.data", str(tmp_path / "m.data")):
        model.graph.initializer[0].external_data[0].value = place
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ns.NumstabError, match="outside its folder"):
            ns.trace(path)


def test_a_large_graph_is_written_with_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("numstab_core.exporters.onnx.graph_writer._MOST_IN_ONE_FILE", 0)
    path = written(tmp_path / "m.onnx", "g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    assert ns.convert(path, tmp_path / "half.onnx", "fp16").verdict == "safe"
    assert (tmp_path / "half.onnx.data").stat().st_size == 2 * 64 * 64


COUNTING = """{ go = Constant<value=bool{1}>()
    y = Loop("", go, x) <body = b (int64 i, bool going, float[3, 4] h) => (bool on, float[3, 4] next) {
    next = Add(h, one)  top = ReduceMax<keepdims=0>(next)  on = Less(top, end) }> }"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{ y = my.Magic(x) }", "no op my.Magic, which the node y needs"),
        ("{ shape = Constant<value_ints=[5]>()  y = Reshape(x, shape) }", "Reshape in y fails: .*cannot be reshaped"),
        ("{ shape = Constant<value_ints=[100000, 1000000, 3, 4]>()  y = Expand(x, shape) }", "Expand in y needs more"),
        (COUNTING, "Loop in y has not ended after 2,000 iterations"),
        ("{ y = Neg(nothing) }", "nothing gives the value nothing"),
        ("{ a = Neg(y)  y = Neg(a) }", "cycle"),
    ],
)
def test_what_cannot_be_run_ends_with_a_message_that_names_it(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(interpreter, "MOST_ITERATIONS", 2000)
    with pytest.raises(ns.NumstabError, match=message):
        ns.trace(written(tmp_path / "model.onnx", HEAD + text, one=np.float32(0), end=np.float32(100)))


def test_one_slow_node_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(interpreter, "GRAPH_SECONDS", 0.02)
    text = "g (float[3000, 3000] x) => (float[3000, 3000] y) { y = MatMul(x, x) }"
    with pytest.raises(ns.NumstabError, match=r"MatMul in y takes longer than .* the limit"):
        ns.trace(written(tmp_path / "model.onnx", text), np.ones((3000, 3000), "f4"))


def test_a_loop_that_only_fp16_makes_endless_is_a_finding(tmp_path):
    path = written(tmp_path / "model.onnx", HEAD + COUNTING, one=np.float32(1), end=np.float32(2060))
    run = ns.trace(path, np.full((3, 4), 2040, "f4"))
    assert (run.verdict, [each.module for each in run.findings]) == ("unsafe", ["next", "y"])


@pytest.mark.parametrize("content", [b"", b"\x08\x08\x3a\xff\xff", b"version https://git-lfs.github.com/spec/v1"])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ns.NumstabError, match=r"model\.onnx is (cut off|a Git LFS)"):
        ns.trace(tmp_path / "model.onnx")
