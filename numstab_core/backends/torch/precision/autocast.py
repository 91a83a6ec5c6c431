"""CUDA's autocast rules, for use on a CPU, whose own rules leave softmax, norms and sums in half precision.

The lists follow ATen/autocast_mode.h, and a test holds them to real autocast on fake tensors. A function under
`custom_fwd(device_type="cuda")` does not see that this autocast is on, so its backward pass may raise.
"""

import torch

from numstab_core.backends.torch.interception.intercept import Call

# Autocast runs these ops in 16 bits.
LOWER = frozenset(
    """convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu addmm addmv
    addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention linalg_matmul matrix_power linalg_matrix_power
    lstm gru rnn_tanh rnn_relu""".split()  # the last line through cuDNN
)
# It runs these in fp32.
FLOAT32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest_exact1d
    upsample_nearest2d upsample_nearest_exact2d upsample_nearest3d upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d upsample_bicubic2d_aa
    prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm
    square rdiv linalg_norm nll_loss_nd cross_entropy_loss arccos arcsin pairwise_distance trapezoid trapz sum_to_size
    cumulative_trapezoid special_softmax special_log_softmax special_logsumexp special_expm1 special_log1p
    special_erfinv""".split()  # the last three lines are made of the others
)
# It runs these in the widest type among their operands.
WIDEST = frozenset("addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add".split())


def autocast(call: Call, low: torch.dtype) -> Call:
    """The call with its operands cast as CUDA would cast them."""
    if call.op == "binary_cross_entropy":
        raise RuntimeError("binary_cross_entropy is unsafe to autocast; use binary_cross_entropy_with_logits")
    if call.in_place:
        return call
    if call.op in LOWER:
        dtype = low
    elif call.op in FLOAT32 or (call.op in WIDEST and any(t.dtype == torch.float32 for t in call.operands)):
        dtype = torch.float32
    else:
        return call
    return call.mapped(lambda tensor: tensor if tensor.dtype == torch.float64 else tensor.to(dtype))
