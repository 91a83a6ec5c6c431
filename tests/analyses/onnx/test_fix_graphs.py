"""A graph's plan is written as a file that ONNX accepts, and that works in real fp16."""

import ast
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import numstab_core as ns
from numstab_core.cli.main import app
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.rounding import with_rounding_noise
from tests.analyses.onnx.building import attention, evaluated, exported, normal, rms_norm, sqnr, written
from tests.models import failures


def fixed(path, inputs, **budget):
    """The plan, and the SQNR of its file on the last input, by ONNX's evaluator."""
    plan = ns.plan(path, inputs, **budget)
    plan.save(path.with_name("plan.json"))
    done = ns.convert(path, half := path.with_name("half.onnx"), plan=path.with_name("plan.json"), inputs=inputs)
    assert (plan.met, done.verdict, done.fp32_nodes) == (True, "safe", plan.fixes[0].modules)
    onnx.checker.check_model(half, full_check=True)
    session = onnxruntime.InferenceSession(half)
    assert not any("16" in each.type for each in (*session.get_inputs(), *session.get_outputs()))
    return plan.fixes[0], sqnr(evaluated(path, inputs[-1])[0], evaluated(half, inputs[-1])[0])


def test_a_mask_is_clamped_and_nothing_stays_wide(tmp_path):
    fix, real = fixed(*attention(tmp_path / "model.onnx"))
    assert (fix.kind, fix.modules, fix.precision.graph.constants, real > 50) == ("clamp", (), {"fill": -1e4}, True)


def test_an_epsilon_is_raised(tmp_path):
    inputs = [{"x": normal(4, 16, seed=seed) * np.float32([[1], [1], [1], [0]])} for seed in range(2)]
    fix, real = fixed(rms_norm(tmp_path / "model.onnx", 1, eps=1e-12), inputs)
    assert (fix.modules, fix.precision.graph.constants, real > 50) == ((), {"eps": 2.0**-24}, True)


def test_only_the_nodes_that_hold_large_values_stay_wide(tmp_path):
    fix, real = fixed(rms_norm(tmp_path / "model.onnx", 300), [{"x": normal(4, 16, seed=seed)} for seed in range(2)])
    assert (fix.modules, real > 50, fix.headroom_bits >= 2) == (("square", "mean", "shifted", "root"), True, True)
    casts = [node for node in onnx.load(tmp_path / "half.onnx").graph.node if node.op_type == "Cast"]
    assert f"adds {len(casts)} casts" in fix.summary
    assert len(casts) == 4  # in, out, and round the norm
    assert ast.literal_eval(ast.parse(fix.code).body[1].value) == list(fix.modules)


def test_a_large_number_that_is_no_mask_is_not_clamped(tmp_path):
    text = "g (float[16] x) => (float[16] y) { large = Mul(x, factor)  back = Div(large, divisor)  y = Tanh(back) }"
    path = written(tmp_path / "model.onnx", text, factor=np.float32(-1e6), divisor=np.float32(1000))
    fix, real = fixed(path, [{"x": normal(16, seed=seed) / 1000} for seed in range(2)])
    assert (fix.precision.graph.constants, "large" in fix.modules, real > 50) == ({}, True, True)


def test_a_loss_of_precision_is_mended_by_the_few_nodes_that_make_it(tmp_path):
    layers = "".join(f"h{n + 1} = MatMul(h{n}, w{n})\n" for n in range(8))
    layers = layers.replace(
        "h5 = MatMul(h4,", "lifted = Add(h4, offset) lowered = Sub(lifted, offset) h5 = MatMul(lowered,"
    )
    weights = {f"w{n}": np.linalg.qr(normal(32, 32, seed=n))[0] for n in range(8)}
    path = written(
        tmp_path / "m.onnx",
        f"g (float[4, 32] h0) => (float[4, 32] h8) {{ {layers} }}",
        **weights,
        offset=np.float32(1024),
    )
    fix, real = fixed(path, [{"h0": normal(4, 32, seed=seed)} for seed in range(2)], min_sqnr_db=50)
    assert (fix.modules, real > 50) == (("lifted", "lowered"), True)


@pytest.mark.parametrize(
    "case",
    [
        failures.rmsnorm_square_overflow,
        failures.normalize_eps_vanishes,
        failures.mask_minus_1e9_raises,
        failures.additive_mask_full_row,
        failures.feed_forward_overflow,
    ],
)
def test_each_exported_failure_gets_a_fix_that_real_fp16_bears_out(tmp_path, case):
    path, inputs = exported(tmp_path / "model.onnx", *case())
    scaled = [
        {name: x * np.float32(gain) if x.dtype == np.float32 else x for name, x in inputs.items()}
        for gain in np.linspace(0.9, 1, 8)
    ]
    assert fixed(path, scaled)[1] > 30


def test_a_fix_that_fails_on_the_held_out_input_is_not_met(tmp_path):
    plan = ns.plan(rms_norm(tmp_path / "model.onnx", 1), [normal(4, 16), normal(4, 16) * 1000])
    assert not any(fix.met for fix in plan.fixes if not fix.modules)
    assert next(fix for fix in plan.fixes if fix.kind == "cast").held_out.sqnr_db < 50


def test_a_plain_conversion_is_judged_by_its_written_file(tmp_path):
    path = rms_norm(tmp_path / "model.onnx", 300)
    result = CliRunner().invoke(app, ["convert", str(path), str(tmp_path / "half.onnx"), "--format", "fp16", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (1, "unsafe")
    assert {tensor.data_type for tensor in onnx.load(tmp_path / "half.onnx").graph.initializer} == {7, 10}


def test_a_plain_conversion_refuses_to_make_a_constant_infinite(tmp_path):
    path, inputs = attention(tmp_path / "model.onnx")
    with pytest.raises(ns.NumstabError, match="would overflow: fill"):
        ns.convert(path, tmp_path / "half.onnx", "fp16")
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert ns.convert(path, tmp_path / "kept.onnx", "fp16", overflow="keep", inputs=inputs).fp32_nodes == ("mask",)
    ns.convert(path, tmp_path / "half.onnx", "fp16", overflow="saturate", inputs=inputs)
    assert sqnr(evaluated(path, inputs[0])[0], evaluated(tmp_path / "half.onnx", inputs[0])[0]) > 50


def test_what_cannot_be_written_is_refused(tmp_path):
    path, other = rms_norm(tmp_path / "model.onnx", 300), attention(tmp_path / "other.onnx")[0]
    for source, options, message in (
        (path, {}, "Use fp16"),
        (other, {"plan": ns.plan(path)}, "made for another graph"),
        (path, {"plan": ns.plan(*failures.feed_forward_overflow())}, "for a torch model"),
        ({"w": normal(4)}, {"format": "fp16"}, "Only an ONNX model"),
    ):
        with pytest.raises(ns.NumstabError, match=message):
            ns.convert(source, tmp_path / "half.onnx", **options)
    with pytest.raises(ns.NumstabError, match="exists"):
        ns.convert(path, other, "fp16")


def test_a_fix_for_a_yes_or_no_output_keeps_the_comparison_wide_too(tmp_path):
    text = "g (float[500] x) => (bool[500] y) { h = Tanh(x)  lifted = Add(h, offset)  y = Greater(lifted, limit) }"
    path = written(tmp_path / "m.onnx", text, offset=np.float32(3000), limit=np.float32(3000.25))
    plan, x = ns.plan(path), {"x": normal(500, seed=9)}
    assert ns.convert(path, half := tmp_path / "half.onnx", plan=plan).verdict == "safe"
    assert (plan.fixes[0].modules, np.mean(evaluated(path, x)[0] != evaluated(half, x)[0]) < 0.01) == (
        ("lifted", "y"),
        True,
    )


def test_a_graph_is_widened_to_fp32(tmp_path):
    ns.convert(rms_norm(tmp_path / "m.onnx", 1), half := tmp_path / "half.onnx", "fp16")
    assert ns.convert(half, tmp_path / "wide.onnx", "fp32").verdict == "safe"
    assert {tensor.data_type for tensor in onnx.load(tmp_path / "wide.onnx").graph.initializer} == {1, 7}


ROUNDS_INSIDE = """g (float[batch, 16] x) => (float[batch, 16] y) {
    h = MatMul(x, w)
    steps = Ceil(h)
    little = Mul(steps, tiny)
    y = Add(h, little)
}"""


def test_a_graph_that_rounds_to_whole_numbers_needs_eight_real_inputs(tmp_path):
    path = written(tmp_path / "m.onnx", ROUNDS_INSIDE, w=normal(16, 16), tiny=np.float32(1e-3))
    inputs = [{"x": normal(4, 16, seed=seed)} for seed in range(8)]
    too_few = ns.plan(path, inputs[:2] * 4)
    assert not too_few.met
    assert "at least 8 real inputs, and there are 2" in str(too_few)
    assert {check.status for check in too_few.checks} == {"passed", "open"}
    assert ns.plan(path, inputs).met


def test_inputs_that_cannot_be_varied_are_too_few(tmp_path):
    text = "g (uint8[1, 16] pixels) => (float[1, 16] y) { x = Cast<to = 1>(pixels) y = MatMul(x, w) }"
    path = written(tmp_path / "m.onnx", text, w=normal(16, 16))
    inputs = [{"pixels": np.random.default_rng(seed).integers(0, 255, (1, 16), np.uint8)} for seed in range(8)]
    too_few = ns.plan(path, inputs[:3])
    assert not too_few.met
    assert "at least 8 real inputs, and there are 3" in str(too_few)
    assert ns.plan(path, inputs).met


def test_few_inputs_are_varied_so_that_a_value_which_fp16_happens_to_hold_proves_nothing(tmp_path):
    text = "g (float[1, 64] x) => (float[1, 64] y) { large = Add(x, offset) y = Sub(large, offset) }"
    path = written(tmp_path / "m.onnx", text, offset=np.float32(512))
    halves = {"x": np.rint(normal(1, 64)) + np.float32(0.5)}  # which are exact next to 512
    assert ns.trace(path, halves, output_kind="values").verdict == "safe"
    plan = ns.plan(path, halves, output_kind="values")
    assert "added 7 more" in plan.evidence
    assert not next(fix for fix in plan.fixes if fix.kind == "cast").met


def test_a_fix_must_hold_input_by_input_and_not_only_on_average(tmp_path):
    """Next to 24, fp16 leaves an error of 2**-6 / 12**0.5, so the quiet inputs have 36 dB and the loud ones 53."""
    text = "g (float[1, 256] x) => (float[1, 256] y) { large = Add(x, offset) y = Sub(large, offset) }"
    path = written(tmp_path / "m.onnx", text, offset=np.float32(24))
    inputs = [{"x": gain * normal(1, 256, seed=seed)} for seed, gain in enumerate([2, 2, 0.3, 0.3, 2, 2, 2, 2])]
    plain = next(fix for fix in ns.plan(path, inputs, min_sqnr_db=45, output_kind="values").fixes if fix.kind == "cast")
    assert (plain.searched.sqnr_db > 45, plain.held_out.sqnr_db > 45, plain.met) == (True, True, False)


def test_the_noise_that_a_search_uses_is_as_large_as_rounding_and_does_not_depend_on_the_last_bits():
    values = normal(100_000)
    noisy, nudged = (
        with_rounding_noise(x, FORMATS["fp16"], seed=7) - x for x in (values, values * np.float32(1 + 1e-4))
    )
    assert noisy.std() == pytest.approx((values.astype(np.float16) - values).std(), rel=0.03)
    assert np.corrcoef(noisy, nudged)[0, 1] > 0.99
    assert list(with_rounding_noise(np.float32([3, 1e5, 1e-9]), FORMATS["fp16"], seed=7)) == [3, np.inf, 0]
