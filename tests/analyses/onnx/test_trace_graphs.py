"""A graph gets the verdict that real fp16 bears out, and the blame that its torch model gets."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import numstab_core as ns
from numstab_core.examples.gallery import GALLERY
from tests.analyses.onnx.building import attention, evaluated, exported, normal, rms_norm, sqnr, written
from tests.models import failures


def halved(path):
    """By onnxruntime's converter. What it clamps to 65504 is made infinite, as by a plain cast."""
    model = convert_float_to_float16(onnx.load(path), keep_io_types=True, op_block_list=[])
    model.graph.node.sort(key=lambda node: not node.name.startswith("graph_input"))
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(np.where(values == -65504, -np.inf, values).astype(values.dtype), tensor.name)
        )
    onnx.save(model, target := path.with_name("half.onnx"))
    return target


@pytest.mark.parametrize(("case", "format", "module", "kind"), failures.CAUSES)
@pytest.mark.parametrize("dynamo", [False, True])
def test_each_exported_failure_is_blamed_on_the_same_module(tmp_path, case, format, module, kind, dynamo):
    path, inputs = exported(tmp_path / "model.onnx", *case(), dynamo)
    run = ns.trace(path, inputs, format)
    if "LogSoftmax" in set(run.table["op"]):  # the exporter has mended it
        assert run.verdict == "safe"
        return
    (row,) = run.table[run.table["name"] == run.findings[0].name].itertuples()
    assert run.verdict != "safe"
    assert (row.line if dynamo else row.module.split("/")[1], run.findings[0].kind) == (module, kind)


def test_a_variance_that_cancels_is_named_so(tmp_path):
    subject = GALLERY["variance"].load()
    run = ns.trace(*exported(tmp_path / "model.onnx", subject.module, subject.batches[0].args), "bf16")
    assert (run.findings[0].module.split("/")[1], run.findings[0].kind) == ("variance", "cancellation")


@pytest.mark.parametrize(("scale", "verdict"), [(1, "safe"), (300, "unsafe")])
def test_real_fp16_bears_out_a_verdict_that_the_cpu_provider_hides(tmp_path, scale, verdict):
    path, inputs = rms_norm(tmp_path / "model.onnx", scale), {"x": normal(8, 16)}
    (expected,), half = evaluated(path, inputs), halved(path)
    assert sqnr(expected, onnxruntime.InferenceSession(half).run(None, inputs)[0]) > 50
    real = sqnr(expected, evaluated(half, inputs)[0])
    for model in (path, half):
        run = ns.trace(model, inputs, output_kind="values")
        assert run.verdict == verdict
        assert run.details["output"]["sqnr_db"] == pytest.approx(real, abs=3)
        assert [(each.module, each.op) for each in run.findings if each.kind == "overflow"] == [("square", "Mul")] * (
            scale > 1
        )
    assert (run.details["recipe"], "as the file has them" in run.evidence) == ("load", True)


def test_a_mask_s_constant_is_named_in_the_original_and_in_its_plain_cast(tmp_path):
    path, inputs = attention(tmp_path / "model.onnx")
    half = halved(path)
    assert np.isnan(evaluated(half, inputs[0])[0]).all()
    for model in (path, half):
        run = ns.trace(model, inputs)
        assert (run.verdict, run.details["output"]["status"]) == ("unsafe", "not_finite")
        assert [(each.kind, each.module) for each in run.findings] == [("constant", "mask")]
        assert "the constant fill" in run.findings[0].message


def test_without_gradients_the_node_that_does_the_harm_is_found_among_noisier_ones(tmp_path):
    """Each tiny value loses far more of itself than `lifted` does, and none of them matters."""
    tiny = "".join(f"tiny{n + 1} = Mul(tiny{n}, shrink)\n" for n in range(40))
    text = f"""g (float[64] x) => (float[64] y) {{ tiny0 = Mul(x, small) {tiny}
        lifted = Add(x, offset)  lowered = Sub(lifted, offset)  y = Add(lowered, tiny40) }}"""
    constants = {"small": np.float32(1e-6), "shrink": np.float32(0.99), "offset": np.float32(1024)}
    run = ns.trace(written(tmp_path / "model.onnx", text, **constants), normal(64))
    top = run.table.sort_values("share").iloc[-1]
    assert (top["module"], top["op"], top["share_basis"], top["share"] > 0.99) == ("lifted", "Add", "measured", True)
    assert (run.findings[0].module, run.findings[0].kind) == ("lifted", "cancellation")


def test_random_nodes_draw_the_same_numbers_on_both_sides(tmp_path):
    text = """g (float[500] x) => (float[500] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"""
    run = ns.trace(written(tmp_path / "model.onnx", text), output_kind="values")
    assert 65 < run.details["output"]["sqnr_db"] < 75
    assert run.table.iloc[2]["std"] == pytest.approx(2**0.5, rel=0.15)  # and two nodes draw different ones


def test_an_output_of_another_length_is_a_finding_that_names_the_ceil(tmp_path):
    text = """g (float[1] x) => (float[n] y) { scaled = Mul(x, rate)  whole = Ceil(scaled)
        length = Cast<to=7>(whole)  y = Expand(x, length) }"""
    run = ns.trace(written(tmp_path / "model.onnx", text, rate=np.float32(1)), np.float32([3.0001]))
    assert (run.verdict, run.details["output"]["status"]) == ("unsafe", "other_shape")
    assert "[3], where the reference's is [4]" in run.findings[0].message
    assert "Ceil in whole" in run.findings[0].message


def test_labels_are_judged_by_the_scores_that_they_come_from(tmp_path):
    text = "g (float[50, 8] x) => (int64[50, 1] y) { scores = Add(x, offset)  y = ArgMax<axis=1>(scores) }"
    verdicts = [
        ns.trace(written(tmp_path / "m.onnx", text, offset=np.float32(n)), normal(50, 8)).verdict for n in (0, 8000)
    ]
    assert verdicts == ["safe", "unsafe"]


def test_a_fused_op_is_one_row_for_each_result_and_any_of_those_can_overflow(tmp_path):
    text = """g (float[1, 2, 8] x) => (float[1, 2, 8] y, float[1, 2, 8] z) {
        y, "", "", sum = com.microsoft.SkipLayerNormalization(x, x, gain)
        z = com.microsoft.FastGelu(sum) }"""
    path = written(tmp_path / "model.onnx", text, gain=np.ones(8, "f4"))
    assert ns.trace(path, normal(1, 2, 8)).table["op"].tolist() == ["SkipLayerNormalization"] * 2 + ["FastGelu"]
    assert ns.trace(path, np.linspace(0, 4e4, 16).reshape(1, 2, 8)).findings[0].op == "SkipLayerNormalization"


def test_made_up_inputs_are_said_in_the_verdict_and_stay_within_their_tables(tmp_path):
    text = """g (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 4] y) {
        rows = Gather(table, input_ids)  mask = Cast<to=1>(attention_mask)  column = Unsqueeze(mask, axes)
        y = Mul(rows, column) }"""
    run = ns.trace(written(tmp_path / "model.onnx", text, table=normal(3, 4), axes=[2]))
    assert (run.verdict, run.details["data"]["made_up"]) == ("safe", True)
    assert "These inputs were made up" in run.evidence
    assert "input_ids [1, 32]" in run.evidence


def test_arrays_from_a_file_are_split_into_examples_and_checked(tmp_path):
    path = rms_norm(tmp_path / "model.onnx", 1)
    np.savez(tmp_path / "good.npz", x=normal(5, 16).astype("f8"))
    run = ns.trace(path, data=tmp_path / "good.npz")
    assert (run.details["data"]["batches"], "made up" in run.evidence) == (5, False)
    for arrays, message in (({"x": normal(5, 7)}, r"takes x \[batch, 16\]"), ({"a": [1], "b": [1]}, "has a, but")):
        np.savez(tmp_path / "bad.npz", **arrays)
        with pytest.raises(ns.NumstabError, match=message):
            ns.trace(path, data=tmp_path / "bad.npz")
    assert ns.trace(path, torch.randn(2, 16)).verdict == "safe"


@pytest.mark.parametrize(
    ("kind", "bidirectional"), [(nn.LSTM, False), (nn.LSTM, True), (nn.GRU, True), (nn.RNN, False)]
)
def test_a_recurrent_node_is_stepped_through_as_torch_computes_it(tmp_path, kind, bidirectional):
    torch.manual_seed(0)
    run = ns.trace(*exported(tmp_path / "m.onnx", kind(4, 8, bidirectional=bidirectional), (torch.randn(20, 2, 4),)))
    assert (run.verdict, 55 < run.details["output"]["sqnr_db"] < 75) == ("safe", True)


def test_a_state_that_stalls_between_steps_is_seen(tmp_path):
    gru, x = nn.GRU(1, 1), torch.zeros(3000, 1, 1)
    for weight in gru.parameters():
        weight.data.zero_()
    gru.bias_ih_l0.data[1:] = torch.tensor([7.5, 3.0])  # it keeps nearly all of its state, and creeps toward 1
    path, inputs = exported(tmp_path / "m.onnx", gru, (x,))
    assert gru(x)[1].item() > 0.8 > 0.6 > gru.half()(x.half())[1].item()
    assert ns.trace(path, inputs, output_kind="values").verdict != "safe"


@pytest.mark.parametrize("end", ["y = Cast<to=7>(floats)", "y = Identity(floats)"])
def test_indices_that_pass_through_fp16_are_counted_as_changed(tmp_path, end):
    kind = "int64" if "Cast" in end else "float"
    path = written(tmp_path / "m.onnx", f"g (int64[1000] x) => ({kind}[1000] y) {{ floats = Cast<to=1>(x)  {end} }}")
    run = ns.trace(path, x := np.arange(2048, 3048))
    assert run.details["output"]["metrics"]["changed_whole_numbers"] == np.mean(x.astype("f2") != x)
    assert (run.verdict, run.findings[0].kind) == ("unsafe", "collision")


def test_a_branch_that_no_input_enters_is_unknown_and_a_plan_keeps_it_wide(tmp_path):
    text = """g (float[4] x) => (float[4] y) { h = Tanh(x)  top = ReduceMax<keepdims=0>(x)  rare = Greater(top, ten)
        y = If(rare) <then_branch = a () => (float[4] out) { out = Exp(x) },
                      else_branch = b () => (float[4] same) { same = Neg(h) }> }"""
    run = ns.trace(path := written(tmp_path / "m.onnx", text, ten=np.float32(10)))
    assert (run.verdict, "Exp in out was not measured" in run.findings[0].message) == ("risky", True)
    assert ns.trace(path, [normal(4), normal(4) + np.float32([0, 0, 0, 20])]).findings[0].kind == "overflow"
    assert (ns.plan(path).fixes[0].modules, ns.convert(path, tmp_path / "h.onnx", "fp16").verdict) == (
        ("out",),
        "risky",
    )


def test_an_epsilon_that_becomes_zero_is_risky_though_no_input_needs_it(tmp_path):
    run = ns.trace(path := rms_norm(tmp_path / "m.onnx", 1, eps=1e-12))
    assert (run.verdict, run.findings[0].module, ns.plan(path).fixes[0].kind) == ("risky", "shifted", "clamp")


def test_the_worst_overflow_does_not_hide_an_earlier_one(tmp_path):
    text = """g (float[64] x) => (float[64] y) {
        a = Mul(x, x)  b = Div(x, a)  c = Mul(x, x)  d = Div(large, c)  y = Add(b, d) }"""
    path = written(tmp_path / "m.onnx", text, large=np.float32(3000))
    run = ns.trace(path, np.linspace(300, 400, 64), output_kind="values")
    assert [each.module for each in run.findings if each.kind == "overflow"] == ["a", "c"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int8:channel", "kv_cache": "fp8_e4m3"}, "torch model only"),
        ({"backward": True}, "gradients"),
        ({"recipe": "autocast"}, "no autocast"),
    ],
)
def test_what_only_torch_can_do_is_refused(tmp_path, options, message):
    with pytest.raises(ns.NumstabError, match=message):
        ns.trace(rms_norm(tmp_path / "model.onnx", 1), **options)


def test_a_graph_with_nothing_to_round_is_not_called_safe(tmp_path):
    with pytest.raises(ns.NumstabError, match="no fp32 node"):
        ns.trace(written(tmp_path / "model.onnx", "g (double[4] x) => (double[4] y) { y = Exp(x) }"))


@pytest.mark.parametrize("settings", ["", "<exclusive=1>", "<reverse=1>", "<exclusive=1, reverse=1>"])
def test_a_long_cumsum_stalls_as_in_real_fp16(tmp_path, settings):
    text = f"g (float[2, 9000] x) => (float[2, 9000] y) {{ y = CumSum{settings}(x, axis) }}"
    path, inputs = written(tmp_path / "m.onnx", text, axis=np.int64(-1)), {"x": abs(normal(2, 9000))}
    ns.convert(path, half := tmp_path / "half.onnx", "fp16", inputs=inputs)
    expected = sqnr(evaluated(path, inputs)[0], evaluated(half, inputs)[0])
    run = ns.trace(path, inputs, output_kind="values")
    assert run.details["output"]["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert (run.verdict, run.findings[0].module) == ("unsafe", "y")  # where it has stalled, nothing is left


@pytest.mark.parametrize(("op", "shape"), [("ScatterElements", (9000,)), ("ScatterND", (9000, 1))])
def test_a_scatter_that_adds_stalls_at_2048(tmp_path, op, shape):
    text = f'g (float[9000] x) => (float[1] y) {{ y = {op}<reduction="add">(start, at, x) }}'
    path = written(tmp_path / "m.onnx", text, start=np.zeros(1, "f4"), at=np.zeros(shape, "i8"))
    run = ns.trace(path, {"x": np.ones(9000, "f4")})
    assert (run.verdict, run.details["output"]["sqnr_db"]) == ("unsafe", pytest.approx(sqnr([9000], 2048)))
