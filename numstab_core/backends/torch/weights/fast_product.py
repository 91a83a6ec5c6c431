"""The product of two matrices in fp32, by the faster of torch's libraries."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from numstab_core.backends.torch.private import onednn_linear, packed_for_onednn

_FEWEST_ROWS, _LEAST_WORK = 48, 1 << 24  # below these, preparing its kernel costs more than it gains
_HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def fast_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient. torch would use MKL, which on AMD's processors has half of oneDNN's speed."""
    is_large = len(left) >= _FEWEST_ROWS and len(left) * right.numel() >= _LEAST_WORK
    if not (is_large and _suits_onednn(left) and _suits_onednn(right)):
        return left @ right
    weight = right.T if right.is_contiguous() else right.T.contiguous()  # with gaps, oneDNN is a hundred times slower
    return onednn_linear(left, weight)


def multiplier_for(right: Tensor, may_copy: bool = True) -> Callable[[Tensor], Tensor]:
    """A function that gives `left @ right`, for a matrix that is used many times over.

    A copy in oneDNN's own layout saves a fifth of the time, unless the rows lie together, as in a backward pass.
    """
    if not _suits_onednn(right):
        return lambda left: left @ right
    is_worth_a_copy = may_copy and not right.is_contiguous()
    return partial(onednn_linear, weight=packed_for_onednn(right.T) if is_worth_a_copy else right.T)


def _suits_onednn(matrix: Tensor) -> bool:
    return _HAS_ONEDNN and matrix.is_cpu and matrix.dtype == torch.float32
