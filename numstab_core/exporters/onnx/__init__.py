"""Writes an ONNX graph in fp16, or with quantised layers."""
