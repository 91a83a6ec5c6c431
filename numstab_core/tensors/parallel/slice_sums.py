"""Sums the signal and the error of each row and each column of a matrix, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.kernels.machine import add, add_square, kernel
from numstab_core.numerics.masks import MILDEST_FILL, could_be_fill, fill_of
from numstab_core.rules.stored.stored_slices import AxisSums

ReadBoth = Callable[[int, int], tuple[NDArray[Any], NDArray[Any]]]  # a range of the reference, and of the candidate

_VALUES_PER_READ = 1 << 17  # so that their widened copies stay in the cache
_MOST_SLICES = 1 << 20  # along an axis, which bounds the memory; beyond it, neighbours are summed together
_LARGEST_TO_SQUARE = 1e100  # so that a sum of squares stays finite


@dataclass(frozen=True)
class SliceSums:
    """The sums of a matrix's rows and of its columns. Those of its chunks add up to those of the whole."""

    rows: AxisSums
    columns: AxisSums

    def __add__(self, other: "SliceSums") -> "SliceSums":
        return SliceSums(self.rows + other.rows, self.columns + other.columns)


def slice_sums(read: ReadBoth, matrix: tuple[int, int], start: int, stop: int) -> SliceSums:
    """Sum the elements from `start` to `stop`, without a mask's fill and whatever is not finite."""
    height, width = matrix
    rows, columns = _no_sums("row", height, width), _no_sums("column", width, height)
    for first, block_height, block_width in _rectangles(width, start, stop):
        sides = _measurable(*read(first, first + block_height * block_width))
        reference, candidate = (side.reshape(block_height, block_width) for side in sides)
        by_row, by_column = _sums_by_row_and_column(reference, candidate)
        for sums, offset, found in ((rows, first // width, by_row), (columns, first % width, by_column)):
            for totals, terms in zip((sums.signal, sums.noise, sums.nonzero), found, strict=True):
                _add_to(totals, terms, offset, sums.neighbours)
    return SliceSums(rows, columns)


@kernel
def _sums_by_row_and_column(reference: NDArray[Any], candidate: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For the rows, and then for the columns: their signal, their noise, and how many of their values are not zero."""
    height, width = reference.shape
    by_row, by_column = np.empty((3, height)), np.zeros((3, width))
    for row in range(height):
        signal = noise = nonzero = 0.0
        for i in range(width):
            value, error = reference[row, i], candidate[row, i] - reference[row, i]
            signal, noise, nonzero = add_square(signal, value), add_square(noise, error), add(nonzero, value != 0)
            by_column[0, i] += value * value
            by_column[1, i] += error * error
            by_column[2, i] += value != 0
        by_row[0, row], by_row[1, row], by_row[2, row] = signal, noise, nonzero
    return by_row, by_column


@kernel
def _add_to(totals: NDArray[Any], terms: NDArray[Any], offset: int, neighbours: int) -> None:
    for i in range(terms.size):
        totals[(offset + i) // neighbours] += terms[i]


def _no_sums(axis: str, count: int, length: int) -> AxisSums:
    neighbours = -(-count // _MOST_SLICES)
    size = -(-count // neighbours)
    return AxisSums(axis, length, neighbours, np.zeros(size), np.zeros(size), np.zeros(size, int))


def _rectangles(width: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range into whole rows and parts of one row. Yields the first element, height and width of each piece."""
    while start < stop:
        size = min(stop - start, _VALUES_PER_READ)
        if start % width or size < width:
            piece_height, piece_width = 1, min(size, width - start % width)
        else:
            piece_height, piece_width = size // width, width
        yield start, piece_height, piece_width
        start += piece_height * piece_width


def _measurable(reference: NDArray[Any], candidate: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Copy both sides to float64, with zeros where they are masked or cannot be squared."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        wide_reference, wide_candidate = reference.astype(np.float64), candidate.astype(np.float64)
    ranges = [(float(side.min()), float(side.max())) for side in (reference, candidate)]
    if all(lowest > MILDEST_FILL and highest < _LARGEST_TO_SQUARE for lowest, highest in ranges):
        return wide_reference, wide_candidate
    is_masked = fill_of(reference) & could_be_fill(candidate)
    left_out = is_masked | ~(np.maximum(abs(wide_reference), abs(wide_candidate)) < _LARGEST_TO_SQUARE)
    wide_reference[left_out] = wide_candidate[left_out] = 0
    return wide_reference, wide_candidate
