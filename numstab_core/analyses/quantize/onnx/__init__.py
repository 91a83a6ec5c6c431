"""Scores and rounds the layers of an ONNX graph."""
