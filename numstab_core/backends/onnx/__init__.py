"""Runs an ONNX graph node by node on onnxruntime, rounds it as a GPU would, and writes it in 16 bits."""
