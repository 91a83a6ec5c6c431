"""What torch's functions are, by name."""

from collections.abc import Callable
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
MATMULS = RECURRENT | _names("linear bilinear matmul mm bmm mv dot addmm addmv addbmm baddbmm einsum tensordot")
ATTENTION = _names("scaled_dot_product_attention")
CONVOLUTIONS = _names("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
RANDOM = _names(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout rrelu rand randn rand_like randn_like normal "
    "uniform bernoulli exponential"
)
CASTS = _names("to type type_as float double half bfloat16")
CLAMPS = _names("clamp clamp_min clamp_max clip nan_to_num")
SUMS = _names("add sub rsub addcmul addcdiv lerp")
# These compute nothing, or give memory that holds no values yet.
PASSIVE = _names(
    "get set size dim numel stride len item tolist is_floating_point empty empty_like new_empty backward grad"
)

_TYPES = {
    "matmul": MATMULS,
    "attention": ATTENTION,
    "conv": CONVOLUTIONS,
    "embedding": _names("embedding embedding_bag"),
    "norm": _names("layer_norm rms_norm batch_norm group_norm instance_norm"),
    "activation": _names(
        "relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu tanh sigmoid log_sigmoid softplus hardtanh "
        "hardswish hardsigmoid softmax log_softmax"
    ),
    "reduction": _names(
        "sum mean var std var_mean prod norm linalg_norm linalg_vector_norm max min amax amin logsumexp cumsum cumprod"
    ),
    "other": CASTS
    | _names(
        "cat concat stack clone contiguous reshape flatten getitem setitem gather index_select repeat triu tril pad "
        "repeat_interleave roll flip copy tensor as_tensor arange zeros ones full zeros_like ones_like full_like"
    ),
}
_TYPE_OF = {name: op_type for op_type, names in _TYPES.items() for name in names}
_ALIASES = {"truediv": "div", "rtruediv": "rdiv", "radd": "add", "rmul": "mul", "rmatmul": "matmul", "rpow": "pow"}
_IN_PLACE_OPERATORS = _names(
    "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__ __setitem__"
)


def describe(function: Callable[..., Any]) -> tuple[str, bool]:
    """A function's plain name, the same for `x + y`, `x.add(y)` and `x += y`, and whether it works in place."""
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if name == "__get__":  # a property; few of them give tensors
        prop = getattr(getattr(function, "__self__", None), "__name__", "")
        return (prop if prop in ("T", "mT", "data") else "get"), False
    if name in _IN_PLACE_OPERATORS:
        plain = name.strip("_").removeprefix("i")
        return _ALIASES.get(plain, plain), True
    plain = name.strip("_")
    return _ALIASES.get(plain, plain), name.endswith("_") and not name.endswith("__") and plain != "requires_grad"


def op_type(op: str, module_class: str) -> str:
    """The steps of a hand-written norm, activation or attention count as that, by their module's class."""
    own = (
        "loss"
        if "loss" in op or "cross_entropy" in op
        else "reduction"
        if "pool" in op
        else _TYPE_OF.get(op, "elementwise")
    )
    kind = module_class.lower()
    if own in ("other", "embedding", "conv", "norm", "loss") or op in ("linear", "addmm"):
        return own
    for word, found in (("norm", "norm"), ("attention", "attention"), ("activation", "activation"), ("loss", "loss")):
        if word in kind:
            return found
    return own
