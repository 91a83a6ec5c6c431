"""A conversion's work on one chunk of one tensor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from numstab_core.files.quantised.dequantise import SCALE_SUFFIX
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.files.writers.safetensors_writer import TensorSlot, TensorSpec
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.formats import Format
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.numerics.scaled.scaling import scaled_pieces
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Summary


@dataclass(frozen=True)
class TensorCast:
    """One tensor of a conversion: the format that it gets, and where in the new file it is written."""

    tensor: Tensor | VerbatimTensor
    format: Target | None  # None to copy it
    peak: float = 0.0
    slots: tuple[TensorSlot, ...] = ()  # for its values, and for its scales

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)

    @property
    def nbytes(self) -> int:
        """The memory that its working copies take, which sets the size of its chunks."""
        return self.size * 8

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that its values are written in."""
        if self.format:
            return (self.format.element if isinstance(self.format, ScaledFormat) else self.format).dtype
        return self.tensor.dtype if isinstance(self.tensor, VerbatimTensor) else self.tensor.format.dtype

    @property
    def bytes_after(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.specs("").values())

    def specs(self, name: str) -> dict[str, TensorSpec]:
        """The type and shape of each array that is written for it under `name`: its values, and any scales."""
        specs: dict[str, TensorSpec] = {name: (self.dtype, self.tensor.shape)}
        if isinstance(self.format, ScaledFormat):
            specs[name + SCALE_SUFFIX] = np.dtype(np.float32), _scale_shape(self.format, self.tensor.shape)
        return specs


def _scale_shape(format: ScaledFormat, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a tensor's scales.

    It broadcasts against the tensor, once each block's scale is repeated along the last axis.
    """
    if format.span == "tensor" or not shape:
        return ()
    if format.span == "channel":
        row_axes = next(axes for axes in range(len(shape)) if math.prod(shape[:axes]) == matrix_shape(shape)[0])
        return shape[:row_axes] + (1,) * (len(shape) - row_axes)
    return *shape[:-1], -(-shape[-1] // format.span)


def survey_chunk(cast: TensorCast, start: int, stop: int) -> Summary:
    """Summarise a chunk before anything is written, with what a plain format would do to it."""
    return summarise(cast.tensor.read(start, stop), (cast.format,) if isinstance(cast.format, Format) else ())


def write_chunk(cast: TensorCast, start: int, stop: int) -> int:
    """Round a chunk and write it, and return how many elements that was.

    What overflows saturates, but an infinity stays one where it can.
    """
    format, shape = cast.format, cast.tensor.shape
    if isinstance(format, ScaledFormat):
        width, block = format.blocks(shape)
        blocks_per_row = -(-width // block)
        largest = format.element.largest
        for piece in scaled_pieces(cast.tensor.read, shape, format, cast.peak, start, stop):
            row, column = divmod(piece.start, width)
            cast.slots[0].write(piece.start, piece.elements().clip(-largest, largest))
            cast.slots[1].write(row * blocks_per_row + column // block, piece.scales)
        return stop - start
    values = cast.tensor.read(start, stop)
    if format:
        wide = widen(values)
        values = round_to(wide, format, saturate=True)
        if format.has_infinity:
            np.copyto(values, wide, where=np.isinf(wide))
    cast.slots[0].write(start, values)
    return stop - start
