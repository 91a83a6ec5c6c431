"""The slices of an output that is a picture: each picture as a whole, and its worst region.

An error is as visible in a plain sky as in gravel, so all are held against one variance, as PSNR holds them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.engine.slices.of_values import TensorPlace
from numstab_core.results.slices import OutputSlice, Region, SliceMeasure, index_text

_RANGE = 2.0  # from black at -1 to white at 1
# That of a photograph with good contrast. The usual limits of 25 and 10 dB of SQNR are then 37 and 22 dB of PSNR.
_VARIANCE = (_RANGE / 4) ** 2
_REGION_SIDE = 16  # pixels, as in JPEG's largest blocks


def psnr_db(part: OutputSlice) -> float:
    """The PSNR of a slice from `worst_picture_slices`."""
    return 10 * math.log10(_RANGE**2 / (part.error * part.variance)) if part.error else math.inf


def worst_picture_slices(place: TensorPlace, reference: NDArray[Any], candidate: NDArray[Any]) -> Iterator[OutputSlice]:
    """Each picture and its worst region. The arrays' axes are pictures, colours, rows and columns."""
    noise = np.square(candidate.clip(-1, 1) - reference.clip(-1, 1))  # as they are shown
    for index, picture_noise in enumerate(noise):
        yield replace(_slice("example", place, (index,), noise), is_example=True)
        tops, lefts = (np.arange(0, side, _REGION_SIDE) for side in picture_noise.shape[1:])
        by_region = np.add.reduceat(np.add.reduceat(picture_noise.sum(0), tops, axis=0), lefts, axis=1)
        row, column = np.unravel_index(by_region.argmax(), by_region.shape)
        rows, columns = (slice(int(start), int(start) + _REGION_SIDE) for start in (tops[row], lefts[column]))
        yield _slice("region", place, (index, slice(None), rows, columns), noise)


def _slice(noun: str, place: TensorPlace, region: Region, noise: NDArray[Any]) -> OutputSlice:
    part = OutputSlice(
        name=f"{noun} {place.name}{index_text(region)}",
        measure=SliceMeasure.NOISE,
        error=float(noise[region].mean(dtype=np.float64)) / _VARIANCE,
        size=noise[region].size,
        output=place.output,
        item=place.item,
        region=region,
        variance=_VARIANCE,
    )
    return replace(part, remark=f"which is a PSNR of {psnr_db(part):.1f} dB")
