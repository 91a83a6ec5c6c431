"""What a fused node holds inside is judged as if it were a value of the graph."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import numstab_core as ns
from tests.analyses.onnx.building import normal, sqnr, written

WIDTH = 64
X = normal(1, 8, WIDTH)
ONES = np.ones(WIDTH, np.float32)
SIGNATURE = f"g (float[1, 8, {WIDTH}] x) => (float[1, 8, {WIDTH}] y)"


def peak_in(finding):
    return float(re.search(r"reaches ([\d,]+)", finding.message)[1].replace(",", ""))


def attention(path, query_gain, key_gain):
    weights = normal(WIDTH, 3 * WIDTH, seed=1) / 8
    weights[:, :WIDTH] *= query_gain
    weights[:, WIDTH : 2 * WIDTH] *= key_gain
    text = f"{SIGNATURE} {{ y = com.microsoft.Attention<num_heads = 4>(x, w, b) }}"
    return written(path, text, w=weights, b=np.zeros(3 * WIDTH, np.float32)), X @ weights


def test_a_query_that_overflows_inside_attention_is_unsafe_and_a_plan_keeps_the_node_wide(tmp_path):
    path, projected = attention(tmp_path / "a.onnx", 4e4, 1e-4 / 4)
    run = ns.trace(path, {"x": X})
    assert (run.verdict, run.findings[0].op) == ("unsafe", "Attention")
    assert "query" in run.findings[0].message
    assert peak_in(run.findings[0]) == pytest.approx(abs(projected[..., :WIDTH]).max(), rel=1e-3)
    assert ns.trace(path, {"x": X}, "bf16").verdict == "safe"
    plan = ns.plan(path, {"x": X})
    assert not any(fix.met and fix.format == "fp16" and "y" not in fix.modules for fix in plan.fixes)


def test_healthy_attention_is_safe(tmp_path):
    assert ns.trace(attention(tmp_path / "a.onnx", 1, 1)[0], {"x": X}).verdict == "safe"


@pytest.mark.parametrize(
    "node",
    [
        "y = com.microsoft.MultiHeadAttention<num_heads = 4>(large, large, x)",
        "y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 4>(large, large, x, , , last, all)",
    ],
)
def test_scores_that_only_some_kernels_hold_in_fp16_are_risky(tmp_path, node):
    text = f"{SIGNATURE} {{ large = Mul(x, gain) {node} }}"
    path = written(tmp_path / "a.onnx", text, gain=np.float32(256), last=np.int32([7]), all=np.int32(8))
    heads = (256 * X).reshape(8, 4, 16)
    run = ns.trace(path, {"x": X})
    assert run.verdict == "risky"
    assert peak_in(run.findings[0]) == pytest.approx(abs(np.einsum("qhc,khc->hqk", heads, heads)).max() / 4, rel=1e-2)


NORMS = {
    "after an Add": "sum = Add(x, skip) y = LayerNormalization(sum, gamma)",
    "fused with it": "y = com.microsoft.SkipLayerNormalization(x, skip, gamma)",
    "without a mean": "y = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gamma)",
}


def norm(path, nodes, outlier):
    skip = np.zeros_like(X)
    skip[0, 3, 5] = outlier
    text = f"{SIGNATURE} {{ {nodes.replace('y =', 'norm =')} y = MatMul(norm, w) }}"
    return written(path, text, skip=skip, gamma=ONES, w=normal(WIDTH, WIDTH)), X + skip


@pytest.mark.parametrize("nodes", NORMS.values(), ids=NORMS)
def test_a_variance_that_overflows_is_found_and_its_node_is_written_in_fp32(tmp_path, nodes):
    path, summed = norm(tmp_path / "n.onnx", nodes, 9000)
    run = ns.trace(path, {"x": X})
    assert (run.verdict, run.findings[0].module) == ("risky", "norm")
    assert peak_in(run.findings[0]) == pytest.approx(np.square(summed).mean(-1).max(), rel=1e-2)
    assert ns.convert(path, plain := tmp_path / "plain.onnx", "fp16", inputs={"x": X}).verdict == "risky"
    assert ns.diff(path, plain, {"x": X}).verdict == "risky"

    conversion = ns.convert(path, fixed := tmp_path / "fixed.onnx", plan=ns.plan(path, {"x": X}), inputs={"x": X})
    assert conversion.verdict == "safe"
    types = {tensor.name: tensor.data_type for tensor in onnx.load(fixed).graph.initializer}
    assert (types["gamma"], types["w"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    assert ns.trace(norm(tmp_path / "twin.onnx", nodes, 300)[0], {"x": X}).verdict == "safe"


def test_a_variance_that_underflows_with_its_epsilon_is_risky_and_a_plan_keeps_the_node_wide(tmp_path):
    text = f"{SIGNATURE} {{ norm = LayerNormalization<epsilon = 1e-12>(x, gamma) y = MatMul(norm, w) }}"
    path = written(tmp_path / "n.onnx", text, gamma=ONES, w=normal(WIDTH, WIDTH))
    usual = [{"x": normal(1, 8, WIDTH, seed=seed)} for seed in range(12)]
    faint = [*usual[:5], {"x": X * 1e-4}, *usual[5:]]
    assert np.float16((X * 1e-4).var()) + np.float16(1e-12) == 0
    run = ns.trace(path, faint)
    assert (run.verdict, "divide by zero" in run.findings[0].message) == ("risky", True)
    assert (ns.trace(path, usual).verdict, ns.trace(path, faint, "bf16").verdict) == ("safe", "safe")
    assert ns.convert(path, tmp_path / "fixed.onnx", plan=ns.plan(path, faint), inputs=faint).verdict == "safe"


def test_a_scheme_rounds_the_weights_inside_attention(tmp_path):
    path, _ = attention(tmp_path / "a.onnx", 1, 1)
    inputs = [{"x": normal(1, 8, WIDTH, seed=seed)} for seed in range(4)]
    run = ns.trace(path, inputs, "int4:group32")
    conversion = ns.convert(path, out := tmp_path / "q.onnx", "int4:group32", inputs=inputs)
    before, after = (
        np.concatenate([onnxruntime.InferenceSession(file).run(None, x)[0] for x in inputs]) for file in (path, out)
    )
    assert run.details["output"]["sqnr_db"] == pytest.approx(sqnr(before, after), abs=0.5)
    assert (run.verdict, conversion.verdict) == ("risky", "risky")
    assert out.stat().st_size < path.stat().st_size / 4


def test_weights_that_no_scheme_can_round_leave_the_verdict_open(tmp_path):
    text = f"{SIGNATURE} {{ fused = com.microsoft.FusedMatMul(x, inner) y = MatMul(fused, w) }}"
    run = ns.trace(written(tmp_path / "f.onnx", text, inner=normal(64, 64), w=normal(64, 64)), {"x": X}, "W8A8")
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["FusedMatMul in fused"])
    assert "50% of the bytes" in run.skipped[0].reason


def test_one_input_among_many_is_enough_to_find_it(tmp_path):
    path = written(tmp_path / "n.onnx", f"{SIGNATURE} {{ y = LayerNormalization(x, gamma) }}", gamma=ONES)
    gains = [1] * 10 + [200, 512] + [1] * 10
    run = ns.trace(path, [{"x": gain * normal(1, 8, WIDTH, seed=seed)} for seed, gain in enumerate(gains)])
    assert (run.findings[0].kind, peak_in(run.findings[0]) > 512**2) == ("overflow", True)


def test_a_variance_over_pixels_is_measured_for_each_channel(tmp_path):
    text = "g (float[1, 4, 32] x) => (float[1, 4, 32] y) { y = InstanceNormalization(x, gamma, gamma) }"
    x = normal(1, 4, 32) * np.float32([1, 400, 1, 1])[:, None]
    run = ns.trace(written(tmp_path / "n.onnx", text, gamma=ONES[:4]), {"x": x})
    assert peak_in(run.findings[0]) == pytest.approx(x[0, 1].var(), rel=1e-2)


def test_a_fused_op_whose_inside_is_unknown_is_not_safe_in_fp16(tmp_path):
    text = """g (float[8, 16] x) => (float[8, 16] y) {
        routes = MatMul(x, router)
        y = com.microsoft.MoE<k = 2, activation_type = "relu">(x, routes, up, , down)
    }"""
    path = written(tmp_path / "m.onnx", text, router=normal(16, 2), up=normal(2, 16, 16), down=normal(2, 16, 16))
    run = ns.trace(path, {"x": normal(8, 16)})
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["MoE in y"])
