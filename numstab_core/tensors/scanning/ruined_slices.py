"""Finds the rows and columns that a format ruins in tensors that it otherwise suits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.base.progress import silent
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.masks import MILDEST_FILL
from numstab_core.numerics.rounding import round_to
from numstab_core.numerics.scaled.scaling import rounded_stack
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_target
from numstab_core.results.verdicts import CLEARED_DB, Finding
from numstab_core.rules.rule import Location
from numstab_core.rules.stored.stored_slices import RUINED_DB, SLICES, SliceCase, rounding_may_ruin_a_slice, worst_slice
from numstab_core.tensors.parallel.chunks import ComputeOptions, reduce_chunks
from numstab_core.tensors.parallel.slice_sums import SliceSums, slice_sums
from numstab_core.tensors.scanning.error_map import cast_pairs
from numstab_core.tensors.scanning.stacks import Stack, stacks_of

_COLUMNS = ["name", "module", "op", "op_type", "role", "format", "step", "shape", "peak"]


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
        return cast_pairs(self.tensor, self.format)(start, stop)


def sum_slices(rounded: RoundedTensor, start: int, stop: int) -> SliceSums:
    return slice_sums(rounded.read, matrix_shape(rounded.tensor.shape), start, stop)


def slice_findings(table: pd.DataFrame, tensors: Sequence[Tensor], compute: ComputeOptions) -> Iterator[Finding]:
    """Yield a finding for each row of a scan's table whose tensor has a ruined slice.

    `tensors` has the tensor of each row. Those that the table leaves in doubt are read again.
    """
    flushing = np.flatnonzero((table["sqnr_db"].to_numpy() >= CLEARED_DB) & (table["underflow"].to_numpy() > 0))
    shapes = (tensors[row].shape for row in flushing.tolist())
    underflows, zeros = (table[name].to_numpy()[flushing].tolist() for name in ("underflow", "zeros"))
    in_doubt = flushing[np.fromiter(map(rounding_may_ruin_a_slice, shapes, underflows, zeros), bool)]
    if not in_doubt.size:
        return
    in_doubt = np.setdiff1d(in_doubt, _cleared_in_stacks(table, in_doubt, tensors, compute))
    suspects = table[_COLUMNS].iloc[in_doubt].to_dict("records")
    rounded = [
        RoundedTensor(replace(tensors[index], peak=row["peak"]), parse_target(row["format"]))
        for index, row in zip(in_doubt, suspects, strict=True)
    ]
    for suspect, sums in zip(suspects, reduce_chunks(rounded, sum_slices, silent, compute), strict=True):
        step = None if pd.isna(suspect["step"]) else int(suspect["step"])
        location = Location(suspect["name"], suspect["module"], suspect["op"], suspect["format"], step)
        yield from SLICES.findings(SliceCase(location, worst_slice(sums.rows, sums.columns, suspect)))


def _cleared_in_stacks(
    table: pd.DataFrame, rows: NDArray[Any], tensors: Sequence[Tensor], compute: ComputeOptions
) -> list[int]:
    """Those of these rows whose tensors are small and many, and plainly have no ruined slice."""
    formats = table["format"].array.take(rows).to_numpy()
    cleared = []
    for format in set(formats):
        in_format = rows[formats == format].tolist()
        stacks = stacks_of([tensors[row] for row in in_format])
        for positions in reduce_chunks(stacks, partial(_sound_members, parse_target(format)), silent, compute):
            cleared += [in_format[position] for position in positions]
    return cleared


def _sound_members(format: Target, stack: Stack, start: int, stop: int) -> list[int]:
    """The positions of the members that hold no mask, and in which each slice is sound against its own energy."""
    positions, values = stack.read(start, stop)
    if not positions:
        return []
    shape = stack.tensors[0].shape
    rounded = rounded_stack(values, shape, format) if isinstance(format, ScaledFormat) else round_to(values, format)
    with np.errstate(invalid="ignore"):
        energy, noise = np.square(values, dtype=np.float64), np.square(rounded - values, dtype=np.float64)
        noise *= 10 ** (RUINED_DB / 10)
        margins = np.subtract(energy, noise, out=energy).reshape(-1, *matrix_shape(shape))
        is_sound = (margins.sum(1) >= 0).all(1) & (margins.sum(2) >= 0).all(1) & (values.min(1) > MILDEST_FILL)
    return list(compress(positions, is_sound))
