"""The inputs of ONNX graphs and exported programs."""
