"""What is computed from logits. It goes a few rows at a time, since a long text's logits can be gigabytes."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.kernels.divergence import near_divergences

_BLOCK_ELEMENTS = 1 << 18  # copies of this many stay in the cache


def _rows(logits: Tensor) -> int:
    return max(_BLOCK_ELEMENTS // logits.shape[-1], 1)


def _blocks(*values: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(value.detach().reshape(-1, value.shape[-1]).split(_rows(value)) for value in values), strict=True)


def compared(reference: Tensor, candidate: Tensor) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """For each row: KL(reference, candidate), and each side's first choice."""
    columns = []
    for first, second in _blocks(reference, candidate):
        first = first if first.itemsize >= 4 else first.float()
        x, y = as_array(first), as_array(second := second.to(first.dtype))
        kl = near_divergences(x, y, as_array(first.softmax(-1)))
        if far := np.flatnonzero(np.isnan(kl)).tolist():
            log_p, log_q = first[far].log_softmax(-1, torch.float64), second[far].log_softmax(-1, torch.float64)
            kl[far] = as_array((log_p.exp() * (log_p - log_q)).nansum(-1))  # a masked choice gives 0 * NaN
        columns.append((kl, x.argmax(-1), y.argmax(-1)))
    kl, chosen, other = map(np.concatenate, zip(*columns, strict=True))
    return kl, chosen, other


def shape_as_kl(noise: Tensor, logits: Tensor, rows: int) -> Tensor:
    """Changes Gaussian noise, in place, so that its covariance is the Hessian of the mean KL over `rows`."""
    for part, values in _blocks(noise, logits):
        p = values.softmax(-1)
        part *= p.sqrt()
        part.addcmul_(p, part.sum(-1, keepdim=True), value=-1).div_(math.sqrt(2 * rows))
    return noise


def kl_for_each_noise(logits: Tensor) -> float:
    """The KL that an even error costs, over that error's energy as a share of the signal's."""
    doubt = energy = 0.0
    for (values,) in _blocks(logits):
        doubt += len(values) - float(values.float().softmax(-1).square().sum())
        energy += float(values.float().nan_to_num(0, 0, 0).square().sum())
    return doubt * logits.shape[-1] / logits.numel() / 2 * energy / logits.numel()


def surprises(logits: Tensor, tokens: Tensor) -> NDArray[np.float64]:
    """Each row's negative log-probability for its token."""
    blocks = zip(_blocks(logits), tokens.split(_rows(logits)), strict=True)
    found = [cross_entropy(values.float(), own.to(values.device), reduction="none") for (values,), own in blocks]
    return as_array(torch.cat(found).double())
