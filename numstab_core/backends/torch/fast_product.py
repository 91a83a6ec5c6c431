"""The product of two matrices in fp32, by the faster of torch's libraries."""

import torch
from torch import Tensor

from numstab_core.backends.torch.private import onednn_linear

_FEWEST_ROWS, _LEAST_WORK = 48, 1 << 24  # below these, preparing its kernel costs more than it gains


def fast_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient. torch would use MKL, which on AMD's processors has half of oneDNN's speed."""
    is_plain = left.is_cpu and left.dtype == right.dtype == torch.float32
    is_large = len(left) >= _FEWEST_ROWS and len(left) * right.numel() >= _LEAST_WORK
    if not (is_plain and is_large and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return left @ right
    return onednn_linear(left, right.T)
