"""An ONNX graph's constants are judged, and its quantised weights read as ONNX Runtime computes with them."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import numstab_core as ns
from tests.files.reading import read, sample

WEIGHT, EYE = 0.02 * sample(64, 64).numpy(), np.eye(64, dtype="f4")
MATMUL = helper.make_node("MatMul", ["x", "w"], ["y"])


def saved(path, nodes, initializers, functions=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [64, 64]) for name in "xy")
    tensors = [numpy_helper.from_array(np.asarray(values), name) for name, values in initializers.items()]
    graph = helper.make_graph(nodes, "graph", [x], [y], tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10, functions=functions), path
    )
    return path


def weight_at_run_time(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": EYE})[0]


def constant(value, op="Constant"):
    return helper.make_node(op, ["shape"] * (op != "Constant"), ["mask"], value=numpy_helper.from_array(value))


@pytest.mark.parametrize(
    "node",
    [
        constant(np.array(-3.4e38, "f4")),
        constant(np.array([0, -1e9], "f4")),
        constant(np.array([-1e9], "f4"), "ConstantOfShape"),
        helper.make_node("Constant", [], ["mask"], value_float=-1e9),
        helper.make_node("Constant", [], ["attention/score"], value_floats=[1.0, -1e9]),
    ],
)
@pytest.mark.parametrize("in_a_function", [False, True])
def test_a_constant_past_the_range_of_fp16_is_unsafe(tmp_path, node, in_a_function):
    functions = [helper.make_function("own", "Mask", [], node.output, [node], [])] * in_a_function
    path = saved(tmp_path / "m.onnx", [MATMUL, *[node] * (not in_a_function)], {"w": WEIGHT}, functions)
    assert ns.scan(path, ["fp16"]).verdict == "unsafe"


def test_an_infinite_mask_and_a_shape_do_no_harm(tmp_path):
    path = saved(tmp_path / "m.onnx", [constant(np.array(-np.inf, "f4")), MATMUL], {"w": WEIGHT, "axis": np.array([1])})
    assert ns.scan(path, ["fp16"]).verdict == "safe"
    assert list(read(path)[1]) == ["mask"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("grid", "settings"),
    [
        ((), {}),
        ((64,), {}),
        ((64,), {"axis": 0}),
        ((4, 64), {"axis": 0, "block_size": 16}),
        ((64, 3), {"block_size": 24}),
    ],
)
def test_dequantize_linear(tmp_path, dtype, grid, settings):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    codes, zeros = (random.integers(limits.min, limits.max + 1, shape).astype(dtype) for shape in ((64, 64), grid))
    parts = {"codes": codes, "factor": random.uniform(0.01, 0.02, grid).astype("f4"), "offset": zeros}
    path = saved(tmp_path / "m.onnx", [helper.make_node("DequantizeLinear", parts, ["w"], **settings), MATMUL], parts)
    tensors, skipped = read(path)
    assert (list(tensors), skipped) == (["codes"], {})
    np.testing.assert_array_equal(tensors["codes"], weight_at_run_time(path))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": EYE}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_what_onnx_runtime_quantised_reads_as_the_original(tmp_path, form, per_channel):
    weight = WEIGHT * np.linspace(0.5, 2, 64, dtype="f4")
    original, path = saved(tmp_path / "m.onnx", [MATMUL], {"w": weight}), tmp_path / "q.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(original, path, per_channel=per_channel)
    else:
        quantization.quantize_static(
            original, path, Calibration(), quantization.QuantFormat[form], per_channel=per_channel
        )
    tensors, _ = read(path)
    assert list(tensors) == ["w"]
    assert (abs(tensors["w"] - weight) <= abs(weight).max(0 if per_channel else None) / 253).all()


def test_weights_of_an_op_that_we_do_not_know_are_unread_with_their_scales(tmp_path):
    quantiser = MatMulNBitsQuantizer(onnx.load(saved(tmp_path / "m.onnx", [MATMUL], {"w": WEIGHT})), block_size=32)
    quantiser.process()
    quantiser.model.model.graph.initializer.append(numpy_helper.from_array(WEIGHT[0], "bias"))
    onnx.save(quantiser.model.model, path := tmp_path / "q.onnx")
    assert list(read(path)[0]) == ["bias"]
    assert ns.scan(path, ["bf16"]).verdict != "safe"
