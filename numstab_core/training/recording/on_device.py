"""Summarises a tensor where it lies. On an accelerator only the summary is copied, and nothing waits for it."""

import math
import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import Format
from numstab_core.numerics.rounding import EXPONENT_FIELD
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import EXPONENT_BINS, LOWEST_EXPONENT, Damage, Squares, Summary, Values

_CHUNK = 1 << 22  # its float64 temporaries take about 300 MB
_HOST_CHUNK = 1 << 26
_WITHOUT_FLOAT64 = ("mps",)  # their tensors are copied to the CPU, whose memory they share


@dataclass(frozen=True)
class Queued:
    """The figures of one chunk, which the device may still be computing."""

    figures: Tensor

    def summary(self) -> Summary:
        figures = self.figures.cpu().numpy()
        counts, (low, high, mean, deviation, energy, unit) = figures[:5], figures[5:11].tolist()
        finite, nan, positive_inf, negative_inf, zeros = map(int, counts)
        histogram = figures[11 : 11 + EXPONENT_BINS].astype(np.int64)
        spread, total = Squares(deviation, unit), Squares(energy, unit)
        return Summary(
            Values(finite, nan, positive_inf, negative_inf, zeros, low, high, mean, spread, total, histogram),
            tuple(
                Damage(int(overflow), int(underflow), worst, worst_ratio, Squares(noise, unit))
                for overflow, underflow, worst, worst_ratio, noise in figures[11 + EXPONENT_BINS :]
                .reshape(-1, 5)
                .tolist()
            ),
        )


PartialSummary = Summary | Queued


def _binade(magnitude: Tensor) -> Tensor:
    return (magnitude.view(torch.int64) & EXPONENT_FIELD).view(torch.float64)


def reduce_on_device(chunk: Tensor, formats: tuple[Format, ...]) -> Queued:
    """What `summarise` gives, in torch ops whose shapes do not depend on the values."""
    x = chunk.reshape(-1).double()
    usable = x.isfinite()
    counts = [usable.sum(), x.isnan().sum(), x.isposinf().sum(), x.isneginf().sum(), (x == 0).sum()]
    ends = [x.where(usable, math.inf).min(), x.where(usable, -math.inf).max()]
    x = x.where(usable, 0.0)
    size = x.abs()
    unit = _binade(size.max()).clamp(2.0**-1000, 2.0**1000)
    scaled = x / unit
    mean = scaled.sum() / counts[0].clamp(min=1)
    moments = [mean * unit, (scaled - mean).where(usable, 0.0).square().sum(), scaled.square().sum(), unit]
    bins = (torch.frexp(size).exponent - 1 - LOWEST_EXPONENT).long()
    histogram = torch.zeros(EXPONENT_BINS, dtype=torch.int64, device=x.device).index_add_(0, bins, (size != 0).long())
    damage = []
    for format in formats:
        step = _binade(size).clamp(min=format.smallest_normal) * 2.0 ** (1 - format.precision)
        rounded = (size / step).round() * step
        error = (size - rounded.clamp(max=format.largest)).abs()
        damage += [(rounded > format.largest).sum(), ((rounded == 0) & (size != 0)).sum(), error.max()]
        damage += [(error / size.where(size != 0, 1.0)).max(), (error / unit).square().sum()]
    return Queued(torch.cat([part.double().reshape(-1) for part in (*counts, *ends, *moments, histogram, *damage)]))


def local(tensor: Tensor) -> Tensor:
    """The dense values that this process holds, outside any graph."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def measure(tensor: Tensor, formats: tuple[Format, ...], scale: float = 1.0) -> list[PartialSummary]:
    """Summaries of the parts of `tensor / scale`."""
    values, parts = local(tensor), list[PartialSummary]()
    values = values.cpu() if not values.is_cpu and values.device.type in _WITHOUT_FLOAT64 else values
    size, length = values.numel(), _HOST_CHUNK if values.is_cpu else _CHUNK
    for chunk in values.reshape(-1).split(length) if size > length else (values,) if size else ():
        if scale != 1:  # as GradScaler does it
            chunk = chunk.to(torch.promote_types(chunk.dtype, torch.float32)) * (1 / scale if scale else math.nan)
        if chunk.is_cpu:  # in the order of its memory, which spares a transposed tensor a copy
            parts.append(summarise(as_array(chunk).ravel("K"), formats))
        else:
            parts.append(reduce_on_device(chunk, formats))
    return parts


def collect(parts: list[PartialSummary]) -> Summary:
    return reduce(operator.add, (part.summary() if isinstance(part, Queued) else part for part in parts))
