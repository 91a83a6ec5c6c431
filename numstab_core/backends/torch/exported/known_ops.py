"""The ops that a graph from a file may use. Each only computes with its arguments, and affects nothing else."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from numstab_core.backends.torch.private import result_types
from numstab_core.base.errors import NumstabError
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_names import names

# The shapes of their results depend on their operands' values, and are no larger than those allow.
SIZED_BY_VALUES = names("nonzero masked_select index index_put unique2 unique_consecutive item local_scalar_dense")
UNINITIALISED = names("empty empty_like new_empty empty_strided")

# Names have no underscores at either end, so each stands for its in-place form too. Pointwise ops are all known.
_KNOWN = (
    op_names.MATMUL_LIKE
    | op_names.RANDOM
    | op_names.CLAMPS
    | SIZED_BY_VALUES
    | UNINITIALISED
    | names(
        """alias as_strided broadcast_tensors broadcast_to cat chunk clone concat concatenate contiguous copy
        detach diag
        diag_embed diagonal expand expand_as flatten flip hstack lift_fresh_copy meshgrid moveaxis movedim mT narrow
        numpy_T permute repeat repeat_interleave reshape reshape_as roll rot90 select select_scatter slice slice_scatter
        split split_with_sizes squeeze stack swapaxes swapdims t tensor_split tile to to_copy transpose tril triu
        type_as unbind unflatten unfold unsafe_view unsqueeze view view_as vstack
        arange eye fill full full_like linspace logspace new_full new_ones new_zeros ones ones_like scalar_tensor zero
        zeros zeros_like randint hann_window hamming_window
        embedding embedding_bag gather index_add index_copy index_fill index_select masked_fill masked_scatter one_hot
        scatter scatter_add scatter_reduce take_along_dim where bucketize searchsorted isin
        all amax amin aminmax any argmax argmin argsort count_nonzero cummax cummin cumprod cumsum diff logcumsumexp
        logsumexp max mean median min nanmean nansum norm prod sort std std_mean sum topk trace var var_mean
        linalg_norm linalg_vector_norm linalg_cross linalg_matmul cross outer cdist cosine_similarity pairwise_distance
        batch_norm group_norm instance_norm layer_norm rms_norm native_batch_norm_legit_no_training native_dropout
        native_batch_norm_legit native_group_norm
        native_layer_norm weight_norm lstm_cell gru_cell rnn_relu_cell rnn_tanh_cell
        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish prelu relu
        relu6 safe_softmax selu sigmoid silu softmax softplus softshrink tanh threshold
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
        adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d max_pool2d_with_indices
        affine_grid_generator grid_sampler grid_sampler_2d col2im im2col channel_shuffle pixel_shuffle pixel_unshuffle
        upsample_bicubic2d upsample_bicubic2d_aa upsample_bilinear2d upsample_bilinear2d_aa upsample_linear1d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest_exact1d upsample_nearest_exact2d
        upsample_trilinear3d pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
        binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss huber_loss kl_div l1_loss mse_loss
        nll_loss_nd smooth_l1_loss
        complex conj imag polar real view_as_complex view_as_real fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn
        fft_c2c fft_c2r fft_r2c fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn stft
        add sub rsub mul div pow square floor_divide true_divide multiply divide subtract negative absolute and or xor
        iand ior eq ne lt le gt ge isclose isfinite special_erf special_expit sym_size sym_numel"""
    )
)
_GIVE_A_NUMBER = names("sym_size sym_numel item local_scalar_dense")
# These only assert what held for the exported types and sizes.
ASSERTIONS = names("assert_tensor_metadata assert_scalar assert_async sym_constrain_range sym_constrain_range_for_size")

# What a graph computes sizes with. A power is a float, which cannot grow without bound.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in "add sub mul truediv floordiv mod neg pos".split()},
    **{f"_operator.{name}": getattr(operator, name) for name in "eq ne lt le gt ge and_ or_".split()},
    "_operator.pow": lambda base, exponent: type(base * exponent)(math.pow(base, exponent)),
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_not": operator.not_,
    "torch._sym_sqrt": math.sqrt,
}
_LARGEST_SIZE = 2**63


def calculate(target: str, *numbers: Any) -> Any:
    """Apply one of `ARITHMETIC` to plain numbers. Raises ValueError for anything else, or for a huge number."""
    if not all(
        isinstance(number, float) or (isinstance(number, int) and abs(number) <= _LARGEST_SIZE) for number in numbers
    ):
        raise ValueError(f"{target} takes only numbers of up to 64 bits")
    return ARITHMETIC[target](*numbers)


def base_name(target: str) -> str:
    """The name of an ATen op without its overload and its outer underscores. It is empty for any other target."""
    parts = target.split(".")
    return parts[3].strip("_") if len(parts) == 5 and parts[:3] == ["torch", "ops", "aten"] else ""


def known_op(target: str, label: str) -> Any:
    """The op that a node names, such as "torch.ops.aten.add.Tensor". Raises NumstabError unless it is known."""
    name = base_name(target)
    op: Any = None
    if name:
        packet, overload = target.split(".")[3:]
        overloads = getattr(torch.ops.aten, packet, None)
        if hasattr(overloads, "overloads") and overload in overloads.overloads():  # type: ignore[union-attr]
            op = getattr(overloads, overload)
    is_known = op is not None and (name in _KNOWN or torch.Tag.pointwise in op.tags)
    # TorchScript has overloads of the same names for lists and strings.
    if is_known and (name in _GIVE_A_NUMBER or result_types(op) <= {"Tensor", "List[Tensor]"}):
        return op
    raise NumstabError(
        f"{label} uses {target.removeprefix('torch.ops.')[:100]}, which is not among the ops that numstab runs from a "
        "file. Give the module itself, in Python or as file.py:function."
    )
