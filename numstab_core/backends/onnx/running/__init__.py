"""Runs a graph node by node on onnxruntime, and measures each node."""
