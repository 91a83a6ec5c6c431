"""The scan's work on one chunk of one tensor."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.scaling import peak_of, range_damage
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Summary


@dataclass(frozen=True)
class ChunkPeak:
    """The largest finite magnitude in a chunk, in a form that `reduce_chunks` can merge."""

    value: float

    def __add__(self, other: "ChunkPeak") -> "ChunkPeak":
        return ChunkPeak(max(self.value, other.value))


def peak_chunk(tensor: Tensor, start: int, stop: int) -> ChunkPeak:
    return ChunkPeak(peak_of(tensor.read, start, stop))


def needs_peak(tensor: Tensor, formats: tuple[Target, ...]) -> bool:
    return any(isinstance(format, ScaledFormat) and format.needs_peak(tensor.shape) for format in formats)


def summarise_chunk(formats: tuple[Target, ...], tensor: Tensor, start: int, stop: int) -> Summary:
    """Summarise a chunk, with the damage that each format does to it.

    A tensor of several chunks must know its peak, if a format needs it.
    """
    values = tensor.read(start, stop)
    plain_formats = tuple(format for format in formats if isinstance(format, Format))
    summary = summarise(values, plain_formats, matrix_shape(tensor.shape), start)
    peak = tensor.peak or (summary.values.peak if summary.values.finite else 0.0)

    def read(first: int, last: int) -> NDArray[Any]:  # the last block may reach into the next chunk
        return values[first - start : last - start] if last <= stop else tensor.read(first, last)

    plain_damage = iter(summary.damage)
    damage = []
    for format in formats:
        if isinstance(format, ScaledFormat):
            damage.append(range_damage(read, tensor.shape, format, peak, start, stop))
        else:
            damage.append(next(plain_damage))
    return replace(summary, damage=tuple(damage))
