"""The lazy tensor that every reader yields."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.progress import Progress, silent
from numstab_core.files.param_groups import ParamGroup
from numstab_core.numerics.arrays import UNMEASURED_DTYPES
from numstab_core.numerics.formats import Format, format_of
from numstab_core.numerics.scaled.targets import ScaledFormat
from numstab_core.results.skipped import Skipped

Read = Callable[[int, int], NDArray[Any]]  # elements start to stop in row-major order, flat and native

# As NumPy, torch and safetensors spell them. torch's qint8 and the like stand for real numbers, and do not match.
_WHOLE = re.compile(r"u?int\d+|bool|[<>|=]?[iu]\d+", re.IGNORECASE)
_TEXT_OR_TIME = re.compile(r"(str|bytes)\d*|(large_)?string.*|(date|time|duration).*|null|[<>|=]?[SUMm]\d+(\[\w+\])?")


@dataclass(frozen=True)
class QuantisedStorage:
    """How a tensor that is read as fp32 is really stored."""

    name: str  # in its file's own terms, such as Q4_K
    like: ScaledFormat  # the nearest format that numstab knows, which says how much error to expect
    nbytes: int  # with its scales


@dataclass(frozen=True)
class Tensor:
    """Floating-point values that stay where they are until a range of them is read.

    Every reader yields these, and `scan`, `compare` and `convert` work on them a chunk at a time, through `read`.
    """

    name: str  # empty for a file that is one bare tensor
    shape: tuple[int, ...]
    format: Format
    read: Read
    identity: Hashable  # equal for tensors that are the same memory
    role: str = ""  # if the file says so; else the name decides
    assumption: str = ""  # what had to be assumed to read it
    peak: float | None = None  # its largest finite magnitude, once that is known
    quantised: QuantisedStorage | None = None
    is_in_code: bool = False  # a number in the model's code, which no state dict has and no conversion writes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.format.bits // 8

    @property
    def stored_as(self) -> str:
        return (self.quantised or self.format).name

    @property
    def stored_bytes(self) -> int:
        return (self.quantised or self).nbytes


@dataclass(frozen=True)
class VerbatimTensor(Skipped):
    """A tensor that is not measured but can be copied: integers, an empty one, or part of an unknown layout."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Read


@dataclass(frozen=True)
class Metadata:
    """The text in a safetensors header."""

    values: dict[str, str]
    name: str = ""


Entry = Tensor | Skipped | ParamGroup | Metadata  # anything that a reader yields


@dataclass(frozen=True)
class ReadOptions:
    """What every reader is told, beside its file."""

    untyped: tuple[Format, ...] = ()  # what NumPy's typeless V1 and V2 arrays hold
    progress: Progress = silent


def holds_floats(type_name: str) -> bool:
    """Whether values of a type may be or stand for floating-point numbers. An unknown type may."""
    return not _WHOLE.fullmatch(type_name) and not _TEXT_OR_TIME.fullmatch(type_name)


def unread_tensor(name: str, reason: str, type_name: str, count: int) -> Skipped:
    """The entry for `count` values that are skipped. They count as unread only if they may be floats."""
    return Skipped(name, reason, unread=count if holds_floats(type_name) else 0)


def unread_type(name: str, type_name: str, count: int) -> Skipped:
    """The entry for `count` values of a type that is not scanned."""
    if _WHOLE.fullmatch(type_name):
        reason = f"integer or boolean values ({type_name}), which a cast leaves alone"
    elif type_name.startswith(("qint", "quint")):
        reason = f"quantised by torch ({type_name}); save it with .dequantize() to scan it"
    else:
        reason = f"its type ({type_name}) is not a real floating-point type that numstab reads"
    return unread_tensor(name, reason, type_name, count)


def unread_meta(name: str, type_name: str, count: int) -> Skipped:
    return unread_tensor(name, "no data: it is a meta tensor", type_name, count)


def lazy_entry(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], read: Read, identity: Hashable
) -> Tensor | Skipped:
    """Make the entry for values of any type: a Tensor for floats, else one that is skipped but may be copied."""
    if 0 in shape:
        return VerbatimTensor(name, f"empty: its shape is {list(shape)}", shape, dtype, read)
    format = format_of(dtype)
    if format:
        return Tensor(name, shape, format, read, identity)
    skipped = unread_type(name, dtype.name, math.prod(shape))
    if dtype.name not in UNMEASURED_DTYPES:
        return skipped
    return VerbatimTensor(name, skipped.reason, shape, dtype, read, unread=skipped.unread)


def layout_identity(shape: Sequence[int], strides: Sequence[int]) -> Hashable:
    """A key that is the same for every view of the same elements from the same start, transposed or reshaped."""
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
