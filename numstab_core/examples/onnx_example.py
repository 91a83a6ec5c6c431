"""The ONNX example: attention as transformers exports it, which is NaN once it is cast to fp16.

Its mask is (1 - attention_mask) * finfo(float32).min. In 16 bits that constant is -inf, and 0 times -inf is NaN.
"""

import tempfile
from pathlib import Path

import numpy as np

from numstab_core.backends.onnx.library import FLOAT, onnx
from numstab_core.base.progress import Progress
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources import onnx_models
from numstab_core.models.sources.loaded_model import LoadedModel

_WIDTH = 32
_TOKENS = 16
_BATCHES = 8

_GRAPH = f"""<ir_version: 10, opset_import: ["": 21]>
attention (float[batch, tokens, {_WIDTH}] embeddings, int64[batch, tokens] attention_mask)
    => (float[batch, tokens, {_WIDTH}] last_hidden_state) {{
    expand = Unsqueeze(attention_mask, query_axis)
    keep = Cast<to = {FLOAT}>(expand)
    padding = Sub(one, keep)
    mask = Mul(padding, finfo_min)
    query = MatMul(embeddings, query_weight)
    key = MatMul(embeddings, key_weight)
    value = MatMul(embeddings, value_weight)
    transpose = Transpose<perm = [0, 2, 1]>(key)
    scores = MatMul(query, transpose)
    scale = Div(scores, root_of_width)
    add_mask = Add(scale, mask)
    softmax = Softmax(add_mask)
    context = MatMul(softmax, value)
    last_hidden_state = MatMul(context, output_weight)
}}"""


def load_graph(label: str, progress: Progress) -> LoadedModel:
    """Build the example with its inputs, each of which has one more token of padding.

    It is written to a file and read back, as a user's own would be.
    """
    random = np.random.default_rng(0)
    floats = {"one": 1.0, "finfo_min": np.finfo(np.float32).min, "root_of_width": _WIDTH**0.5}
    constants = {name: np.asarray(value, np.float32) for name, value in floats.items()}
    for name in ("query", "key", "value", "output"):
        constants[f"{name}_weight"] = random.normal(0, _WIDTH**-0.5, (_WIDTH, _WIDTH)).astype(np.float32)

    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in constants.items())
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "query_axis"))
    for node in model.graph.node:
        node.name = f"attention.{node.output[0]}"
    batches = [
        {
            "embeddings": random.normal(size=(1, _TOKENS, _WIDTH)),
            "attention_mask": np.arange(_TOKENS)[None] < _TOKENS - padding,
        }
        for padding in range(_BATCHES)
    ]
    with tempfile.TemporaryDirectory(prefix="numstab-") as folder:
        path = Path(folder, "attention.onnx")
        onnx.save(model, path)
        return onnx_models.load(path, InputOptions(batches), progress, label)
