"""The two libraries of the `onnx` extra, which this folder takes from here."""

from numstab_core.base.extras import import_extra

onnx = import_extra("onnx", "onnx", "Running ONNX")
onnxruntime = import_extra("onnxruntime", "onnx", "Running ONNX")

FLOAT, FLOAT16, BFLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
