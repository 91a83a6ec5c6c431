"""Small graphs, and ONNX's own evaluator, which really computes in fp16."""

import warnings

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator


def written(path, text, **weights):
    """`text` is a graph in ONNX's own syntax. A node is named after its first result."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "my": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    _name_nodes(model.graph)
    onnx.save(model, path)
    return path


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.output[0]
        for attribute in node.attribute:
            _name_nodes(attribute.g) if attribute.HasField("g") else None


def exported(path, model, inputs, dynamo=False):
    """With the inputs as the graph takes them."""
    names = [f"input_{place}" for place in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), inputs, path, input_names=names, dynamo=dynamo, verbose=False)
    return path, {name: value.numpy() for name, value in zip(names, inputs, strict=True)}


def evaluated(path, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(path)).run(None, inputs)


def sqnr(expected, found):
    expected = np.asarray(expected, np.float64)
    with np.errstate(all="ignore"):
        return 10 * np.log10(np.sum(expected**2) / np.sum((expected - found) ** 2))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


RMS_NORM = """g (float[batch, 16] x) => (float[batch, 16] y) {
    h = MatMul(x, up)
    square = Mul(h, h)
    mean = ReduceMean(square, axes)
    shifted = Add(mean, eps)
    root = Sqrt(shifted)
    unit = Div(h, root)
    y = MatMul(unit, down)
}"""


def rms_norm(path, scale, eps=1e-6):
    weights = {"up": scale * normal(16, 16, seed=1) / 4, "down": normal(16, 16, seed=2)}
    return written(path, RMS_NORM, **weights, axes=[-1], eps=np.float32(eps))


def attention(path, fill=-3.4028235e38):
    text = """g (float[batch, 8] x, float[batch, 8] keep) => (float[batch, 8] y) {
        scores = MatMul(x, w)
        hidden = Sub(one, keep)
        mask = Mul(hidden, fill)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }"""
    inputs = [{"x": normal(4, 8, seed=seed), "keep": np.float32([[1] * 5 + [0] * 3] * 4)} for seed in range(2)]
    return written(path, text, w=normal(8, 8), one=np.float32(1), fill=np.float32(fill)), inputs
