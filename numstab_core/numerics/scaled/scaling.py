"""Rounds a tensor to a scaled format, a piece at a time. NaN and infinities take no part in a scale."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.kernels.float64_pass import unit_for
from numstab_core.numerics.kernels.machine import (
    RUN,
    add_square,
    bits_of,
    fill_run,
    flat_readonly,
    float_of,
    kernel,
)
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.blocks import (
    EXPONENT_MASK,
    LARGEST,
    LARGEST_FINITE,
    MOST_NEGATIVE,
    SHIFT,
    SMALLEST_NORMAL,
    block_peaks,
    element_limits,
    nearest_element,
)
from numstab_core.numerics.scaled.grid import nearest_grid
from numstab_core.numerics.scaled.scale_rules import E4M3
from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat
from numstab_core.numerics.summary import RoundingDamage, SumOfSquares

Read = Callable[[int, int], NDArray[Any]]

Geometry = tuple[int, int, int]  # the first value's column, and the lengths of a row and of a block

_PIECE = 1 << 20  # values that are widened and rounded at a time
_SIMULATED = 1 << 16  # random values from which a format's expected SQNR is measured
_TILE = 2048  # its scales and values stay in the first-level cache


@kernel
def _spread(scales: NDArray[Any], start: int, size: int, geometry: Geometry, out: NDArray[Any]) -> None:
    """Write the scale of each of `size` elements from `start`. `out` needs room for RUN more."""
    first_column, width, block = geometry
    row, column = divmod(first_column + start, width)
    blocks_per_row = -(-width // block)
    index = row * blocks_per_row + column // block - first_column // block
    at = 0
    length = min(block - column % block, width - column)
    while at < size:
        for run in range(at, min(at + length, size), RUN):
            fill_run(out, run, scales[np.uint64(index)])
        at += length
        index += 1
        column = 0 if column + length == width else column + length
        length = min(block, width - column)


@kernel
def _elements(values: NDArray[Any], scales: NDArray[Any], limits: NDArray[Any]) -> NDArray[Any]:
    """Round each value over its scale to the nearest element. NaN and infinities stay as they are."""
    out = np.empty_like(scales)
    field, normal, shift = limits[EXPONENT_MASK], limits[SMALLEST_NORMAL], limits[SHIFT]
    largest, lowest = limits[LARGEST], limits[MOST_NEGATIVE]
    for i in range(values.size):
        limit = lowest if values[i] < 0 else largest
        rounded = np.copysign(nearest_element(values[i] / scales[i], field, normal, limit, shift), values[i])
        out[i] = rounded if np.isfinite(values[i]) else values[i]
    return out


@kernel
def _tile_errors(
    tile: NDArray[Any], scales: NDArray[Any], limits: NDArray[Any], factor: Any, relative: bool
) -> tuple[Any, Any, Any, Any]:
    """How many become zero, the largest error and, if asked, relative error, and the sum of (error * factor)**2."""
    narrow, real = limits.dtype.type, tile.dtype.type
    field, normal, shift = limits[EXPONENT_MASK], limits[SMALLEST_NORMAL], limits[SHIFT]
    finite, largest, lowest = limits[LARGEST_FINITE], limits[LARGEST], limits[MOST_NEGATIVE]
    noise = real(0)
    flushed = worst = worst_ratio = narrow(0)
    for i in range(tile.size):
        size = abs(tile[i]) if bits_of(abs(tile[i])) <= finite else real(0)
        limit = lowest if tile[i] < 0 else largest
        after = min(bits_of(nearest_element(size / scales[i], field, normal, limit, shift) * scales[i]), finite)
        error = abs(size - float_of(after))
        flushed = narrow(flushed + ((after == 0) & (size != 0)))
        noise, worst = add_square(noise, error * factor), max(worst, bits_of(error))
        if relative:
            worst_ratio = max(worst_ratio, bits_of(error / float_of(max(bits_of(size), narrow(1)))))
    return flushed, float_of(worst), float_of(worst_ratio), noise


@kernel
def _errors(
    values: NDArray[Any], scales: NDArray[Any], geometry: Geometry, limits: NDArray[Any]
) -> tuple[int, float, float, float, float]:
    """The figures of `_tile_errors` over all tiles, and the unit in which the squares are summed."""
    spread = np.empty(_TILE + RUN, values.dtype)
    real = values.dtype.type
    underflow, worst, worst_ratio, noise, unit = 0, 0.0, 0.0, 0.0, 1.0
    for start in range(0, values.size, _TILE):
        tile = values[start : start + _TILE]
        _spread(scales, start, tile.size, geometry, spread)
        flushed, error, ratio, squares = _tile_errors(tile, spread, limits, real(1 / unit), worst_ratio < 1)
        # The unit follows the largest error, so that no square that matters overflows or vanishes.
        if error > worst and not 2.0**-30 < error / unit < 2.0**30:
            old_unit = unit
            unit = max(unit_for(np.float64(error)), 2.0**-120 if values.itemsize == 4 else 0.0)
            noise = noise * (old_unit / unit) ** 2 if noise else 0.0
            squares = _tile_errors(tile, spread, limits, real(1 / unit), False)[3]
        underflow += int(flushed)
        noise += np.float64(squares)
        worst, worst_ratio = max(worst, np.float64(error)), max(worst_ratio, np.float64(ratio))
    return underflow, worst, worst_ratio, noise, unit


@dataclass(frozen=True)
class Piece:
    """Consecutive values: whole blocks, or a part of one that is too long for a piece."""

    start: int
    values: NDArray[Any]
    scales: NDArray[Any]  # of its blocks
    geometry: Geometry
    format: ScaledFormat

    @cached_property
    def _each_scale(self) -> NDArray[Any]:
        spread = np.empty(self.values.size + RUN, self.values.dtype)
        _spread(self.scales, 0, self.values.size, self.geometry, spread)
        return spread[: self.values.size]

    def elements(self) -> NDArray[Any]:
        """What would be stored, as floats."""
        return _elements(self.values, self._each_scale, element_limits(self.format.element, self.values.dtype))

    def rounded(self) -> NDArray[Any]:
        with np.errstate(over="ignore", invalid="ignore"):
            largest = np.finfo(self.values.dtype).max
            return np.where(
                np.isfinite(self.values), (self.elements() * self._each_scale).clip(-largest, largest), self.values
            )

    def damage(self) -> RoundingDamage:
        """What rounding does to these values. Only what no scale can reach overflows: clipping is part of the rule."""
        limits = element_limits(self.format.element, self.values.dtype)
        underflow, max_error, max_relative, noise, unit = _errors(self.values, self.scales, self.geometry, limits)
        overflow = 0
        if self.values.itemsize == 8:
            overflow = int(np.sum(abs(self.values[np.isfinite(self.values)]) > self.format.largest))
        return RoundingDamage(
            overflow=overflow,
            underflow=underflow,
            max_abs_error=max_error,
            max_rel_error=max_relative,
            noise=SumOfSquares(noise, unit),
        )


@dataclass(frozen=True)
class RoundedRows:
    """Whole rows, in a format that the kernels above lack: llama.cpp's, or with zero points or blocks of rows."""

    start: int
    values: NDArray[Any]
    after: NDArray[Any]
    format: ScaledFormat

    def rounded(self) -> NDArray[Any]:
        return self.after

    def damage(self) -> RoundingDamage:
        counted = np.isfinite(self.values) & (self.values != 0)
        before, after = self.values[counted].astype(np.float64), self.after[counted]
        errors = abs(after - before)
        unit = unit_for(errors.max()) if errors.any() else 1.0
        return RoundingDamage(
            overflow=int(np.sum(abs(before) > self.format.largest)),
            underflow=int(np.sum(after == 0)),
            max_abs_error=float(errors.max(initial=0.0)),
            max_rel_error=float((errors / abs(before)).max(initial=0.0)),
            noise=SumOfSquares(float(np.square(errors / unit).sum()), unit),
        )


def _wide(read: Read, start: int, stop: int) -> NDArray[Any]:
    values = widen(read(start, stop))
    return flat_readonly(values, values.dtype)


def peak_of(read: Read, start: int, stop: int) -> float:
    """The largest finite magnitude, or 0."""
    parts = (_wide(read, at, min(at + _PIECE, stop)) for at in range(start, stop, _PIECE))
    return max(float(block_peaks(part, 0, part.size, part.size, element_limits(E4M3, part.dtype))[0]) for part in parts)


def scaled_pieces(
    read: Read, shape: tuple[int, ...], format: ScaledFormat, peak: float, start: int, stop: int
) -> Iterator[Piece]:
    """The values from `start` to `stop` with their scales. `peak` is the whole tensor's, if the format needs it.

    Unless one scale serves the whole tensor, each end moves up to the start of a block, so that ranges still tile.
    """
    width, block = format.blocks(shape)
    has_one_scale = format.scale_count(shape) == 1

    def next_block_start(index: int) -> int:
        row, column = divmod(index, width)
        return index if has_one_scale else row * width + min(-(-column // block) * block, width)

    at, stop = next_block_start(start), next_block_start(stop)
    while at < stop:
        end = stop if has_one_scale else min(next_block_start(at + (1 if block > _PIECE else _PIECE)), stop)
        if has_one_scale or block > _PIECE:
            block_peak = peak if has_one_scale else peak_of(read, at, end)
            for first in range(at, end, _PIECE):
                values = _wide(read, first, min(first + _PIECE, end))
                scale = format.rule.block_scales(np.array([block_peak], values.dtype), format.element, peak).astype(
                    values.dtype
                )
                yield Piece(first, values, scale, (0, values.size, values.size), format)
        else:
            values, geometry = _wide(read, at, end), (at % width, width, block)
            peaks = block_peaks(values, *geometry, element_limits(format.element, values.dtype))
            scales = format.rule.block_scales(peaks, format.element, peak).astype(values.dtype, copy=False)
            yield Piece(at, values, scales, geometry, format)
        at = end


def _rows(read: Read, shape: tuple[int, ...], format: ScaledFormat, start: int, stop: int) -> Iterator[RoundedRows]:
    """Round the values from `start` to `stop` in whole rows. Each end moves up to the first row of a block."""
    width, _ = format.blocks(shape)
    rows = format.rows_of_a_matrix(shape)

    def next_block_start(index: int) -> int:
        matrix, row = divmod(-(-index // width), rows)
        return (matrix * rows + min(-(-row // format.height) * format.height, rows)) * width

    at, stop = next_block_start(start), next_block_start(stop)
    while at < stop:
        end = min(next_block_start(at + _PIECE), stop, (at // (rows * width) + 1) * rows * width)
        matrix = _wide(read, at, end).reshape(-1, width)
        yield RoundedRows(at, matrix.ravel(), nearest_grid(matrix, format).rounded(matrix).ravel(), format)
        at = end


def rounded_parts(
    read: Read, shape: tuple[int, ...], format: ScaledFormat, peak: float, start: int, stop: int
) -> Iterator[Piece | RoundedRows]:
    """As `scaled_pieces`, for any scaled format."""
    if format.needs_rows:
        return _rows(read, shape, format, start, stop)
    return scaled_pieces(read, shape, format, peak, start, stop)


def range_damage(
    read: Read, shape: tuple[int, ...], format: ScaledFormat, peak: float, start: int, stop: int
) -> RoundingDamage:
    """What a scaled format does to the blocks that begin from `start` up to `stop`."""
    return sum((part.damage() for part in rounded_parts(read, shape, format, peak, start, stop)), RoundingDamage())


def _damage(values: NDArray[Any], shape: tuple[int, ...], format: ScaledFormat) -> RoundingDamage:
    def read(start: int, stop: int) -> NDArray[Any]:
        return values[start:stop]

    return range_damage(read, shape, format, peak_of(read, 0, values.size), 0, values.size)


def rounded_whole(values: NDArray[Any], shape: tuple[int, ...], format: ScaledFormat) -> NDArray[Any]:
    """Round all the flat values of a tensor of this shape to the format and back."""

    def read(start: int, stop: int) -> NDArray[Any]:
        return values[start:stop]

    return rounded_range(read, shape, format, peak_of(read, 0, values.size), 0, values.size)


def _needs_each_tensor_alone(format: ScaledFormat) -> bool:
    return format.needs_rows or format.rule.has_tensor_scale


def _as_one_piece(stack: NDArray[np.float32], shape: tuple[int, ...], format: ScaledFormat) -> Piece:
    """A stack of small tensors with its scales. No block reaches past a row, so those are its tensors' own."""
    width, block = format.blocks(shape)
    values = stack.reshape(-1)
    peaks = block_peaks(values, 0, width, block, element_limits(format.element, stack.dtype))
    scales = format.rule.block_scales(peaks, format.element, 0.0).astype(stack.dtype, copy=False)
    return Piece(0, values, scales, (0, width, block), format)


def rounded_stack(stack: NDArray[np.float32], shape: tuple[int, ...], format: ScaledFormat) -> NDArray[Any]:
    """Round each row of `stack`, a small tensor, to the format and back."""

    if _needs_each_tensor_alone(format):
        return np.stack([rounded_whole(values, shape, format) for values in stack])
    return _as_one_piece(stack, shape, format).rounded().reshape(stack.shape)


def stack_damage(stack: NDArray[np.float32], shape: tuple[int, ...], format: ScaledFormat) -> NDArray[np.float64]:
    """What a format does to each row of `stack`, a small tensor. It gives a row for each field of RoundingDamage."""
    if _needs_each_tensor_alone(format):
        damages = (_damage(values, shape, format) for values in stack)
        figures = [
            (damage.underflow, damage.max_abs_error, damage.max_rel_error, damage.noise.total, damage.noise.unit)
            for damage in damages
        ]
    else:
        whole = _as_one_piece(stack, shape, format)
        limits = element_limits(format.element, stack.dtype)
        by_tensor = zip(stack, whole.scales.reshape(len(stack), -1), strict=True)
        figures = [_errors(values, scales, whole.geometry, limits) for values, scales in by_tensor]
    underflow, max_error, max_relative, noise, unit = np.array(figures).T
    overflow = np.zeros(len(stack))
    return np.array([overflow, underflow, max_error, max_relative, noise * unit**2])


def rounded_range(
    read: Read, shape: tuple[int, ...], format: ScaledFormat, peak: float, start: int, stop: int
) -> NDArray[Any]:
    """Round just the elements `start` to `stop` to the format and back, with the scales of their whole blocks."""
    width, block = format.blocks(shape)
    first = start if format.scale_count(shape) == 1 else start - start % width % block
    if format.needs_rows:
        first = (start // width - start // width % format.rows_of_a_matrix(shape) % format.height) * width
    parts = [
        piece.rounded()[max(start - piece.start, 0) : stop - piece.start]
        for piece in rounded_parts(read, shape, format, peak, first, stop)
        if piece.start < stop and piece.start + piece.values.size > start
    ]
    return np.concatenate(parts)


def expected_db(format: ScaledFormat, shape: tuple[int, ...]) -> float:
    """The SQNR of normally distributed values in blocks of this tensor's length."""
    width, block = format.blocks(shape)
    if isinstance(format, GgmlFormat):
        return _simulated_db(format.for_row(width), log_length=8)
    log_length = round(math.log2(block * format.height))
    return _simulated_db(format, min(max(log_length, 3), 18))


@cache
def _simulated_db(format: ScaledFormat, log_length: int) -> float:
    random = np.random.default_rng(0)
    shape = max(_SIMULATED >> log_length, 1), 1 << log_length
    # Sizes all over an octave, since a power-of-two scale suits some better than others.
    values = (random.normal(size=shape) * 2 ** random.uniform(size=(shape[0], 1))).astype(np.float32).ravel()
    blocked = format if isinstance(format, GgmlFormat) else replace(format, span=shape[1], height=1)
    return 10 * math.log10(values @ values) - _damage(values, shape, blocked).noise.decibels
