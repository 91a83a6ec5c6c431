"""Graphs that onnxruntime's own quantisers wrote, against their originals."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime import quantization

import numstab_core as ns
from tests.analyses.onnx.building import normal, sqnr, written

SOUNDS = [{"x": normal(1, 16, 128, seed=seed)} for seed in range(4)]


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter(SOUNDS)

    def get_next(self):
        return next(self.left, None)


def convolutions(path):
    """Three channels of conv1 are nearly dead, and have a large bias."""
    text = """g (float[1, 16, 128] x) => (float[1, 16, 128] conv2) {
        conv0 = Conv<pads = [1, 1]>(x, w0, b0)
        relu0 = Relu(conv0)
        conv1 = Conv<pads = [1, 1]>(relu0, w1, b1)
        relu1 = Relu(conv1)
        conv2 = Conv<pads = [1, 1]>(relu1, w2, b2)
    }"""
    weights = {f"w{index}": normal(16, 16, 3, seed=index) / 5 for index in range(3)}
    weights |= {f"b{index}": normal(16, seed=index) / 10 for index in range(3)}
    weights["w1"][:3] *= 1e-8
    weights["b1"][:3] = 2.5
    return written(path, text, **weights)


def test_a_saturated_bias_is_blamed_on_its_own_convolution(tmp_path):
    path, out = convolutions(tmp_path / "c.onnx"), tmp_path / "q.onnx"
    options = {"QDQDisableWeightAdjustForInt32Bias": True}
    types = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(path, out, Reader(), per_channel=True, extra_options=options, **types)
    run = ns.diff(path, out, SOUNDS)
    assert (run.verdict, run.findings[0].module) == ("unsafe", "conv1")
    assert "b1 is clipped at int32's limit in 3 channels" in run.findings[0].message


@pytest.mark.parametrize("writer", ["QDQ", "QOperator", "numstab"])
def test_a_healthy_graph_has_a_row_for_each_convolution_with_its_relu(tmp_path, writer):
    path, out = convolutions(tmp_path / "c.onnx"), tmp_path / "q.onnx"
    if writer == "numstab":
        ns.convert(path, out, "int8:channel", inputs=SOUNDS)
    else:
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, out, Reader(), quantization.QuantFormat[writer], **types)
    run = ns.diff(path, out, SOUNDS)
    assert (run.verdict, list(run.table["name"])) == ("safe", ["conv0", "conv1", "conv2"])
    assert run.table["sqnr_db"].min() > 30
    assert run.table["share"].sum() == pytest.approx(1)


def test_nodes_are_ranked_by_their_harm_under_names_that_onnxruntime_can_exclude(tmp_path):
    """`faint` has by far the larger error of its own, but adds next to nothing to the output."""
    text = """g (float[1, 16, 128] x) => (float[1, 16, 128] y) {
        faint = MatMul(x, spiky)
        main = MatMul(x, plain)
        little = Mul(faint, tiny)
        y = Add(main, little)
    }"""
    spiky = normal(128, 128)
    spiky[0, 0] = 200
    path = written(tmp_path / "m.onnx", text, spiky=spiky, plain=normal(128, 128, seed=1), tiny=np.float32(1e-3))
    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(path, out := tmp_path / "q.onnx", **unsigned)
    run = ns.diff(path, out, SOUNDS)
    rows = run.table.set_index("name")
    assert rows.loc["faint", "sqnr_db"] < rows.loc["main", "sqnr_db"] - 10
    assert (run.findings[0].module, rows.loc["main", "share"] > 0.99) == ("main", True)

    quantization.quantize_dynamic(path, mended := tmp_path / "e.onnx", nodes_to_exclude=["main"], **unsigned)
    expected, before, after = (
        onnxruntime.InferenceSession(file).run(None, SOUNDS[0])[0] for file in (path, out, mended)
    )
    assert sqnr(expected, after) > sqnr(expected, before) + 20


def test_shares_are_of_several_inputs_and_not_of_the_worst_alone(tmp_path):
    """Each half of the input meets one matrix. The one input that has only the first half is the worst."""
    text = """g (float[1, 16, 128] x) => (float[1, 16, 128] y) {
        left, right = Split<axis = 2, num_outputs = 2>(x)
        rare = MatMul(left, spiky)
        usual = MatMul(right, plain)
        y = Add(rare, usual)
    }"""
    spiky = normal(64, 128)
    spiky[0, 0] = 6
    path = written(tmp_path / "m.onnx", text, spiky=spiky, plain=normal(64, 128, seed=1))
    quantization.quantize_dynamic(path, out := tmp_path / "q.onnx", weight_type=quantization.QuantType.QUInt8)
    is_left = np.arange(128) < 64
    inputs = [{"x": normal(1, 16, 128, seed=seed) * (is_left == (seed == 3))} for seed in range(6)]
    sessions = [onnxruntime.InferenceSession(file) for file in (path, out)]
    errors = [10 ** (-sqnr(*(session.run(None, x)[0] for session in sessions)) / 10) for x in inputs]
    assert np.argmax(errors) == 3
    shares = ns.diff(path, out, inputs, output_kind="values").table.set_index("name")["share"]
    assert shares["rare"] == pytest.approx(errors[3] / sum(errors), abs=0.01)
