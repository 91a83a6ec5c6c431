"""The slices of an output that is a picture, or a picture's latents: each one as a whole, and its worst region."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.engine.slices.of_values import TensorPlace
from numstab_core.results.outputs.slices import OutputSlice, Region, SliceMeasure, index_text
from numstab_core.rules.slices import SLACK_OF_LATENTS

Images = NDArray[Any]  # its axes are pictures, channels, rows and columns

_RANGE = 2.0  # from black at -1 to white at 1
# That of a photograph with good contrast. The usual limits of 25 and 10 dB of SQNR are then 37 and 22 dB of PSNR.
_VARIANCE = (_RANGE / 4) ** 2
_REGION_SIDE = 16  # as in JPEG's largest blocks


def psnr_db(part: OutputSlice) -> float:
    """The PSNR of a slice from `picture_slices`."""
    return 10 * math.log10(_RANGE**2 / (part.error * part.variance)) if part.error else math.inf


def picture_slices(place: TensorPlace, reference: Images, candidate: Images) -> Iterator[OutputSlice]:
    """An error is as visible in a plain sky as in gravel, so all are held against one variance, as PSNR holds them."""
    noise = np.square(candidate.clip(-1, 1) - reference.clip(-1, 1))  # as they are shown
    for index in range(len(noise)):
        for part in _whole_and_worst_region(place, index, noise, _VARIANCE):
            yield replace(part, remark=f"which is a PSNR of {psnr_db(part):.1f} dB")


def latent_slices(place: TensorPlace, reference: Images, candidate: Images) -> Iterator[OutputSlice]:
    """Each picture's latents are held against their own variance."""
    noise = np.square(candidate - reference, dtype=np.float64)
    for index, latents in enumerate(reference):
        for part in _whole_and_worst_region(place, index, noise, float(latents.var(dtype=np.float64)) or 1.0):
            yield replace(part, slack=SLACK_OF_LATENTS)


def _whole_and_worst_region(place: TensorPlace, index: int, noise: Images, variance: float) -> list[OutputSlice]:
    def part(noun: str, region: Region) -> OutputSlice:
        return OutputSlice(
            name=f"{noun} {place.name}{index_text(region)}",
            measure=SliceMeasure.NOISE,
            error=float(noise[region].mean(dtype=np.float64)) / variance,
            size=noise[region].size,
            output=place.output,
            item=place.item,
            region=region,
            variance=variance,
            is_example=len(region) == 1,
        )

    tops, lefts = (np.arange(0, side, _REGION_SIDE) for side in noise.shape[2:])
    by_region = np.add.reduceat(np.add.reduceat(noise[index].sum(0), tops, axis=0), lefts, axis=1)
    row, column = np.unravel_index(by_region.argmax(), by_region.shape)
    rows, columns = (slice(int(start), int(start) + _REGION_SIDE) for start in (tops[row], lefts[column]))
    return [part("example", (index,)), part("region", (index, slice(None), rows, columns))]
