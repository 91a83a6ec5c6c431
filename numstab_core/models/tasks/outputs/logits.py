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


def _rows_in_a_block(logits: Tensor) -> int:
    return max(_BLOCK_ELEMENTS // logits.shape[-1], 1)


def _blocks(*values: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few rows of each tensor, block after block."""
    matrices = [value.detach().reshape(-1, value.shape[-1]) for value in values]
    return zip(*(matrix.split(_rows_in_a_block(matrix)) for matrix in matrices), strict=True)


def compare_logits(
    reference: Tensor, candidate: Tensor
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Compares logits row by row. Returns KL(reference, candidate), the reference's first choice, and the other's."""
    divergences, reference_choices, candidate_choices = [], [], []
    for expected, actual in _blocks(reference, candidate):
        if expected.itemsize < 4:
            expected = expected.float()
        actual = actual.to(expected.dtype)
        x, y = as_array(expected), as_array(actual)
        kl = near_divergences(x, y, as_array(expected.softmax(-1)))
        far_rows = np.flatnonzero(np.isnan(kl)).tolist()  # which that kernel leaves to the plain formula
        if far_rows:
            log_p = expected[far_rows].log_softmax(-1, torch.float64)
            log_q = actual[far_rows].log_softmax(-1, torch.float64)
            kl[far_rows] = as_array((log_p.exp() * (log_p - log_q)).nansum(-1))  # a masked choice gives 0 * NaN
        divergences.append(kl)
        reference_choices.append(x.argmax(-1))
        candidate_choices.append(y.argmax(-1))
    return np.concatenate(divergences), np.concatenate(reference_choices), np.concatenate(candidate_choices)


def shape_as_kl(noise: Tensor, logits: Tensor, rows: int) -> Tensor:
    """Changes Gaussian noise, in place, so that its covariance is the Hessian of the mean KL over `rows`."""
    for part, values in _blocks(noise, logits):
        p = values.softmax(-1)
        part *= p.sqrt()
        part.addcmul_(p, part.sum(-1, keepdim=True), value=-1).div_(math.sqrt(2 * rows))
    return noise


def kl_per_unit_noise(logits: Tensor) -> float:
    """The mean KL that noise spread evenly over the logits costs, for each unit of its noise-to-signal ratio.

    Noise of variance v costs a row v / 2 * (1 - sum(p**2)), where p are the row's probabilities.
    """
    impurity = 0.0  # 1 - sum(p**2), summed over the rows
    energy = 0.0
    for (values,) in _blocks(logits):
        impurity += len(values) - float(values.float().softmax(-1).square().sum())
        energy += float(values.float().nan_to_num(0, 0, 0).square().sum())
    mean_impurity = impurity * logits.shape[-1] / logits.numel()
    return mean_impurity / 2 * energy / logits.numel()


def token_losses(logits: Tensor, tokens: Tensor) -> NDArray[np.float64]:
    """Each row's negative log-probability for its token."""
    losses = [
        cross_entropy(values.float(), targets.to(values.device), reduction="none")
        for (values,), targets in zip(_blocks(logits), tokens.split(_rows_in_a_block(logits)), strict=True)
    ]
    return as_array(torch.cat(losses).double())
