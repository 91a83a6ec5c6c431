"""What a node does, in the engine's words, which are torch's."""

import math
import re

from numstab_core.backends.onnx.cast_plan import MOVES
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.running.interpreter import Step
from numstab_core.engine import op_names
from numstab_core.results.vocabulary import OpType

_EXACT = {"Cast": "to", "CastLike": "to", "Max": "clamp_min", "Min": "clamp_max", "Sum": "add", "Where": "where"}
_EXACT |= {"ConstantOfShape": "full", "RNN": "rnn_tanh", "Range": "arange", "LeakyRelu": "leaky_relu"}
_EXACT |= {"LogSoftmax": "log_softmax", "ReduceL1": "norm", "ReduceL2": "norm", "ReduceSumSquare": "norm"}
_EXACT |= dict.fromkeys(["If", "Loop", "Scan"], "clone")
# onnxruntime has many fused and quantised forms of each.
_FAMILIES = {
    "MatMul|Gemm": "matmul",
    "Conv": "convolution",
    "Attention": "scaled_dot_product_attention",
    "Normalization|Norm$": "layer_norm",
    "Gelu": "gelu",
}


def function_of(node: Node) -> str:
    families = (name for pattern, name in _FAMILIES.items() if re.search(pattern, node.op))
    otherwise = "reshape" if node.op in MOVES else node.op.removeprefix("Reduce").lower()
    return _EXACT.get(node.op) or next(families, otherwise)


def op_type_of(node: Node, graph: Graph) -> OpType:
    """Exporters name a node after its module, as in /layer.0/LayerNorm/Sqrt."""
    weights = [graph.weights[name] for name in node.inputs if name in graph.weights]
    function, has_matrix = function_of(node), any(values.ndim == 2 for values in weights)
    if has_matrix and (node.op == "Gather" or function == "matmul"):
        return OpType.EMBEDDING if node.op == "Gather" else OpType.MATMUL
    module = node.scope.rpartition(".")[2] or "/".join(node.name.split("/")[:-1][-2:])
    return op_names.op_type(function, module.replace("attn", "attention"))


def work_of(step: Step) -> int:
    """About how many floating-point operations it took, if it is a product or a convolution."""
    function, (first, *others), result = function_of(step.node), step.operands or [None], step.results[0]
    if function not in op_names.MATMUL_LIKE or first is None or result is None:
        return 0
    if function != "convolution":
        return int(2 * result.size * math.prod(first.shape[-1:]))
    kernel = max((each for each in others if each is not None), key=lambda each: each.ndim)
    return int(2 * (first if "Transpose" in step.node.op else result).size * math.prod(kernel.shape[1:]))
