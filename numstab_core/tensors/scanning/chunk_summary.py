"""The scan's work on one chunk of one tensor."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import as_matrix
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.scaling import peak_of, range_damage
from numstab_core.numerics.scaled.targets import Scaled, Target
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Summary


@dataclass(frozen=True)
class ChunkPeak:
    value: float

    def __add__(self, other: "ChunkPeak") -> "ChunkPeak":
        return ChunkPeak(max(self.value, other.value))


def peak_chunk(tensor: Tensor, start: int, stop: int) -> ChunkPeak:
    return ChunkPeak(peak_of(tensor.read, start, stop))


def needs_peak(tensor: Tensor, formats: tuple[Target, ...]) -> bool:
    return any(isinstance(format, Scaled) and format.needs_peak(tensor.shape) for format in formats)


def summarise_chunk(formats: tuple[Target, ...], tensor: Tensor, start: int, stop: int) -> Summary:
    """A tensor of several chunks must know its peak, if a format needs it."""
    values = tensor.read(start, stop)
    summary = summarise(values, tuple(f for f in formats if isinstance(f, Format)), as_matrix(tensor.shape), start)
    plain, peak = iter(summary.damage), tensor.peak or (summary.values.peak if summary.values.finite else 0.0)

    def read(first: int, last: int) -> NDArray[Any]:  # the last block may reach into the next chunk
        return values[first - start : last - start] if last <= stop else tensor.read(first, last)

    scaled = partial(range_damage, read, tensor.shape, peak=peak, start=start, stop=stop)
    return replace(summary, damage=tuple(scaled(f) if isinstance(f, Scaled) else next(plain) for f in formats))
