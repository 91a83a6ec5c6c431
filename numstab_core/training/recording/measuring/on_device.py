"""Summarises a tensor where it lies. On an accelerator only the summary is copied, and nothing waits for it."""

import math
import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from numstab_core.base.collector import collector_paused
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import Format
from numstab_core.numerics.rounding import EXPONENT_FIELD
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import (
    EXPONENT_BINS,
    LOWEST_EXPONENT,
    RoundingDamage,
    Summary,
    SumOfSquares,
    ValueStatistics,
)

_CHUNK = 1 << 22  # its float64 temporaries take about 300 MB
_HOST_CHUNK = 1 << 26
_WITHOUT_FLOAT64 = ("mps",)  # their tensors are copied to the CPU, whose memory they share
_COUNTS, _MOMENTS, _PER_FORMAT = 5, 6, 5  # the lengths of the parts of a PendingSummary


@dataclass(frozen=True)
class PendingSummary:
    """The summary of one chunk as a single vector, which the device may still be computing.

    It holds the counts, the range and moments, the histogram of exponents, and then the damage in each format.
    """

    figures: Tensor

    def summary(self) -> Summary:
        """Wait for the device, and unpack the vector."""
        sections = np.cumsum([_COUNTS, _MOMENTS, EXPONENT_BINS])
        counts, moments, histogram, by_format = np.split(self.figures.cpu().numpy(), sections)
        finite, nan, positive_inf, negative_inf, zeros = map(int, counts)
        low, high, mean, deviation, energy, unit = moments.tolist()
        values = ValueStatistics(
            finite=finite,
            nan=nan,
            positive_inf=positive_inf,
            negative_inf=negative_inf,
            zeros=zeros,
            min=low,
            max=high,
            mean=mean,
            deviation=SumOfSquares(deviation, unit),
            energy=SumOfSquares(energy, unit),
            exponents=histogram.astype(np.int64),
        )
        damage = tuple(
            RoundingDamage(
                overflow=int(overflow),
                underflow=int(underflow),
                max_abs_error=abs_error,
                max_rel_error=rel_error,
                noise=SumOfSquares(noise, unit),
            )
            for overflow, underflow, abs_error, rel_error, noise in by_format.reshape(-1, _PER_FORMAT).tolist()
        )
        return Summary(values, damage)


PartialSummary = Summary | PendingSummary


def _binade(magnitude: Tensor) -> Tensor:
    """Round float64 magnitudes down to a power of two."""
    return (magnitude.view(torch.int64) & EXPONENT_FIELD).view(torch.float64)


def reduce_on_device(chunk: Tensor, formats: tuple[Format, ...]) -> PendingSummary:
    """Compute what `summarise` does, in torch ops whose shapes do not depend on the values, so none waits."""
    x = chunk.reshape(-1).double()
    is_finite = x.isfinite()
    counts = [is_finite.sum(), x.isnan().sum(), x.isposinf().sum(), x.isneginf().sum(), (x == 0).sum()]
    extremes = [x.where(is_finite, math.inf).min(), x.where(is_finite, -math.inf).max()]
    x = x.where(is_finite, 0.0)
    magnitude = x.abs()
    unit = _binade(magnitude.max()).clamp(2.0**-1000, 2.0**1000)  # keeps the squares in range
    scaled = x / unit
    mean = scaled.sum() / counts[0].clamp(min=1)
    moments = [mean * unit, (scaled - mean).where(is_finite, 0.0).square().sum(), scaled.square().sum(), unit]
    bins = (torch.frexp(magnitude).exponent - 1 - LOWEST_EXPONENT).long()
    histogram = torch.zeros(EXPONENT_BINS, dtype=torch.int64, device=x.device).index_add_(
        0, bins, (magnitude != 0).long()
    )
    damage = []
    for format in formats:
        spacing = _binade(magnitude).clamp(min=format.smallest_normal) * 2.0 ** (1 - format.precision)
        rounded = (magnitude / spacing).round() * spacing
        error = (magnitude - rounded.clamp(max=format.largest)).abs()
        damage += [(rounded > format.largest).sum(), ((rounded == 0) & (magnitude != 0)).sum(), error.max()]
        damage += [(error / magnitude.where(magnitude != 0, 1.0)).max(), (error / unit).square().sum()]
    return PendingSummary(
        torch.cat([part.double().reshape(-1) for part in (*counts, *extremes, *moments, histogram, *damage)])
    )


def local_values(tensor: Tensor) -> Tensor:
    """Return the dense values that this process holds of a tensor, outside any graph."""
    tensor = getattr(tensor, "ds_tensor", tensor)  # DeepSpeed's ZeRO-3 keeps a weight's shard there
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def measure(tensor: Tensor, formats: tuple[Format, ...], scale: float = 1.0) -> list[PartialSummary]:
    """Summarise `tensor / scale`, chunk by chunk. `collect` adds the parts up."""
    values = local_values(tensor)
    if not values.numel():
        return []
    if not values.is_cpu and values.device.type in _WITHOUT_FLOAT64:
        values = values.cpu()
    length = _HOST_CHUNK if values.is_cpu else _CHUNK
    chunks = values.reshape(-1).split(length) if values.numel() > length else (values,)
    parts: list[PartialSummary] = []
    for chunk in chunks:
        if scale != 1:  # as GradScaler does it
            chunk = chunk.to(torch.promote_types(chunk.dtype, torch.float32)) * (1 / scale if scale else math.nan)
        if chunk.is_cpu:  # in the order of its memory, which spares a transposed tensor a copy
            parts.append(summarise(as_array(chunk).ravel("K"), formats))
        else:
            parts.append(reduce_on_device(chunk, formats))
    return parts


def collect(parts: list[PartialSummary]) -> Summary:
    """Add the parts up to one summary, waiting for any that a device is still computing."""
    return reduce(operator.add, (part.summary() if isinstance(part, PendingSummary) else part for part in parts))


@collector_paused()
def load_kernels(formats: tuple[Format, ...]) -> None:
    """Load the compiled kernels now. In the middle of a step, the objects that this makes set off a full collection."""
    summarise(np.ones(1, np.float32), formats)
