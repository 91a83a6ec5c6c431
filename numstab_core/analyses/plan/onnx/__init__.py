"""The plan for an ONNX graph: constants to move, and nodes to keep in fp32."""
