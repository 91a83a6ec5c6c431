"""Measures many small tensors of one shape as one array. Alone, each would cost far more than its values do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from numstab_core.files.storage.stored import read_stack
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.kernels.channels import find_outliers
from numstab_core.numerics.kernels.float32_pass import LOWEST_FLOAT32, summarise_stack
from numstab_core.numerics.kernels.machine import flat_readonly
from numstab_core.numerics.measures import stack_measures
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.scaling import stack_damage
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, bytes_in

_MOST_VALUES = 1 << 16  # in a tensor; with more, its fixed cost no longer matters
_FEWEST = 16  # tensors; a stack has a fixed cost of its own
_STACK_VALUES, _STACK_TENSORS = 1 << 21, 4096


@dataclass(frozen=True)
class Stack:
    """Small tensors of one shape and format, which are measured together.

    It is read like one tensor, whose values are those of its members in turn.
    """

    positions: list[int]  # of its members, among all that are scanned
    tensors: list[Tensor]

    @property
    def name(self) -> str:
        return self.tensors[0].name

    @property
    def size(self) -> int:
        return len(self.tensors) * self.tensors[0].size

    @property
    def nbytes(self) -> int:
        return self.size * 4

    def read(self, start: int, stop: int) -> tuple[list[int], NDArray[np.float32]]:
        """The positions of the members that begin in this range, and their values with a row for each."""
        size = self.tensors[0].size
        members = slice(-(-start // size), -(-stop // size))
        if not self.tensors[members]:
            return [], np.empty((0, size), np.float32)
        values = flat_readonly(widen(read_stack(self.tensors[members])), np.float32)
        return self.positions[members], values.reshape(-1, size)


def stacks_of(tensors: Sequence[Tensor]) -> list[Stack]:
    """Group the tensors that are small and have many others like them. The rest are in no stack."""
    alike = defaultdict(list)
    for position, tensor in enumerate(tensors):
        alike[tensor.shape, tensor.format.name].append(position)
    stacks = []
    for positions in alike.values():
        first = tensors[positions[0]]
        if len(positions) >= _FEWEST and first.size <= _MOST_VALUES and first.format.bits <= 32:
            count = min(_STACK_VALUES // first.size, _STACK_TENSORS)
            parts = (positions[start : start + count] for start in range(0, len(positions), count))
            stacks += [Stack(part, [tensors[position] for position in part]) for part in parts]
    return stacks


def measure_stack(formats: tuple[Target, ...], stack: Stack, start: int, stop: int) -> list[pa.Table]:
    """The measures of the members that begin in this range, in a table for each format.

    A member with an infinity, a NaN or a value near the largest of float32 is left out, for the general pass.
    """
    first = stack.tensors[0]
    shape = first.shape
    positions, values = stack.read(start, stop)
    if not positions:
        return []
    lossy = tuple(format for format in formats if isinstance(format, Format) and not format.holds(FP32))
    summary = summarise_stack(values, lossy, matrix_shape(shape))
    for format in set(formats) - set(lossy):
        summary.damage[format] = (
            stack_damage(values, shape, format) if isinstance(format, ScaledFormat) else np.zeros((5, len(values)))
        )
    ratios, channels = find_outliers(summary.row_peaks, summary.column_peaks)
    shared = _histograms(summary.exponents) | {
        "position": np.array(positions),
        "outlier_ratio": ratios,
        "outlier_channel": pa.array(channels),
    }
    tables = []
    for format in formats:
        columns = shared | stack_measures(summary, first.format, format, shape)
        columns["format"] = pa.repeat(format.name, len(values))
        columns["bytes_after"] = np.full(len(values), bytes_in(format, shape))
        tables.append(pa.table(columns).filter(summary.is_ordinary))
    return tables


def _histograms(counts: Any) -> dict[str, Any]:
    """Lay out exponent histograms as the table's two columns, each cut to the range of exponents in use."""
    used = counts != 0
    first, bins = used.argmax(1), np.arange(counts.shape[1])
    lengths = (counts.shape[1] - used[:, ::-1].argmax(1) - first) * used.any(1)
    kept = counts[(bins >= first[:, None]) & (bins < (first + lengths)[:, None])]
    return {
        "first_exponent": np.where(lengths, first + LOWEST_FLOAT32, 0),
        "exponents": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), kept),
    }
