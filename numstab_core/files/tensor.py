"""The lazy tensor that every reader yields."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.param_groups import ParamGroup
from numstab_core.numerics.formats import Format
from numstab_core.results.progress import Progress, silent
from numstab_core.results.run import Skipped


@dataclass(frozen=True)
class Tensor:
    """Floating-point values that stay where they are until a range of them is read."""

    name: str  # empty for a file that is one bare tensor
    shape: tuple[int, ...]
    format: Format
    read: Callable[[int, int], NDArray[Any]]  # elements start to stop in row-major order, flat and native
    identity: Hashable  # equal for tensors that are the same memory
    is_buffer: bool = False
    assumption: str = ""  # what had to be assumed to read it
    peak: float | None = None  # its largest finite magnitude, once that is known

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.format.bits // 8


Entry = Tensor | Skipped | ParamGroup


@dataclass(frozen=True)
class ReadOptions:
    untyped: tuple[Format, ...] = ()  # what NumPy's typeless V1 and V2 arrays hold
    progress: Progress = silent


def skipped_type(name: str, type_name: str) -> Skipped:
    """The entry for a tensor whose element type is not scanned."""
    word = type_name.lower()
    if "int" in word or "bool" in word or word.rstrip("0123456789") in ("i", "u"):
        return Skipped(name, f"integer or boolean values ({type_name}), which a cast leaves alone")
    return Skipped(name, f"its type ({type_name}) is not a real floating-point type that numstab reads")


def skipped_empty(name: str, shape: Sequence[int]) -> Skipped:
    return Skipped(name, f"empty: its shape is {list(shape)}")


def skipped_meta(name: str) -> Skipped:
    return Skipped(name, "no data: it is a meta tensor")


def layout_identity(shape: Sequence[int], strides: Sequence[int]) -> Hashable:
    """The same for every view that covers the same elements from the same start, transposed or reshaped."""
    axes: list[tuple[int, int]] = []
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1):
        if axes and axes[-1][0] * axes[-1][1] == stride:
            axes[-1] = (axes[-1][0], axes[-1][1] * size)
        else:
            axes.append((stride, size))
    return tuple(axes)


def flat_range(array: Any, start: int, stop: int, convert: Callable[[Any], NDArray[Any]] = np.asarray) -> NDArray[Any]:
    """Elements `start` to `stop` of an array of any layout, copying at most about three times that many."""
    inner = math.prod(array.shape[1:])
    first, last = start // inner, -(-stop // inner)
    if inner > stop - start:  # the range lies within one or two slices, each too large to copy whole
        parts = [
            flat_range(array[i], max(start - i * inner, 0), min(stop - i * inner, inner), convert)
            for i in range(first, last)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    rows = convert(array[first:last] if array.shape else array)
    native = rows.dtype if rows.dtype.isnative else rows.dtype.newbyteorder()
    flat: NDArray[Any] = np.require(rows, native, ["C", "A"]).reshape(-1)
    return flat[start - first * inner : stop - first * inner]
