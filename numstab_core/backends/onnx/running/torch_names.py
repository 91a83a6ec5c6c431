"""What a node does, in the engine's words, which are torch's."""

import math
import re

from numstab_core.backends.onnx.cast_plan import MOVES
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.running.interpreter import NodeStep
from numstab_core.engine import name_guesses
from numstab_core.engine.ops import op_names
from numstab_core.results.vocabulary import OpType

_EXACT = {
    "Cast": "to",
    "CastLike": "to",
    "ConstantOfShape": "full",
    "If": "clone",
    "LeakyRelu": "leaky_relu",
    "LogSoftmax": "log_softmax",
    "Loop": "clone",
    "Max": "clamp_min",
    "Min": "clamp_max",
    "Range": "arange",
    "ReduceL1": "norm",
    "ReduceL2": "norm",
    "ReduceSumSquare": "norm",
    "RNN": "rnn_tanh",
    "Scan": "clone",
    "Sum": "add",
    "Where": "where",
}
# onnxruntime has many fused and quantised forms of each.
_FAMILIES = {
    "MatMul|Gemm": "matmul",
    "Conv": "convolution",
    "Attention": "scaled_dot_product_attention",
    "Normalization|Norm$": "layer_norm",
    "Gelu": "gelu",
}


def function_of(node: Node) -> str:
    """The name of the torch function that does what the node does."""
    if node.op in _EXACT:
        return _EXACT[node.op]
    for pattern, function in _FAMILIES.items():
        if re.search(pattern, node.op):
            return function
    return "reshape" if node.op in MOVES else node.op.removeprefix("Reduce").lower()


def op_type_of(node: Node, graph: Graph) -> OpType:
    """The type of a node's op, from what it does and the module that it came from."""
    function = function_of(node)
    has_matrix = any(graph.weights[name].ndim == 2 for name in node.inputs if name in graph.weights)
    if has_matrix and node.op == "Gather":
        return OpType.EMBEDDING
    if has_matrix and function == "matmul":
        return OpType.MATMUL
    # Exporters name a node after its modules, as in /layer.0/LayerNorm/Sqrt. The innermost two count.
    modules_in_name = node.name.split("/")[:-1]
    module = node.scope.rpartition(".")[2] or "/".join(modules_in_name[-2:])
    return op_names.op_type(function, name_guesses.class_suggested_by(module))


def flops_of(step: NodeStep) -> int:
    """About how many floating-point operations a step took, if it is a product or a convolution. Else 0."""
    function = function_of(step.node)
    if function not in op_names.MATMUL_LIKE or not step.operands:
        return 0
    inputs, *others = step.operands
    result = step.results[0]
    if inputs is None or result is None:
        return 0
    if function != "convolution":
        return int(2 * result.size * math.prod(inputs.shape[-1:]))
    kernel = max((operand for operand in others if operand is not None), key=lambda operand: operand.ndim)
    applications = inputs.size if "Transpose" in step.node.op else result.size
    return int(2 * applications * math.prod(kernel.shape[1:]))
