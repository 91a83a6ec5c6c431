"""What ops are, by name. The names are torch's, and any other back end translates its own."""

from numstab_core.engine import name_guesses
from numstab_core.results.outputs import origins
from numstab_core.results.vocabulary import OpType


def names(text: str) -> frozenset[str]:
    """The set of the words in the text."""
    return frozenset(text.split())


RECURRENT = names("lstm gru rnn_tanh rnn_relu")
MATMULS = RECURRENT | names(
    "linear bilinear matmul mm bmm mv dot addmm addmv addbmm baddbmm einsum tensordot grouped_mm"
)
ATTENTION = names("scaled_dot_product_attention")
TRANSPOSED_CONVOLUTIONS = names("conv_transpose1d conv_transpose2d conv_transpose3d")
CONVOLUTIONS = TRANSPOSED_CONVOLUTIONS | names("convolution conv1d conv2d conv3d")
CHAINED_PRODUCTS = RECURRENT | names("bilinear addbmm")  # on any device, each product is rounded before the next
MATMUL_LIKE = MATMULS | ATTENTION | CONVOLUTIONS
RANDOM = names(
    "dropout feature_dropout alpha_dropout feature_alpha_dropout rrelu rand randn rand_like randn_like normal "
    "uniform bernoulli exponential"
)
CASTS = names("to type type_as float double half bfloat16")
CLAMPS = names("clamp clamp_min clamp_max clip nan_to_num")
DIVISIONS = origins.DIVISIONS  # the rules need them too, and lie below this package
GROWING = names("exp exp2 expm1 sinh cosh square prod cumprod")  # finite wherever their operands are
# An infinity in the result of one of these comes of an overflow. A negative one may also come of a mask.
OVERFLOWING = GROWING | names("pow mul sum mean")
# On some device, these round their total after each term.
RUNNING_SUMS = names(
    "cumsum cumprod logcumsumexp prod addbmm index_add index_put index_reduce put scatter scatter_add scatter_reduce "
    "segment_reduce"
)
STEPS = names("ceil floor round")
SUMS = names("add sub rsub addcmul addcdiv lerp")
EPSILON_USERS = CLAMPS | {"add"}
# The constants of these ops may keep a value from 0 or 1.
GUARDS = CLAMPS | SUMS | names("where masked_fill full full_like tensor")

_TYPES = {
    OpType.MATMUL: MATMULS,
    OpType.ATTENTION: ATTENTION,
    OpType.CONV: CONVOLUTIONS,
    OpType.EMBEDDING: names("embedding embedding_bag"),
    OpType.NORM: names("layer_norm rms_norm batch_norm group_norm instance_norm"),
    OpType.ACTIVATION: names(
        "relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu tanh sigmoid log_sigmoid softplus hardtanh "
        "hardswish hardsigmoid softmax log_softmax"
    ),
    OpType.REDUCTION: names(
        "sum mean var std var_mean prod norm linalg_norm linalg_vector_norm max min amax amin logsumexp cumsum cumprod"
    ),
    OpType.OTHER: CASTS
    | names(
        "cat concat stack clone contiguous reshape flatten getitem setitem gather index_select repeat triu tril pad "
        "repeat_interleave roll flip copy tensor as_tensor arange zeros ones full zeros_like ones_like full_like"
    ),
}
_TYPE_OF = {name: op_type for op_type, group in _TYPES.items() for name in group}


def op_type(op: str, module_class: str) -> OpType:
    """The type of an op. The steps of a hand-written norm, activation or attention count as that, by their module."""
    if "loss" in op or "cross_entropy" in op:
        return OpType.LOSS
    by_name = OpType.REDUCTION if "pool" in op else _TYPE_OF.get(op, OpType.ELEMENTWISE)
    if by_name in (OpType.OTHER, OpType.EMBEDDING, OpType.CONV, OpType.NORM) or op in ("linear", "addmm"):
        return by_name
    return name_guesses.op_type_of_class(module_class) or by_name
