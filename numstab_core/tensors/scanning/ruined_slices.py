"""Finds the rows and columns that a format ruins in tensors that it otherwise suits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.base.progress import silent
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.numerics.scaled.scaling import rounded_range
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_target
from numstab_core.results.verdicts import CLEARED_DB, Finding
from numstab_core.rules.rule import Location
from numstab_core.rules.stored.stored_slices import SLICES, SliceCase, rounding_may_ruin_a_slice, worst_slice
from numstab_core.tensors.parallel.chunks import ComputeOptions, reduce_chunks
from numstab_core.tensors.parallel.slice_sums import SliceSums, slice_sums

_COLUMNS = ["name", "module", "op", "op_type", "role", "format", "step", "shape", "peak", "underflow", "zeros"]


@dataclass(frozen=True)
class RoundedTensor:
    """A tensor that knows its peak, beside what a format makes of it."""

    tensor: Tensor
    format: Target

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def size(self) -> int:
        return self.tensor.size

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def read(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        tensor = self.tensor
        values = widen(tensor.read(start, stop))
        if isinstance(self.format, ScaledFormat):
            return values, rounded_range(tensor.read, tensor.shape, self.format, tensor.peak or 0.0, start, stop)
        return values, round_to(values, self.format)


def sum_slices(rounded: RoundedTensor, start: int, stop: int) -> SliceSums:
    return slice_sums(rounded.read, matrix_shape(rounded.tensor.shape), start, stop)


def slice_findings(table: pd.DataFrame, tensors: Sequence[Tensor], compute: ComputeOptions) -> Iterator[Finding]:
    """Yield a finding for each row of a scan's table whose tensor has a ruined slice.

    `tensors` has the tensor of each row. Those that the table leaves in doubt are read again.
    """
    flushing = np.flatnonzero((table["sqnr_db"].to_numpy() >= CLEARED_DB) & (table["underflow"].to_numpy() > 0))
    if not flushing.size:
        return
    suspects, rounded = [], []
    for index, row in zip(flushing.tolist(), table[_COLUMNS].iloc[flushing].to_dict("records"), strict=True):
        if rounding_may_ruin_a_slice(row):
            suspects.append(row)
            rounded.append(RoundedTensor(replace(tensors[index], peak=row["peak"]), parse_target(row["format"])))
    for suspect, sums in zip(suspects, reduce_chunks(rounded, sum_slices, silent, compute), strict=True):
        step = None if pd.isna(suspect["step"]) else int(suspect["step"])
        location = Location(suspect["name"], suspect["module"], suspect["op"], suspect["format"], step)
        yield from SLICES.findings(SliceCase(location, worst_slice(sums.rows, sums.columns, suspect)))
