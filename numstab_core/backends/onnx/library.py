"""The two libraries of the `onnx` extra, which this folder takes from here."""

from numstab_core.base.extras import extra_library

onnx = extra_library("onnx", "onnx", "Running ONNX")
onnxruntime = extra_library("onnxruntime", "onnx", "Running ONNX")

FLOAT, FLOAT16, BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
